{{- define "kuberefit.rules" -}}
- apiGroups: [kuberefit.dev]
  resources: [refitjobs]
  verbs: [get, list, watch]
- apiGroups: [kuberefit.dev]
  resources: [refitjobs/status]
  verbs: [update]
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch, patch]
- apiGroups: [""]
  resources: [events]
  verbs: [create, list]
# To tell whether a workload that cannot create its pods is a job's.
- apiGroups: [apps]
  resources: [replicasets, statefulsets]
  verbs: [get]
- apiGroups: [batch]
  resources: [jobs]
  verbs: [get]
# To tell whether a JobSet waits for a pod to be Ready.
- apiGroups: [jobset.x-k8s.io]
  resources: [jobsets]
  verbs: [get]
# No policy can confine a get, so it reads its Secrets by a patch, which one can.
- apiGroups: [""]
  resources: [secrets]
  verbs: [create, patch]
# A job's children. The operator lists and deletes none: the garbage collector removes them.
- apiGroups: [""]
  resources: [serviceaccounts, services]
  verbs: [get, create, patch]
- apiGroups: [apps]
  resources: [deployments]
  verbs: [get, create, patch]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, create, patch]
- apiGroups: [rbac.authorization.k8s.io]
  resources: [roles, rolebindings]
  verbs: [get, create, patch]
{{- end }}
{{- define "kuberefit.ownRules" -}}
{{- $name := include "kuberefit.name" . -}}
# It owns the Lease and the Secret, so that they go with the release.
- {apiGroups: [""], resources: [serviceaccounts], resourceNames: [{{ $name }}], verbs: [get]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $name }}], verbs: [get, update]}
{{- if eq (include "kuberefit.issuer" .) "operator" }}
- {apiGroups: [""], resources: [secrets], verbs: [create]}
- {apiGroups: [""], resources: [secrets], resourceNames: [{{ $name }}-webhook], verbs: [get, update]}
{{- end }}
{{- end }}
{{- define "kuberefit.clusterRules" -}}
{{- $readNodes := dig "readNodes" nil (.Values.operator | default dict) -}}
{{- if kindIs "bool" $readNodes | ternary $readNodes (empty .Values.namespaces) }}
- {apiGroups: [""], resources: [nodes], verbs: [get]}
{{- end }}
{{- if eq (include "kuberefit.issuer" .) "operator" }}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations]
  resourceNames: [{{ include "kuberefit.clusterName" . }}]
  verbs: [get, patch]
{{- end }}
{{- end }}
{{- /* Gives the operator `rules` in `namespace`, or in the whole cluster if that is empty. */}}
{{- define "kuberefit.grant" -}}
{{- $role := ternary "ClusterRole" "Role" (empty .namespace) }}
{{- range $kind := list $role (print $role "Binding") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $.name }}
  {{- with $.namespace }}
  namespace: {{ quote . }}
  {{- end }}
  {{- include "kuberefit.marks" $.root | nindent 2 }}
{{- if eq $kind $role }}
rules:
  {{- trim $.rules | nindent 2 }}
{{- else }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $role }}
  name: {{ $.name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "kuberefit.name" $.root }}
    namespace: {{ $.root.Release.Namespace | quote }}
{{- end }}
{{- end }}
{{- end }}
{{- $name := include "kuberefit.clusterName" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "kuberefit.metadata" . | nindent 2 }}
{{- range .Values.namespaces | default (list "") }}
{{- include "kuberefit.grant" (dict "root" $ "name" $name "namespace" . "rules" (include "kuberefit.rules" $)) }}
{{- end }}
{{- include "kuberefit.grant" (dict "root" . "name" (print "own." $name) "namespace" .Release.Namespace "rules" (include "kuberefit.ownRules" .)) }}
{{- with include "kuberefit.clusterRules" . }}
{{- include "kuberefit.grant" (dict "root" $ "name" (print "cluster." $name) "namespace" "" "rules" .) }}
{{- end }}
{{- if include "kuberefit.hasCRD" . }}
{{- /* Whoever may view or edit a namespace's workloads may do the same with its RefitJobs. */}}
{{- range $role, $verbs := dict "view" "get, list, watch" "edit" "create, update, patch, delete, deletecollection" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuberefit-{{ $role }}
  annotations:
    {{- include "kuberefit.kept" . | nindent 4 }}
  labels:
    {{- include "kuberefit.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - apiGroups: [kuberefit.dev]
    resources: [refitjobs]
    verbs: [{{ $verbs }}]
{{- end }}
{{- end }}
