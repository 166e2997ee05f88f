{{- if hasPrefix "system-" .Values.priorityClassName }}
# GKE admits a pod of such a class outside kube-system only if its namespace has a quota for the class.
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "gpuckpt.metadata" . | nindent 2 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ quote .Values.priorityClassName }}]}
{{- end }}
