{{- define "kuberefit.rules" -}}
- apiGroups: [kuberefit.dev]
  resources: [refitjobs]
  verbs: [get, list, watch]
- apiGroups: [kuberefit.dev]
  resources: [refitjobs/status]
  verbs: [update]
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
# A job's children. The operator lists and deletes none: the garbage collector removes them.
- apiGroups: [""]
  resources: [secrets, serviceaccounts, services]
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
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "kuberefit.metadata" . | nindent 2 }}
{{- range $namespace := .Values.namespaces | default (list "") }}
{{- $role := ternary "ClusterRole" "Role" (empty $namespace) }}
{{- range $kind := list $role (print $role "Binding") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ include "kuberefit.clusterName" $ }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "kuberefit.labels" $ | nindent 4 }}
{{- if eq $kind $role }}
rules:
  {{- include "kuberefit.rules" $ | nindent 2 }}
{{- else }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $role }}
  name: {{ include "kuberefit.clusterName" $ }}
subjects:
  - kind: ServiceAccount
    name: {{ include "kuberefit.name" $ }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
{{- end }}
{{- end }}
{{- if .Values.installCRD }}
{{- /* Whoever may view or edit a namespace's workloads may do the same with its RefitJobs. */}}
{{- range $role, $verbs := dict "view" "get, list, watch" "edit" "create, update, patch, delete, deletecollection" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kuberefit-{{ $role }}
  labels:
    {{- include "kuberefit.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - apiGroups: [kuberefit.dev]
    resources: [refitjobs]
    verbs: [{{ $verbs }}]
{{- end }}
{{- end }}
