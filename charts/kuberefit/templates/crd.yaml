{{- if .Values.installCRD }}
{{ .Files.Get "files/refitjobs.yaml" }}
{{- end }}
