{{- if include "kuberefit.hasCRD" . }}
{{ .Files.Get "files/refitjobs.yaml" }}
{{- end }}
