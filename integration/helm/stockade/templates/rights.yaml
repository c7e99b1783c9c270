apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-node
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-cluster
rules:
  - {apiGroups: [node.k8s.io], resources: [runtimeclasses], verbs: [get, create, patch]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    verbs: [get, create, patch]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    resourceNames: [stockade-upgrade]
    verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .Release.Name }}-cluster
rules:
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ .Release.Name | quote }}], verbs: [get, list, watch, patch]}
{{- range $name, $kinds := dict "node" (list "ClusterRole") "cluster" (list "ClusterRole" "Role") }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
{{- range $kinds }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ . }}Binding
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ . }}, name: {{ $.Release.Name }}-{{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $.Release.Name }}-{{ $name }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
{{- end }}
