{{/* files/panels.yaml in Grafana's format. */}}
{{- define "kuberefit.dashboard" -}}
{{- $source := `{type: prometheus, uid: "${datasource}"}` -}}
title: kuberefit
uid: kuberefit
schemaVersion: 39
refresh: 30s
time: {from: now-1h, to: now}
templating:
  list:
    - {name: datasource, type: datasource, query: prometheus}
    - name: namespace
      type: query
      datasource: {{ $source }}
      refresh: 2
      query: label_values(kuberefit_job_replicas, namespace)
    - name: refitjob
      type: query
      datasource: {{ $source }}
      refresh: 2
      query: label_values(kuberefit_job_replicas{namespace="$namespace"}, refitjob)
panels:
  {{- range $n, $panel := .Files.Get "files/panels.yaml" | fromYamlArray }}
  - id: {{ add1 $n }}
    type: timeseries
    title: {{ quote $panel.title }}
    datasource: {{ $source }}
    gridPos: {w: 12, h: 8, x: {{ mod $n 2 | mul 12 }}, "y": {{ div $n 2 | mul 8 }}}
    fieldConfig: {defaults: {unit: {{ $panel.unit }}}}
    targets:
      {{- range $index, $legend := keys $panel.queries | sortAlpha }}
      - refId: Q{{ $index }}
        legendFormat: {{ quote $legend }}
        expr: {{ get $panel.queries $legend | replace "JOB" `namespace="$namespace", refitjob="$refitjob"` | quote }}
      {{- end }}
  {{- end }}
{{- end }}
