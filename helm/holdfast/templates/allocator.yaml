{{- if and (.Values.loadBalancer).pool (not .Values.cleanup) }}
{{- $name := printf "%s-allocator" (include "holdfast.name" .) }}
{{- $allocator := .Values.allocator | default dict }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "holdfast.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "holdfast.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [services, nodes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [services/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "holdfast.labels" . | nindent 4 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $name }}]
    verbs: [get, create, update]
{{- range $kind := list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}
  {{- if eq $kind "Role" }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
  labels:
    {{- include "holdfast.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ $.Release.Namespace }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "holdfast.labels" . | nindent 4 }}
spec:
  # Addresses that have been given do not depend on it.
  replicas: 1
  selector:
    matchLabels:
      {{- include "holdfast.allocatorSelector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "holdfast.allocatorSelector" . | nindent 8 }}
        app.kubernetes.io/component: allocator
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      # A Service named holdfast would otherwise add HOLDFAST_* variables.
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $key := list "priorityClassName" "nodeSelector" "affinity" "tolerations" }}
      {{- if get $allocator $key }}
      {{- pick $allocator $key | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: allocator
          {{- include "holdfast.image" . | nindent 10 }}
          command: [lb-agent, allocate]
          env:
            - name: HOLDFAST_POOL
              value: {{ join "," .Values.loadBalancer.pool | quote }}
            - name: HOLDFAST_LEASE
              value: {{ printf "%s/%s" .Release.Namespace $name | quote }}
            - name: HOLDFAST_LOG_LEVEL
              value: {{ .Values.logLevel | quote }}
            - name: HOLDFAST_LOG_FORMAT
              value: {{ .Values.logFormat | default "text" | quote }}
            {{- with .Values.loadBalancer.class }}
            - name: HOLDFAST_LOAD_BALANCER_CLASS
              value: {{ quote . }}
            {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          {{- with $allocator.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            runAsGroup: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
{{- end }}
