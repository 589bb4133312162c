{{- $install := .Values.installCRD }}
{{- if not $install }}
{{- /* Helm would delete the CRD of 0.1.0, which has no mark that keeps it, and every job with it. */}}
{{- $live := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" "refitjobs.kuberefit.dev" }}
{{- $marks := dig "metadata" "annotations" dict $live }}
{{- $owner := list (get $marks "meta.helm.sh/release-namespace") (get $marks "meta.helm.sh/release-name") }}
{{- $install = and (deepEqual $owner (list .Release.Namespace .Release.Name)) (not (hasKey $marks "helm.sh/resource-policy")) }}
{{- end }}
{{- if $install }}
{{ .Files.Get "files/refitjobs.yaml" }}
{{- end }}
