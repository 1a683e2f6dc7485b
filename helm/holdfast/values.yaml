# Required. The apiservers' own addresses, such as https://192.0.2.1:6443. Never a ClusterIP or a
# name that only cluster DNS knows: Holdfast is what makes those work.
apiServers: []

# The pods' networks, at most one of each family. Empty: tell pods by their interface.
clusterCIDRs: []

# The node addresses that serve NodePorts: CIDRs, or `primary` for those of the Node object.
nodePortAddresses:
  - primary

# Masquerade pods' traffic to ClusterIPs too, as kube-proxy's masqueradeAll does.
masqueradeAll: false

# The settings that kube-proxy makes for the rest of the node. A zero for maxPerCore leaves the
# table's size alone, and 0s leaves a timeout alone.
conntrack:
  maxPerCore: 32768
  min: 131072
  tcpEstablishedTimeout: 24h
  tcpCloseWaitTimeout: 1h

# The devices that face outside. Empty: those with a default route or an address of the Node.
uplinks: []

# Whether traffic from outside to another node's backends may bypass this node's stack and firewall.
directForwarding: true

xdp:
  # "off", native or generic. Attaching resets some network cards.
  mode: "off"
  # Empty: every uplink.
  interfaces: []

# Load-balancer addresses that outlive the node through which they enter.
loadBalancer:
  # The addresses to give to Services of type LoadBalancer: CIDRs, FIRST-LAST ranges and single
  # addresses. With a pool, the chart also runs the allocator.
  pool: []
  # Whether the agents answer ARP and NDP for the pool. Turn it off if you route the pool, as by BGP.
  announcePool: true
  # Further ranges whose load-balancer and external IPs the agents answer for.
  announce: []
  # Serve the Services with this loadBalancerClass. Empty: those that have none.
  class: ""
  # Whether replies skip the entry node, for Services without the annotation
  # holdfast.lb/direct-return.
  directReturn: false
  # The device on the segment that the nodes share. Empty: the agent finds it.
  segmentInterface: ""

# Messages between the agents, for direct return and announcement.
peers:
  # UDP.
  port: 10256
  # A Secret whose entry `key` has at least 16 bytes. Empty: the chart makes a random key, and keeps
  # it across upgrades. Name one if your tool renders the chart without a cluster, as Argo CD does.
  existingSecret: ""

# The pod that gives out loadBalancer.pool.
allocator:
  nodeSelector:
    kubernetes.io/os: linux
  affinity: {}
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
    # Leave a dead node well before the usual five minutes.
    - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
    - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
  priorityClassName: system-cluster-critical
  resources:
    requests:
      cpu: 10m
      memory: 32Mi

health:
  # enforce evicts dead backends, observe only reports them, and "off" does not probe.
  mode: enforce
  probeInterval: 1s
  probeTimeout: 100ms
  probeFall: 3
  probeRise: 2
  probeBudget: 100
  probeBackendBudget: 20
  readmitAfter: 10s
  deadAfter: 5s
  # Whether to reset the TCP connections to a dead backend.
  resets: true
  # Whether Services may ask for HTTP and gRPC probes.
  applicationProbes: true

# Room in the kernel's tables. `lb-agent status` says when one of the first five is too small. The
# others drop their oldest entries.
sizes:
  maxFrontends: 65536
  maxBackends: 262144
  maxSourceRanges: 65536
  maxFlows: 262144
  maxRecentFlows: 32768
  maxAffinities: 16384
  maxSockets: 16384
  maxHandoffs: 65536

# Events on Services for evictions, returns, resets and frontends that cannot be served. The agents
# then get a second role, which lets them write Events.
events:
  enabled: false

# error, warn, info or debug.
logLevel: info
# text or json.
logFormat: text

# Further variables for the agent. Every flag of `lb-agent run` has a HOLDFAST_* variable.
extraEnv: []

# Further flags of `lb-agent run`, and further volumes of the agent's pod.
extraArgs: []
extraVolumes: []
extraVolumeMounts: []

# In place of `holdfast`: in the label app.kubernetes.io/name, and in the objects' names.
nameOverride: ""
fullnameOverride: ""

serviceAccount:
  # If false, the account must exist. The chart binds its role to it either way.
  create: true
  # Empty: the name of the other objects.
  name: ""
  annotations: {}

# Replace the agents with pods that remove Holdfast's programs, maps and files from their nodes.
cleanup: false

image:
  # The name that `cargo xtask dist` gives the image.
  repository: localhost/holdfast
  # Empty: the chart's appVersion.
  tag: ""
  # If set, it is used in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent

imagePullSecrets: []

# Folders of the node.
hostPaths:
  # A mounted BPF file system. The pins go into its folder `holdfast`.
  bpffs: /sys/fs/bpf
  # The cgroup v2 mount, or the folder that has it as `unified`.
  cgroupRoot: /sys/fs/cgroup
  # Holds the snapshot and the admin socket. It must outlast a reboot.
  stateDir: /var/lib/holdfast

healthz:
  # Serves /healthz and /livez. Cloud load balancers expect kube-proxy's port.
  bindAddress: 0.0.0.0
  port: 10256

metrics:
  # Empty: 127.0.0.1, or every address if the PodMonitor is enabled.
  bindAddress: ""
  port: 10249
  # Needs the Prometheus Operator.
  podMonitor:
    enabled: false
    interval: 30s
    labels: {}
  # Alert rules. Needs the Prometheus Operator.
  prometheusRule:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

nodeSelector:
  kubernetes.io/os: linux

affinity: {}

tolerations:
  - operator: Exists

priorityClassName: system-node-critical

# The kernel charges the maps to the pod that made them, so a memory limit must cover them too.
resources:
  requests:
    cpu: 50m
    memory: 128Mi

podLabels: {}

podAnnotations: {}

# Two agents cannot share a node, so there is no surge.
updateStrategy:
  type: RollingUpdate
  rollingUpdate:
    maxUnavailable: 1

# How long a new agent must stay ready before an upgrade moves on.
minReadySeconds: 5

securityContext:
  # The pins and the state folder belong to root.
  runAsUser: 0
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    add: [BPF, NET_ADMIN, PERFMON]
  seccompProfile:
    type: RuntimeDefault
  # SELinux denies ordinary containers both bpf(2) and the node's folders.
  seLinuxOptions:
    type: spc_t
