{{/* Settings are variables, not flags, so that `kubectl exec POD -- lb-agent ...` sees them too. */}}
{{- define "holdfast.settings" -}}
{{- if not .Values.apiServers }}
{{- fail "apiServers is required: Holdfast cannot reach the apiserver through a Service that it has yet to program. Find the addresses with `kubectl get endpointslice kubernetes -n default`, then pass --set 'apiServers={https://ADDRESS:PORT}'" }}
{{- end }}
{{- if and .Values.xdp.interfaces (eq .Values.xdp.mode "off") }}
{{- fail "xdp.interfaces does nothing while XDP is off: set xdp.mode to native or generic" }}
{{- end -}}
HOLDFAST_API_SERVER: {{ join "," .Values.apiServers | quote }}
HOLDFAST_CLUSTER_CIDR: {{ join "," .Values.clusterCIDRs | quote }}
HOLDFAST_NODEPORT_ADDRESSES: {{ join "," .Values.nodePortAddresses | quote }}
HOLDFAST_UPLINK: {{ join "," .Values.uplinks | quote }}
HOLDFAST_DIRECT_FORWARDING: {{ ternary "on" "off" .Values.directForwarding | quote }}
HOLDFAST_XDP: {{ .Values.xdp.mode | quote }}
HOLDFAST_XDP_INTERFACE: {{ join "," .Values.xdp.interfaces | quote }}
HOLDFAST_HEALTH: {{ .Values.health.mode | quote }}
HOLDFAST_LOG_LEVEL: {{ .Values.logLevel | quote }}
HOLDFAST_HEALTHZ_BIND_ADDRESS: "0.0.0.0:{{ .Values.healthz.port }}"
HOLDFAST_METRICS_BIND_ADDRESS: {{ include "holdfast.metricsAddress" . | quote }}
HOLDFAST_BPFFS: {{ include "holdfast.bpffs" . }}/holdfast
HOLDFAST_CGROUP_ROOT: /host/cgroup
HOLDFAST_STATE_DIR: /var/lib/holdfast
{{- end }}

{{- define "holdfast.agentPod" -}}
serviceAccountName: {{ include "holdfast.name" . }}
containers:
  - name: agent
    {{- include "holdfast.image" . | nindent 4 }}
    command: [lb-agent, run]
    env:
      - name: HOLDFAST_NODE_NAME
        valueFrom:
          fieldRef:
            fieldPath: spec.nodeName
      {{- range $name, $value := include "holdfast.settings" . | fromYaml }}
      {{- if $value }}
      - name: {{ $name }}
        value: {{ $value | quote }}
      {{- end }}
      {{- end }}
      {{- with .Values.extraEnv }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
    {{- /* On the host's network a declared port is reserved, and may be kube-proxy's. */}}
    {{- if .Values.metrics.podMonitor.enabled }}
    ports:
      - name: metrics
        containerPort: {{ .Values.metrics.port }}
    {{- end }}
    # Not /healthz: during a migration it is kube-proxy that answers there.
    readinessProbe:
      exec:
        command: [lb-agent, status, --check]
      periodSeconds: 5
      timeoutSeconds: 5
    # Not the admin socket: a full or read-only disk must not get the agent killed.
    livenessProbe:
      httpGet:
        host: 127.0.0.1
        port: {{ .Values.healthz.port }}
        path: /livez
      periodSeconds: 10
      timeoutSeconds: 5
      failureThreshold: 6
    terminationMessagePolicy: FallbackToLogsOnError
    resources:
      {{- toYaml .Values.resources | nindent 6 }}
    securityContext:
      {{- toYaml .Values.securityContext | nindent 6 }}
    volumeMounts:
      - name: bpffs
        mountPath: {{ include "holdfast.bpffs" . }}
      # The container's own cgroup mount shows nothing but the container.
      - name: cgroup
        mountPath: /host/cgroup
        readOnly: true
      - name: state
        mountPath: /var/lib/holdfast
volumes:
  - name: bpffs
    hostPath:
      path: {{ .Values.hostPaths.bpffs | quote }}
      type: Directory
  - name: cgroup
    hostPath:
      path: {{ .Values.hostPaths.cgroupRoot | quote }}
      type: Directory
  - name: state
    hostPath:
      path: {{ .Values.hostPaths.stateDir | quote }}
      type: DirectoryOrCreate
{{- end }}
