{{- if not (.Values.peers).existingSecret }}
{{- $name := include "holdfast.peerKeySecret" . }}
{{- /* An upgrade keeps the key, or else old and new agents would not understand each other. */}}
{{- $key := dig "data" "key" "" (lookup "v1" "Secret" .Release.Namespace $name) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "holdfast.labels" . | nindent 4 }}
type: Opaque
data:
  key: {{ $key | default (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
