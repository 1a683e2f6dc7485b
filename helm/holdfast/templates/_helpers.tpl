{{/* A node runs one agent, so a cluster has one release and the objects need no prefix. */}}
{{- define "holdfast.name" -}}
holdfast
{{- end }}

{{- define "holdfast.selector" -}}
app.kubernetes.io/name: {{ include "holdfast.name" . }}
app.kubernetes.io/instance: {{ .Release.Name }}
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

{{- define "holdfast.metricsAddress" -}}
{{- with .Values.metrics -}}
{{- $ip := .bindAddress | default (ternary "0.0.0.0" "127.0.0.1" .podMonitor.enabled) -}}
{{ printf (ternary "[%s]:%d" "%s:%d" (contains ":" $ip)) $ip (int .port) }}
{{- end }}
{{- end }}
