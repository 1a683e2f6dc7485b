{{/* A node runs one agent, so a cluster has one release and the objects need no prefix. */}}
{{- define "holdfast.name" -}}
{{ .Values.fullnameOverride | default .Values.nameOverride | default "holdfast" }}
{{- end }}

{{/* After `--reuse-values`, a value that an older chart lacked is missing. Parentheses allow for that. */}}
{{- define "holdfast.serviceAccount" -}}
{{ (.Values.serviceAccount).name | default (include "holdfast.name" .) | quote }}
{{- end }}

{{- define "holdfast.selector" -}}
app.kubernetes.io/name: {{ .Values.nameOverride | default "holdfast" | quote }}
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{/* Another name, so that the DaemonSet's selector does not match the allocator's pod. */}}
{{- define "holdfast.allocatorSelector" -}}
app.kubernetes.io/name: {{ printf "%s-allocator" (.Values.nameOverride | default "holdfast") | quote }}
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "holdfast.peerKeySecret" -}}
{{ (.Values.peers).existingSecret | default (printf "%s-peer-key" (include "holdfast.name" .)) }}
{{- end }}

{{- define "holdfast.labels" -}}
{{ include "holdfast.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{- define "holdfast.image" -}}
{{- with .Values.image -}}
{{- if .digest -}}
image: {{ printf "%s@%s" .repository .digest | quote }}
{{- else -}}
image: {{ printf "%s:%s" .repository (.tag | default $.Chart.AppVersion) | quote }}
{{- end }}
imagePullPolicy: {{ .pullPolicy }}
{{- end }}
{{- end }}

{{/* Not /sys/fs/bpf: the runtimes' AppArmor profiles forbid writing there. */}}
{{- define "holdfast.bpffs" -}}
/host/bpffs
{{- end }}

{{/* Takes a list of an address and a port. */}}
{{- define "holdfast.address" -}}
{{ printf (ternary "[%s]:%d" "%s:%d" (contains ":" (first .))) (first .) (int (last .)) }}
{{- end }}

{{- define "holdfast.healthzAddress" -}}
{{ .Values.healthz.bindAddress | default "0.0.0.0" }}
{{- end }}

{{- define "holdfast.metricsAddress" -}}
{{ .Values.metrics.bindAddress | default (ternary "0.0.0.0" "127.0.0.1" .Values.metrics.podMonitor.enabled) }}
{{- end }}
