# Holdfast as a static pod, which the kubelet starts after a reboot even with no control plane.
# Copy it to /etc/kubernetes/manifests on nodes that the chart's DaemonSet does not select.
#
# A static pod has no service account. Put a kubeconfig with the rights of kube-proxy, and any
# files that it names, in /etc/holdfast.
apiVersion: v1
kind: Pod
metadata:
  name: holdfast
  namespace: kube-system
  labels:
    app.kubernetes.io/name: holdfast
    app.kubernetes.io/component: agent
spec:
  hostNetwork: true
  dnsPolicy: Default
  enableServiceLinks: false
  priorityClassName: system-node-critical
  # The kubelet cannot look the class up.
  priority: 2000001000
  tolerations:
    - operator: Exists
  containers:
    - name: agent
      image: localhost/holdfast:0.1.0
      imagePullPolicy: IfNotPresent
      command: [lb-agent, run]
      env:
        - name: HOLDFAST_NODE_NAME
          valueFrom:
            fieldRef:
              fieldPath: spec.nodeName
        - name: HOLDFAST_KUBECONFIG
          value: /etc/holdfast/kubeconfig
        - name: HOLDFAST_BPFFS
          value: /host/bpffs/holdfast
        - name: HOLDFAST_CGROUP_ROOT
          value: /host/cgroup
        - name: HOLDFAST_NET_SYSCTLS
          value: /host/net-sysctls
      readinessProbe:
        exec:
          command: [lb-agent, status, --check]
        periodSeconds: 5
        timeoutSeconds: 5
      livenessProbe:
        httpGet:
          host: 127.0.0.1
          port: 10256
          path: /livez
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      terminationMessagePolicy: FallbackToLogsOnError
      resources:
        requests:
          cpu: 50m
          memory: 128Mi
      securityContext:
        runAsUser: 0
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
          add: [BPF, NET_ADMIN, PERFMON]
        seccompProfile:
          type: RuntimeDefault
        seLinuxOptions:
          type: spc_t
      volumeMounts:
        - name: config
          mountPath: /etc/holdfast
          readOnly: true
        - name: bpffs
          mountPath: /host/bpffs
        - name: cgroup
          mountPath: /host/cgroup
          readOnly: true
        - name: state
          mountPath: /var/lib/holdfast
        - name: net-sysctls
          mountPath: /host/net-sysctls
  volumes:
    - name: config
      hostPath:
        path: /etc/holdfast
        type: Directory
    - name: bpffs
      hostPath:
        path: /sys/fs/bpf
        type: Directory
    - name: cgroup
      hostPath:
        path: /sys/fs/cgroup
        type: Directory
    - name: state
      hostPath:
        path: /var/lib/holdfast
        type: DirectoryOrCreate
    - name: net-sysctls
      hostPath:
        path: /proc/sys/net
        type: Directory
