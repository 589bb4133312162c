{{- $name := include "kuberefit.name" . }}
{{- $settings := include "kuberefit.settings" . | fromYaml | toPrettyJson }}
{{- /* An upgrade keeps the certificate, so the API server and the operator never disagree on it. */}}
{{- $tls := (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- if not $tls }}
{{- $host := printf "%s.%s.svc" $name .Release.Namespace }}
{{- $ca := genCA "kuberefit" 3650 }}
{{- $signed := genSignedCert "kuberefit-webhook" nil (list $host) 3650 $ca }}
{{- $tls = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $signed.Cert) "tls.key" (b64enc $signed.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "kuberefit.metadata" . | nindent 2 }}
type: kubernetes.io/tls
data:
  {{- toYaml $tls | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kuberefit.metadata" . | nindent 2 }}
data:
  settings.json: |
    {{- $settings | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kuberefit.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "kuberefit.selector" . | nindent 4 }}
  ports:
    - {name: webhook, port: 9443}
{{- if .Values.webhook }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ include "kuberefit.clusterName" . }}
  labels:
    {{- include "kuberefit.labels" . | nindent 4 }}
webhooks:
  - name: sidecar.kuberefit.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    # A labelled pod without its sidecar would take traffic on the wrong weights.
    failurePolicy: Fail
    timeoutSeconds: 15
    clientConfig:
      caBundle: {{ get $tls "ca.crt" }}
      service: {name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}, path: /inject, port: 9443}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    objectSelector:
      matchExpressions:
        - {key: kuberefit.dev/job, operator: Exists}
        - {key: kuberefit.dev/rendezvous, operator: DoesNotExist}
    {{- with .Values.namespaces }}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
    {{- end }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kuberefit.metadata" . | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "kuberefit.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kuberefit.labels" . | nindent 8 }}
      annotations:
        kuberefit.dev/settings: {{ print $settings (get $tls "tls.crt") | sha256sum | quote }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: 15
      imagePullSecrets: {{ include "kuberefit.pullSecrets" . }}
      {{- with include "kuberefit.placement" . | fromYaml }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      containers:
        - name: operator
          image: {{ include "kuberefit.image" (list . "operator") | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - operator
            - --settings=/etc/kuberefit/settings.json
            - --webhook-tls=/etc/webhook
            - --host=$(POD_IP)
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          ports:
            - {name: webhook, containerPort: 9443}
            - {name: kuberefit-http, containerPort: 7631}
          startupProbe:
            httpGet: {path: /healthz, port: kuberefit-http}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: kuberefit-http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /healthz, port: kuberefit-http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ .Values.operator.resources | default dict | toJson }}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: settings, mountPath: /etc/kuberefit, readOnly: true}
            - {name: webhook, mountPath: /etc/webhook, readOnly: true}
      volumes:
        - {name: settings, configMap: {name: {{ $name }}}}
        - {name: webhook, secret: {secretName: {{ $name }}}}
