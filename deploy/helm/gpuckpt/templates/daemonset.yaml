{{- $paths := .Values.paths }}
{{- if and .Values.snapshots.url (not .Values.snapshots.enabled) }}
{{- fail "snapshots.url has no effect without snapshots.enabled=true" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpuckpt.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpuckpt.selector" . | nindent 6 }}
  # A node has one daemon at a time. It holds no image, so suspended pods outlast the change.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels:
        {{- include "gpuckpt.selector" . | nindent 8 }}
      annotations: {{ include "gpuckpt.texts" .Values.podAnnotations }}
    spec:
      # The daemon must see the pods' processes.
      hostPID: true
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 10
      priorityClassName: {{ .Values.priorityClassName | quote }}
      nodeSelector: {{ include "gpuckpt.texts" .Values.nodeSelector }}
      affinity: {{ toJson .Values.affinity }}
      tolerations: {{ toJson .Values.tolerations }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      initContainers:
        # The spec names the node's paths, so these folders have the same ones in here.
        - name: cdi
          {{- include "gpuckpt.image" . | nindent 10 }}
          command:
            - sh
            - -ec
            # The kubelet has made the folder for root alone, and every pod's user locks files there.
            - chmod 1777 "$GPUCKPT_RUNTIME_DIR"; exec gpuckpt cdi --output=/cdi/gpuckpt.json "$0"
            - {{ printf "--dir=%s" $paths.copies | quote }}
          env:
            {{- include "gpuckpt.env" . | nindent 12 }}
          resources: {{ toJson .Values.devicePlugin.resources }}
          securityContext: {privileged: true}
          volumeMounts:
            - {name: cdi-specs, mountPath: /cdi}
            - {name: copies, mountPath: {{ quote $paths.copies }}}
            - {name: runtime, mountPath: {{ quote $paths.runtime }}}
      containers:
        - name: daemon
          {{- include "gpuckpt.image" . | nindent 10 }}
          command:
            - gpuckpt
            - daemon
            - {{ printf "--turn=%v" .Values.daemon.turn | quote }}
            - --metrics=0.0.0.0:{{ .Values.metrics.port }}
            {{- with .Values.daemon.hostBudget }}
            - {{ printf "--host-budget=%s" . | quote }}
            {{- end }}
            {{- if not .Values.daemon.keeper }}
            - --no-keeper
            {{- end }}
            {{- if .Values.snapshots.enabled }}
            - {{ printf "--repo=%s" (.Values.snapshots.url | default "/repository/snapshots") | quote }}
            {{- with .Values.snapshots.cacheLimit }}
            - {{ printf "--cache-limit=%s" . | quote }}
            {{- end }}
            {{- end }}
          env:
            {{- include "gpuckpt.env" . | nindent 12 }}
            {{- range .Values.daemon.env }}
            - {{ toJson (hasKey . "value" | ternary (merge (dict "value" (include "gpuckpt.text" .value)) (omit . "value")) .) }}
            {{- end }}
          envFrom: {{ toJson .Values.daemon.envFrom }}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          startupProbe:
            tcpSocket: {port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          # The scheduler answers this, and may take 30 s if processes are stopped.
          readinessProbe: &answers
            exec: {command: [gpuckpt, top, --once]}
            periodSeconds: 20
            timeoutSeconds: 35
          livenessProbe: *answers
          resources: {{ toJson .Values.daemon.resources }}
          securityContext: {privileged: true}
          volumeMounts:
            # CRIU keeps what it knows of the kernel there, if it is in memory.
            - {name: run, mountPath: /run}
            - {name: runtime, mountPath: {{ quote $paths.runtime }}}
            {{- if .Values.snapshots.enabled }}
            - {name: cache, mountPath: /var/cache/gpuckpt}
            - {name: pod-logs, mountPath: /var/log/pods, readOnly: true}
            # CRIU saves and restores the pods' AppArmor profiles only if it sees this.
            - {name: security, mountPath: /sys/kernel/security, readOnly: true}
            {{- if not .Values.snapshots.url }}
            - {name: repository, mountPath: /repository}
            {{- end }}
            {{- end }}
        - name: device-plugin
          {{- include "gpuckpt.image" . | nindent 10 }}
          command:
            - gpuckpt
            - device-plugin
            - --shares={{ .Values.devicePlugin.shares }}
            {{- with .Values.devicePlugin.gpuKind }}
            - {{ printf "--gpu-kind=%s" . | quote }}
            {{- end }}
          env:
            {{- include "gpuckpt.env" . | nindent 12 }}
          readinessProbe:
            exec: {command: [test, -S, /var/lib/kubelet/device-plugins/gpuckpt.sock]}
            timeoutSeconds: 10
          resources: {{ toJson .Values.devicePlugin.resources }}
          securityContext: {privileged: true}
          volumeMounts:
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
      volumes:
        - {name: run, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
        - {name: runtime, hostPath: {path: {{ quote $paths.runtime }}, type: DirectoryOrCreate}}
        - {name: copies, hostPath: {path: {{ quote $paths.copies }}, type: DirectoryOrCreate}}
        - {name: cdi-specs, hostPath: {path: {{ quote $paths.cdiSpecs }}, type: DirectoryOrCreate}}
        - {name: device-plugins, hostPath: {path: {{ quote $paths.devicePlugins }}, type: Directory}}
        {{- if .Values.snapshots.enabled }}
        - {name: cache, hostPath: {path: {{ quote $paths.cache }}, type: DirectoryOrCreate}}
        - {name: pod-logs, hostPath: {path: {{ quote $paths.podLogs }}, type: Directory}}
        - {name: security, hostPath: {path: /sys/kernel/security, type: Directory}}
        {{- if not .Values.snapshots.url }}
        {{- /* Helm merges the user's volume with the default one. */}}
        {{- $volume := .Values.snapshots.volume }}
        - {{ toJson (merge (dict "name" "repository") (omit $volume "hostPath" | default $volume)) }}
        {{- end }}
        {{- end }}
