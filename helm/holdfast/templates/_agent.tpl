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
HOLDFAST_EVENTS: {{ ternary "on" "" (default false (.Values.events).enabled) | quote }}
HOLDFAST_LOG_LEVEL: {{ .Values.logLevel | quote }}
HOLDFAST_LOG_FORMAT: {{ ternary "json" "" (eq (.Values.logFormat | default "") "json") | quote }}
HOLDFAST_HEALTHZ_BIND_ADDRESS: {{ include "holdfast.address" (list (include "holdfast.healthzAddress" .) .Values.healthz.port) | quote }}
HOLDFAST_METRICS_BIND_ADDRESS: {{ include "holdfast.address" (list (include "holdfast.metricsAddress" .) .Values.metrics.port) | quote }}
HOLDFAST_BPFFS: {{ include "holdfast.bpffs" . }}/holdfast
HOLDFAST_CGROUP_ROOT: /host/cgroup
HOLDFAST_STATE_DIR: /var/lib/holdfast
HOLDFAST_NET_SYSCTLS: /host/net-sysctls
HOLDFAST_MASQUERADE_ALL: {{ .Values.masqueradeAll | default "" | quote }}
{{- $balancer := .Values.loadBalancer | default dict }}
{{- $announced := $balancer.announce | default list }}
{{- if dig "announcePool" true $balancer }}
{{- $announced = concat ($balancer.pool | default list) $announced }}
{{- end }}
HOLDFAST_ANNOUNCE: {{ join "," $announced | quote }}
HOLDFAST_LOAD_BALANCER_CLASS: {{ $balancer.class | default "" | quote }}
HOLDFAST_DIRECT_RETURN: {{ $balancer.directReturn | default "" | quote }}
HOLDFAST_SEGMENT_INTERFACE: {{ $balancer.segmentInterface | default "" | quote }}
HOLDFAST_PEER_PORT: {{ (.Values.peers).port | default "" | quote }}
HOLDFAST_PEER_KEY_FILE: /var/run/secrets/holdfast/key
{{- range $name, $value := merge (omit .Values.health "mode") (.Values.sizes | default dict) }}
HOLDFAST_{{ snakecase $name | upper }}: {{ include "holdfast.value" $value | quote }}
{{- end }}
{{- $flags := dict "maxPerCore" "MAX_PER_CORE" "min" "MIN" "tcpEstablishedTimeout" "TCP_TIMEOUT_ESTABLISHED" "tcpCloseWaitTimeout" "TCP_TIMEOUT_CLOSE_WAIT" }}
{{- range $name, $value := .Values.conntrack }}
HOLDFAST_CONNTRACK_{{ get $flags $name }}: {{ include "holdfast.value" $value | quote }}
{{- end }}
{{- end }}

{{/* As the agent reads it. Helm would write a large number with an exponent. */}}
{{- define "holdfast.value" -}}
{{- if kindIs "bool" . }}{{ ternary "on" "off" . }}
{{- else if kindIs "string" . }}{{ . }}
{{- else }}{{ int64 . }}
{{- end }}
{{- end }}

{{- define "holdfast.agentPod" -}}
{{- $settings := include "holdfast.settings" . | fromYaml }}
{{- range .Values.extraEnv }}
{{- $_ := unset $settings .name }}
{{- end -}}
serviceAccountName: {{ include "holdfast.serviceAccount" . }}
containers:
  - name: agent
    {{- include "holdfast.image" . | nindent 4 }}
    command: [lb-agent, run]
    {{- with .Values.extraArgs }}
    args:
      {{- toYaml . | nindent 6 }}
    {{- end }}
    env:
      - name: HOLDFAST_NODE_NAME
        valueFrom:
          fieldRef:
            fieldPath: spec.nodeName
      {{- range $name, $value := $settings }}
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
        {{- $healthz := include "holdfast.healthzAddress" . }}
        host: {{ ternary "127.0.0.1" $healthz (has $healthz (list "0.0.0.0" "::")) | quote }}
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
      # For the conntrack settings. The container's own /proc/sys is read-only.
      - name: net-sysctls
        mountPath: /host/net-sysctls
      - name: peer-key
        mountPath: /var/run/secrets/holdfast
        readOnly: true
      {{- with .Values.extraVolumeMounts }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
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
  - name: net-sysctls
    hostPath:
      path: /proc/sys/net
      type: Directory
  - name: peer-key
    secret:
      secretName: {{ include "holdfast.peerKeySecret" . | quote }}
      items:
        - {key: key, path: key}
  {{- with .Values.extraVolumes }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
