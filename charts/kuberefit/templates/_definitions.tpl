{{/*
`helm upgrade --reuse-values` brings no new defaults along. So wherever a value that an earlier
chart lacked is used, it has its default again.
*/}}

{{/* It names a Service, which cannot have a dot. */}}
{{- define "kuberefit.name" -}}
{{ printf "%s-operator" .Release.Name | replace "." "-" }}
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
{{ include "kuberefit.marks" . }}
{{- end }}

{{- define "kuberefit.marks" -}}
labels: {{ merge (include "kuberefit.labels" . | fromYaml) (.Values.commonLabels | default dict) | toJson }}
annotations: {{ .Values.commonAnnotations | default dict | toJson }}
{{- end }}

{{/* Who gives the webhook its certificate: operator, cert-manager or user. Empty with no webhook. */}}
{{- define "kuberefit.issuer" -}}
{{- $certificate := .Values.certificate | default dict -}}
{{- if and $certificate.certManager $certificate.secretName -}}
{{ fail "Set certificate.certManager or certificate.secretName, not both." }}
{{- else if ne (empty $certificate.secretName) (empty $certificate.caBundle) -}}
{{ fail "certificate.secretName and certificate.caBundle go together." }}
{{- else if .Values.webhook -}}
{{ if $certificate.certManager }}cert-manager{{ else if $certificate.secretName }}user{{ else }}operator{{ end }}
{{- end -}}
{{- end }}

{{- define "kuberefit.image" -}}
{{- $root := first . -}}
{{ $root.Values.image.registry }}/kuberefit-{{ last . }}:{{ $root.Values.image.tag | default $root.Chart.AppVersion }}
{{- with get ($root.Values.image.digests | default dict) (last .) }}@{{ . }}{{ end }}
{{- end }}

{{- define "kuberefit.pullSecrets" -}}
[{{ range .Values.image.pullSecrets }}{name: {{ quote . }}},{{ end }}]
{{- end }}

{{- define "kuberefit.placement" -}}
{{- $placement := dict -}}
{{- range $key := list "nodeSelector" "tolerations" "affinity" "priorityClassName" -}}
{{- with get $.Values $key }}{{ $_ := set $placement $key . }}{{ end -}}
{{- end -}}
{{ toYaml $placement }}
{{- end }}

{{/* The operator reads this as kuberefit_operator.settings.Settings. */}}
{{- define "kuberefit.settings" -}}
namespace: {{ .Release.Namespace | quote }}
name: {{ include "kuberefit.name" . | quote }}
webhook_configuration: {{ eq (include "kuberefit.issuer" .) "operator" | ternary (include "kuberefit.clusterName" .) "" | quote }}
release: {{ .Chart.AppVersion | quote }}
registry: {{ .Values.image.registry | quote }}
pod_labels: {{ .Values.podLabels | default dict | toJson }}
pod_annotations: {{ .Values.podAnnotations | default dict | toJson }}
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
agent_env: [
  {{- range .Values.agent.env }}
  {{- /* A pod takes only text, and people write numbers and booleans with no quotes. */}}
  {{- $text := and (hasKey . "value") (not (kindIs "string" .value)) (not (kindIs "invalid" .value)) }}
  {{- toJson ($text | ternary (set (deepCopy .) "value" (toJson .value)) .) }},
  {{- end }}]
agent_devices: {{ toJson .Values.agent.devices }}
agent_ipc_lock: {{ .Values.agent.ipcLock }}
{{- end }}

{{/* Not empty if the CRD is rendered, with the roles and the policy that go with it. */}}
{{- define "kuberefit.hasCRD" -}}
{{- $install := .Values.installCRD }}
{{- if not $install }}
{{- /* Helm would delete a CRD that was installed with no mark that keeps it, and every job with it. */}}
{{- $live := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" "refitjobs.kuberefit.dev" }}
{{- $marks := dig "metadata" "annotations" dict $live }}
{{- $owner := list (get $marks "meta.helm.sh/release-namespace") (get $marks "meta.helm.sh/release-name") }}
{{- $install = and (deepEqual $owner (list .Release.Namespace .Release.Name)) (not (hasKey $marks "helm.sh/resource-policy")) }}
{{- end }}
{{- if $install }}yes{{ end }}
{{- end }}

{{- define "kuberefit.kept" -}}
helm.sh/resource-policy: keep
argocd.argoproj.io/sync-options: Prune=false,Delete=false
{{- end }}
