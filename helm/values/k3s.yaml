# k3s, started with --disable-kube-proxy. Add apiServers.
#
# Tested by running the agent with these settings on an imitation of flannel's VXLAN network. k3s
# itself was not run.
clusterCIDRs: [10.42.0.0/16]
nodePortAddresses: [0.0.0.0/0, "::/0"]
# k3s makes these settings itself.
conntrack:
  maxPerCore: 0
  tcpEstablishedTimeout: 0s
  tcpCloseWaitTimeout: 0s
