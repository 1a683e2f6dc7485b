{{/*
Takes the agent's place in the same DaemonSet, so it starts only once the node's agent has gone,
and `kubectl rollout status` tells when every node is clean.
*/}}
{{- define "holdfast.cleanupPod" -}}
automountServiceAccountToken: false
initContainers:
  - name: cleanup
    {{- include "holdfast.image" . | nindent 4 }}
    command: [lb-agent, cleanup]
    env:
      - name: HOLDFAST_BPFFS
        value: {{ include "holdfast.bpffs" . }}/holdfast
      - name: HOLDFAST_STATE_DIR
        value: {{ printf "/host/state/%s" (base .Values.hostPaths.stateDir) | quote }}
    terminationMessagePolicy: FallbackToLogsOnError
    securityContext:
      {{- toYaml .Values.securityContext | nindent 6 }}
    volumeMounts:
      - name: bpffs
        mountPath: {{ include "holdfast.bpffs" . }}
      - name: state-parent
        mountPath: /host/state
containers:
  - name: done
    {{- include "holdfast.image" . | nindent 4 }}
    command: [lb-agent, pause]
    securityContext:
      runAsUser: 65534
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities:
        drop: [ALL]
volumes:
  - name: bpffs
    hostPath:
      path: {{ .Values.hostPaths.bpffs | quote }}
      type: Directory
  # A folder cannot be removed through a mount of itself.
  - name: state-parent
    hostPath:
      path: {{ dir .Values.hostPaths.stateDir | quote }}
      type: Directory
{{- end }}
