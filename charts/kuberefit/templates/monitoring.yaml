{{- define "kuberefit.monitoringMetadata" -}}
name: {{ .Release.Name }}-{{ .Suffix }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "kuberefit.labels" . | fromYaml | merge (dict) .Values.monitoring.labels .Labels | toYaml | nindent 2 }}
{{- end }}
{{- $root := dict "Release" .Release "Chart" .Chart "Values" .Values "Labels" dict }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "kuberefit.monitoringMetadata" (set $root "Suffix" "operator") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "kuberefit.selector" . | nindent 6 }}
  podMetricsEndpoints:
    # The operator labels each series with the job's namespace, which is not its own.
    - {port: kuberefit-http, honorLabels: true}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "kuberefit.monitoringMetadata" (set $root "Suffix" "jobs") | nindent 2 }}
spec:
  namespaceSelector: {{ ternary (dict "any" true) (dict "matchNames" .Values.namespaces) (empty .Values.namespaces) | toJson }}
  selector:
    matchExpressions:
      - {key: kuberefit.dev/job, operator: Exists}
  podMetricsEndpoints:
    - port: kuberefit-http
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_kuberefit_dev_job], targetLabel: refitjob}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "kuberefit.monitoringMetadata" (set $root "Suffix" "alerts") | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
{{- $_ := set $root "Labels" (dict "grafana_dashboard" "1") }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kuberefit.monitoringMetadata" (set $root "Suffix" "dashboard") | nindent 2 }}
data:
  kuberefit.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
