{{- define "stockade.image" -}}
image: {{ required "Set image to what `make node-image` builds." .Values.image | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
{{- end }}

{{- define "stockade.unprivileged" -}}
securityContext:
  runAsUser: 65534
  runAsNonRoot: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}

{{/* What the node's pods and the jobs share. */}}
{{- define "stockade.placement" -}}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- end }}
