# A cluster of kubeadm, whose kube-proxy was in iptables mode. Add apiServers, and set clusterCIDRs
# to the --pod-network-cidr that you gave.
#
# Tested by installing the chart on real kubelets with containerd and the bridge plugin. kubeadm
# itself was not run.
clusterCIDRs: [10.244.0.0/16]
nodePortAddresses: [0.0.0.0/0, "::/0"]
