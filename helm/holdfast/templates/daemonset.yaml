apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "holdfast.name" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "holdfast.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "holdfast.selector" . | nindent 6 }}
  minReadySeconds: {{ .Values.minReadySeconds }}
  updateStrategy:
    type: {{ .Values.updateStrategy.type }}
    {{- if eq .Values.updateStrategy.type "RollingUpdate" }}
    rollingUpdate:
      {{- toYaml .Values.updateStrategy.rollingUpdate | nindent 6 }}
    {{- end }}
  template:
    metadata:
      labels:
        {{- include "holdfast.selector" . | nindent 8 }}
        app.kubernetes.io/component: {{ ternary "cleanup" "agent" .Values.cleanup }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      hostNetwork: true
      # Cluster DNS is a Service, and so depends on this pod.
      dnsPolicy: Default
      # A Service named holdfast would otherwise add HOLDFAST_* variables.
      enableServiceLinks: false
      {{- range $key := list "priorityClassName" "imagePullSecrets" "nodeSelector" "affinity" "tolerations" }}
      {{- if get $.Values $key }}
      {{- pick $.Values $key | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- include (ternary "holdfast.cleanupPod" "holdfast.agentPod" .Values.cleanup) . | nindent 6 }}
