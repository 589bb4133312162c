{{- /* The defaults in matchConstraints are written out, or each apply would count as a change. */}}
{{- define "kuberefit.binding" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- toYaml . | nindent 2 }}
spec:
  policyName: {{ .name }}
  validationActions: [Deny]
{{- end }}
{{- if semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
{{- if and .Values.webhook .Values.namespaces }}
{{- $metadata := set (include "kuberefit.marks" . | fromYaml) "name" (print "unserved." (include "kuberefit.clusterName" .)) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  matchConstraints:
    matchPolicy: Equivalent
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    objectSelector:
      matchExpressions:
        - {key: kuberefit.dev/job, operator: Exists}
        - {key: kuberefit.dev/rendezvous, operator: DoesNotExist}
        - {key: kuberefit.dev/store, operator: DoesNotExist}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: {{ toJson .Values.namespaces }}}
  validations:
    # It runs after all webhooks, so a pod that another release serves passes.
    - expression: >-
        object.spec.containers.exists(c, c.name == 'kuberefit-agent') ||
        (has(object.spec.initContainers) && object.spec.initContainers.exists(c, c.name == 'kuberefit-agent'))
      message: >-
        the pod has the label kuberefit.dev/job, but would get no sidecar and no readiness gate,
        because its namespace is not among the kuberefit chart's namespaces
---
{{ include "kuberefit.binding" $metadata }}
{{- end }}
{{- if include "kuberefit.hasCRD" . }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- $metadata := dict "name" "resources.kuberefit.dev" "labels" (include "kuberefit.labels" . | fromYaml) "annotations" (include "kuberefit.kept" . | fromYaml) }}
  {{- toYaml $metadata | nindent 2 }}
spec:
  matchConstraints:
    matchPolicy: Equivalent
    resourceRules:
      - {apiGroups: [kuberefit.dev], apiVersions: ["*"], resources: [refitjobs], operations: [CREATE, UPDATE], scope: Namespaced}
    namespaceSelector: {}
    objectSelector: {}
  variables:
    {{- range list "agent" "rendezvous" "store" }}
    # Empty if unchanged, so that a job that was stored before this check can still be edited.
    - name: {{ . }}
      expression: >-
        oldObject != null && oldObject.spec.?{{ . }}.?resources == object.spec.?{{ . }}.?resources ?
        dyn({}) : dyn(object.spec).?{{ . }}.?resources.orValue({})
    {{- end }}
    # What decides whose credentials the store gets, where it takes them, and what code reads them.
    {{- range $name, $job := dict "access" "object" "oldAccess" "oldObject" }}
    - name: {{ $name }}
      expression: >-
        {{ $job }} == null ? [] : [{{ $job }}.spec.?store.?secretName.orValue(''),
        {{ $job }}.spec.?store.?serviceAccountName.orValue(''), {{ $job }}.spec.?store.?url.orValue(''),
        {{ $job }}.spec.?agent.?image.orValue('')]
    {{- end }}
  validations:
    - expression: >-
        variables.access[0] + variables.access[1] == '' || variables.access == variables.oldAccess ||
        authorizer.group('apps').resource('deployments').namespace(request.namespace).check('create').allowed()
      message: >-
        only a user who may create Deployments in the namespace may give a store a Secret or a service
        account, or then change its url or the agent's image
      reason: Forbidden
    {{- range list "agent" "rendezvous" "store" }}
    - expression: >-
        variables.{{ . }}.all(kind, variables.{{ . }}[kind].all(name,
        name.matches('^(cpu|memory|ephemeral-storage|hugepages-.+|.+/.+)$') &&
        isQuantity(string(variables.{{ . }}[kind][name]))))
      message: >-
        spec.{{ . }}.resources may have amounts of cpu, memory, ephemeral-storage, hugepages-SIZE
        and extended resources such as rdma/hca
    - expression: >-
        !has(variables.{{ . }}.requests) || !has(variables.{{ . }}.limits) ||
        variables.{{ . }}.requests.all(name, !(name in variables.{{ . }}.limits) ||
        !quantity(string(variables.{{ . }}.requests[name])).isGreaterThan(quantity(string(variables.{{ . }}.limits[name]))))
      message: spec.{{ . }}.resources has a request above its limit
    {{- end }}
---
{{ include "kuberefit.binding" $metadata }}
{{- end }}
{{- end }}
