# EKS with the AWS VPC CNI, without its network policy agent. Add the cluster's endpoint as
# apiServers.
#
# Tested by running the agent with these settings on an imitation of that CNI's devices, routing
# rules and marks. Nothing was run on AWS.

# Pods have addresses of the VPC, so they are told by their interface.
clusterCIDRs: []
nodePortAddresses: [0.0.0.0/0, "::/0"]
metrics:
  bindAddress: 0.0.0.0
