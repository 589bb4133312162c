{{- define "kuberefit.name" -}}
{{ printf "%s-operator" .Release.Name }}
{{- end }}

{{/* Cluster-wide objects carry the namespace too, so that several releases can coexist. */}}
{{- define "kuberefit.clusterName" -}}
{{ include "kuberefit.name" . }}.{{ .Release.Namespace }}
{{- end }}

{{- define "kuberefit.selector" -}}
app.kubernetes.io/name: kuberefit
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kuberefit.labels" -}}
{{ include "kuberefit.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "kuberefit.metadata" -}}
name: {{ include "kuberefit.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "kuberefit.labels" . | nindent 2 }}
{{- end }}

{{- define "kuberefit.image" -}}
{{- $root := first . -}}
{{ $root.Values.image.registry }}/kuberefit-{{ last . }}:{{ $root.Values.image.tag | default $root.Chart.AppVersion }}
{{- end }}

{{- define "kuberefit.pullSecrets" -}}
[{{ range .Values.image.pullSecrets }}{name: {{ quote . }}},{{ end }}]
{{- end }}

{{- define "kuberefit.placement" -}}
{{- $placement := dict -}}
{{- range $key := list "nodeSelector" "tolerations" "priorityClassName" -}}
{{- with get $.Values $key }}{{ $_ := set $placement $key . }}{{ end -}}
{{- end -}}
{{ toYaml $placement }}
{{- end }}

{{/* The operator reads this as kuberefit_operator.settings.Settings. */}}
{{- define "kuberefit.settings" -}}
namespaces: {{ toJson .Values.namespaces }}
log_format: {{ .Values.logFormat }}
pull_policy: {{ .Values.image.pullPolicy }}
pull_secrets: {{ include "kuberefit.pullSecrets" . }}
rendezvous_image: {{ include "kuberefit.image" (list . "operator") | quote }}
rendezvous_resources: {{ .Values.rendezvous.resources | default dict | toJson }}
rendezvous_placement:
  {{- include "kuberefit.placement" . | nindent 2 }}
rendezvous_peers:
  - namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}}
    podSelector:
      matchLabels:
        {{- include "kuberefit.selector" . | nindent 8 }}
  {{- range .Values.rendezvous.allowFrom }}
  - {{ toJson . }}
  {{- end }}
agent_image: {{ include "kuberefit.image" (list . "agent") | quote }}
agent_resources: {{ .Values.agent.resources | default dict | toJson }}
agent_env: {{ toJson .Values.agent.env }}
agent_devices: {{ toJson .Values.agent.devices }}
agent_ipc_lock: {{ .Values.agent.ipcLock }}
{{- end }}
