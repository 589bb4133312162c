{{- $name := include "kuberefit.name" . }}
{{- $issuer := include "kuberefit.issuer" . }}
apiVersion: v1
kind: Service
metadata:
  {{- include "kuberefit.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "kuberefit.selector" . | nindent 4 }}
  ports:
    - {name: webhook, port: 9443, targetPort: webhook}
{{- if $issuer }}
{{- $marks := include "kuberefit.marks" . | fromYaml }}
{{- if eq $issuer "cert-manager" }}
{{- $_ := set $marks.annotations "cert-manager.io/inject-ca-from" (print .Release.Namespace "/" $name) }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ include "kuberefit.clusterName" . }}
  {{- toYaml $marks | nindent 2 }}
webhooks:
  - name: sidecar.kuberefit.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    # A labelled pod without its sidecar would take traffic on the wrong weights.
    failurePolicy: Fail
    # Later webhooks add containers, and labels on which a pod's role can depend.
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 15
    clientConfig:
      {{- if eq $issuer "user" }}
      caBundle: {{ b64enc .Values.certificate.caBundle }}
      {{- end }}
      service: {name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}, path: /inject, port: 9443}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    objectSelector:
      matchExpressions:
        - {key: kuberefit.dev/job, operator: Exists}
        - {key: kuberefit.dev/rendezvous, operator: DoesNotExist}
        - {key: kuberefit.dev/store, operator: DoesNotExist}
    {{- with .Values.namespaces }}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
    {{- end }}
{{- end }}
{{- if eq $issuer "cert-manager" }}
{{- $issuerRef := .Values.certificate.issuerRef | default (dict "name" (print $name "-ca")) }}
{{- if not .Values.certificate.issuerRef }}
{{- /* The authority outlives the certificate, so a renewal changes nothing that the API server trusts. */}}
{{- range $suffix, $spec := dict "root" (dict "selfSigned" dict) "ca" (dict "ca" (dict "secretName" (print $name "-ca"))) }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ $name }}-{{ $suffix }}
  namespace: {{ $.Release.Namespace | quote }}
  {{- include "kuberefit.marks" $ | nindent 2 }}
spec: {{ toJson $spec }}
{{- end }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ $name }}-ca
  namespace: {{ .Release.Namespace | quote }}
  {{- include "kuberefit.marks" . | nindent 2 }}
spec:
  isCA: true
  commonName: kuberefit
  duration: 87600h
  secretName: {{ $name }}-ca
  issuerRef: {name: {{ $name }}-root}
{{- end }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "kuberefit.metadata" . | nindent 2 }}
spec:
  dnsNames: [{{ $name }}.{{ .Release.Namespace }}.svc]
  secretName: {{ $name }}-tls
  issuerRef: {{ toJson $issuerRef }}
{{- end }}
