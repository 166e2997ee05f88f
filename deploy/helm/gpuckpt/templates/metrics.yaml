apiVersion: v1
kind: Service
metadata:
  {{- include "gpuckpt.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "gpuckpt.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: {{ .Values.metrics.port }}, targetPort: metrics}
{{- with .Values.metrics.serviceMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "gpuckpt.metadata" $ | nindent 2 }}
    {{- range $key, $value := .labels }}
    {{ quote $key }}: {{ quote $value }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "gpuckpt.selector" $ | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ quote .interval }}
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
{{- end }}
{{- with .Values.metrics.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpuckpt.metadata" $ | nindent 2 }}
    {{- range $key, $value := .labels }}
    {{ quote $key }}: {{ quote $value }}
    {{- end }}
data:
  gpuckpt.json: {{ $.Files.Get "dashboard.json" | quote }}
{{- end }}
{{- end }}
