{{- $name := include "kuberefit.name" . }}
{{- $settings := include "kuberefit.settings" . | fromYaml | toPrettyJson }}
{{- $mounted := has (include "kuberefit.issuer" .) (list "cert-manager" "user") }}
{{- $selector := include "kuberefit.selector" . | fromYaml }}
{{- $operator := .Values.operator | default dict }}
{{- $port := dig "webhookPort" 9443 $operator | int }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kuberefit.metadata" . | nindent 2 }}
data:
  settings.json: |
    {{- $settings | nindent 4 }}
---
{{- if dig "disruptionBudget" true $operator }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "kuberefit.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector: {matchLabels: {{ toJson $selector }}}
---
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kuberefit.metadata" . | nindent 2 }}
spec:
  replicas: {{ dig "replicas" 2 $operator | int }}
  selector:
    matchLabels:
      {{- include "kuberefit.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (include "kuberefit.labels" . | fromYaml) (.Values.podLabels | default dict) | toJson }}
      annotations: {{ merge (dict "kuberefit.dev/settings" (sha256sum $settings)) (.Values.podAnnotations | default dict) | toJson }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: 15
      imagePullSecrets: {{ include "kuberefit.pullSecrets" . }}
      {{- with include "kuberefit.placement" . | fromYaml }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      topologySpreadConstraints:
        {{- range $operator.topologySpreadConstraints }}
        - {{ merge (deepCopy .) (dict "labelSelector" (dict "matchLabels" $selector)) | toJson }}
        {{- else }}
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {{ toJson $selector }}}
          matchLabelKeys: [pod-template-hash]
        {{- end }}
        {{- end }}
      containers:
        - name: operator
          image: {{ include "kuberefit.image" (list . "operator") | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - operator
            - --settings=/etc/kuberefit/settings.json
            {{- if $mounted }}
            - --webhook-tls=/etc/webhook
            {{- end }}
            - --webhook-port={{ $port }}
            - --pod=$(POD_NAME)
            - --host=$(POD_IP)
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: status.podIP}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: metadata.name}}}
          ports:
            - {name: webhook, containerPort: {{ $port }}}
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
            httpGet: {path: /readyz, port: kuberefit-http}
            periodSeconds: 2
            timeoutSeconds: 5
          resources: {{ $operator.resources | default dict | toJson }}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: settings, mountPath: /etc/kuberefit, readOnly: true}
            {{- if $mounted }}
            - {name: webhook, mountPath: /etc/webhook, readOnly: true}
            {{- end }}
      volumes:
        - {name: settings, configMap: {name: {{ $name }}}}
        {{- if $mounted }}
        - {name: webhook, secret: {secretName: {{ .Values.certificate.secretName | default (print $name "-tls") | quote }}}}
        {{- end }}
