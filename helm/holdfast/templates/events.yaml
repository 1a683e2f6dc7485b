{{- if and (.Values.events).enabled (not .Values.cleanup) }}
# What the agents need for Events on Services, beyond their own role.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "holdfast.name" . }}-events
  labels:
    {{- include "holdfast.labels" . | nindent 4 }}
rules:
  # An Event names its Service by uid.
  - apiGroups: [""]
    resources: [services]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [get, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "holdfast.name" . }}-events
  labels:
    {{- include "holdfast.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "holdfast.name" . }}-events
subjects:
  - kind: ServiceAccount
    name: {{ include "holdfast.serviceAccount" . }}
    namespace: {{ .Release.Namespace }}
{{- end }}
