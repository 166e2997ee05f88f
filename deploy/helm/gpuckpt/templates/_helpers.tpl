{{- define "gpuckpt.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gpuckpt.metadata" -}}
name: {{ .Release.Name | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "gpuckpt.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "gpuckpt.image" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion -}}
image: {{ print .Values.image.repository (hasPrefix "@" $tag | ternary "" ":") $tag | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "gpuckpt.env" -}}
- {name: GPUCKPT_RUNTIME_DIR, value: {{ .Values.paths.runtime | quote }}}
- {name: NVIDIA_VISIBLE_DEVICES, value: all}
- {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
{{- end }}

{{- /* The API takes only text in labels and annotations, and --set makes numbers and booleans. */}}
{{- define "gpuckpt.texts" -}}
{{- $texts := dict }}
{{- range $key, $value := . }}
{{- $_ := set $texts $key (include "gpuckpt.text" $value) }}
{{- end }}
{{- toJson $texts }}
{{- end }}

{{- define "gpuckpt.text" -}}
{{- kindIs "string" . | ternary . (toJson .) }}
{{- end }}
