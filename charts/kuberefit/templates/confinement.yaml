{{- /*
RBAC cannot tie the operator's rights to the objects that it makes, so these policies do. Without
them it could read any Secret, and run any pod, in every namespace that it serves.
*/}}
{{- if and (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) (dig "confine" true (.Values.operator | default dict)) }}
{{- $name := include "kuberefit.name" . }}
{{- $metadata := set (include "kuberefit.marks" . | fromYaml) "name" (print "confined." (include "kuberefit.clusterName" .)) }}
{{- $wayOut := "If another webhook has changed the object so, set the chart's operator.confine to false" }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [secrets, serviceaccounts, services], operations: [CREATE, UPDATE], scope: "*"}
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE], scope: "*"}
      - {apiGroups: [apps], apiVersions: [v1], resources: [deployments], operations: [CREATE, UPDATE], scope: "*"}
      - {apiGroups: [networking.k8s.io], apiVersions: [v1], resources: [networkpolicies], operations: [CREATE, UPDATE], scope: "*"}
      - {apiGroups: [rbac.authorization.k8s.io], apiVersions: [v1], resources: [roles, rolebindings], operations: [CREATE, UPDATE], scope: "*"}
      - {apiGroups: [admissionregistration.k8s.io], apiVersions: [v1], resources: [mutatingwebhookconfigurations], operations: [UPDATE], scope: "*"}
  matchConditions:
    - name: by-the-operator
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}'
  variables:
    - {name: kind, expression: request.resource.resource}
    - {name: new, expression: dyn(object)}
    - {name: old, expression: dyn(oldObject)}
    - {name: name, expression: object.metadata.name}
    - {name: job, expression: "object.metadata.?labels[?'kuberefit.dev/job'].orValue('')"}
    - {name: child, expression: "'refit-' + variables.job"}
    - name: isCertificate
      expression: >-
        variables.kind == 'secrets' && request.namespace == '{{ .Release.Namespace }}' &&
        variables.name == '{{ $name }}-webhook' && variables.new.type == 'Opaque'
    # Its label brings a new one under the second policy.
    - name: isStore
      expression: >-
        variables.kind == 'deployments' && variables.name == 'refitstore-' + variables.job &&
        (oldObject != null || 'kuberefit.dev/store' in object.metadata.labels)
    - name: hasNewPod
      expression: >-
        variables.kind == 'deployments' &&
        (oldObject == null || variables.new.spec.template != variables.old.spec.template)
    - {name: pod, expression: variables.new.spec.template.spec}
  validations:
    # The operator reads a Secret by patching it in a dry run, so this rule covers its reads too.
    - expression: >-
        variables.kind in ['pods', 'mutatingwebhookconfigurations'] || variables.isCertificate ||
        ((variables.isStore || variables.name in [variables.child, variables.child + '.token']) &&
        [variables.new, variables.old].all(each, each == null ||
        each.metadata.?labels[?'app.kubernetes.io/managed-by'].orValue('') == 'kuberefit'))
      message: the object is not kuberefit's
      reason: Forbidden
    - expression: >-
        variables.kind != 'secrets' || variables.new.type == 'Opaque' ||
        (variables.new.type == 'kubernetes.io/service-account-token' &&
        object.metadata.annotations['kubernetes.io/service-account.name'] == variables.child)
      message: the operator may get a token only for a job's own service account
      reason: Forbidden
    - expression: >-
        variables.kind != 'roles' || variables.new.rules.all(rule, rule.apiGroups == ['kuberefit.dev'] &&
        rule.verbs.all(verb, verb in ['get', 'list', 'watch']))
      message: the operator may grant only the right to read a RefitJob
      reason: Forbidden
    - expression: >-
        variables.kind != 'rolebindings' ||
        (variables.new.roleRef.kind == 'Role' && variables.new.roleRef.name == variables.child)
      message: the operator may bind only a job's own Role
      reason: Forbidden
    - expression: >-
        variables.kind != 'services' || (variables.new.spec.type == 'ClusterIP' &&
        !has(variables.new.spec.externalIPs) && 'kuberefit.dev/rendezvous' in variables.new.spec.selector)
      message: the operator may make a Service only for a rendezvous, inside the cluster. {{ $wayOut }}
      reason: Forbidden
    - expression: >-
        variables.kind != 'networkpolicies' ||
        'kuberefit.dev/rendezvous' in variables.new.spec.podSelector.?matchLabels.orValue({})
      message: the operator may make a NetworkPolicy only for a rendezvous
      reason: Forbidden
    - expression: >-
        !variables.hasNewPod || (variables.pod.automountServiceAccountToken == false &&
        !has(variables.pod.initContainers) && !variables.pod.?hostNetwork.orValue(false) &&
        !variables.pod.?hostPID.orValue(false) && !variables.pod.?hostIPC.orValue(false) &&
        variables.pod.containers.all(each, each.securityContext.runAsNonRoot &&
        !each.securityContext.allowPrivilegeEscalation && !has(each.securityContext.capabilities.add) &&
        each.securityContext.seccompProfile.type == 'RuntimeDefault' &&
        each.?ports.orValue([]).all(port, !has(port.hostPort))) &&
        variables.pod.?volumes.orValue([]).all(each, has(each.emptyDir) ||
        has(each.persistentVolumeClaim) || (has(each.secret) && each.secret.secretName == variables.child)))
      message: the operator may run only restricted pods that get no token of the API. {{ $wayOut }}
      reason: Forbidden
    - expression: >-
        !variables.hasNewPod || variables.isStore ||
        (variables.pod.?serviceAccountName.orValue('default') == 'default' &&
        variables.pod.?volumes.orValue([]).all(each, !has(each.persistentVolumeClaim)) &&
        variables.pod.containers.all(each, !has(each.envFrom) &&
        each.?env.orValue([]).all(env, !has(env.valueFrom) || has(env.valueFrom.fieldRef))))
      message: only a store may use a claim, a Secret or a service account of the user's. {{ $wayOut }}
      reason: Forbidden
    - expression: >-
        variables.kind != 'pods' || (variables.new.spec == variables.old.spec &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        [object.metadata.?labels.orValue({}), oldObject.metadata.?labels.orValue({})].all(labels,
        labels.all(key, key in ['kuberefit.dev/version', 'kuberefit.dev/revision'] ||
        object.metadata.?labels[?key] == oldObject.metadata.?labels[?key])) &&
        [object.metadata.?annotations.orValue({}), oldObject.metadata.?annotations.orValue({})].all(marks,
        marks.all(key, key == 'kuberefit.dev/credentials' ||
        object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key])))
      message: of a pod, the operator may change only its own labels and annotation. {{ $wayOut }}
      reason: Forbidden
    - expression: >-
        variables.kind != 'mutatingwebhookconfigurations' ||
        (size(variables.new.webhooks) == 1 && variables.new.webhooks.all(hook,
        [hook, variables.old.webhooks[0]].all(each, each.all(key, key == 'clientConfig' ||
        hook[key] == variables.old.webhooks[0][key])) &&
        hook.clientConfig.service == variables.old.webhooks[0].clientConfig.service))
      message: of its webhook, the operator may change only the caBundle
      reason: Forbidden
---
{{ include "kuberefit.binding" $metadata }}
{{- $metadata = set (include "kuberefit.marks" . | fromYaml) "name" (print "stores." (include "kuberefit.clusterName" .)) }}
---
# A store may use what is the user's. So it runs only in a namespace that has a RefitJob, which the
# operator cannot create.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  paramKind: {apiVersion: kuberefit.dev/v1alpha1, kind: RefitJob}
  matchConditions:
    - name: by-the-operator
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}'
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector:
      matchExpressions: [{key: kuberefit.dev/store, operator: Exists}]
    resourceRules:
      - {apiGroups: [apps], apiVersions: [v1], resources: [deployments], operations: [CREATE], scope: "*"}
  validations:
    - expression: params != null
      message: the namespace has no RefitJob
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  policyName: {{ $metadata.name }}
  validationActions: [Deny]
  paramRef: {selector: {}, parameterNotFoundAction: Deny}
{{- end }}
