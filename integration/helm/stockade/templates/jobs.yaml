{{- range $task, $hooks := dict "guard" "pre-upgrade,pre-rollback" "classes" "post-install,post-upgrade,post-rollback" "leave" "pre-delete" }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $.Release.Name }}-{{ $task }}
  annotations:
    helm.sh/hook: {{ $hooks }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  template:
    metadata:
      # Before an upgrade, the ConfigMap still has the old one.
      annotations: {policy: {{ toJson $.Values.policy }}}
    spec:
      {{- include "stockade.placement" $ | nindent 6 }}
      serviceAccountName: {{ $.Release.Name }}-cluster
      restartPolicy: Never
      volumes:
        - name: policy
          downwardAPI:
            items: [{path: policy.toml, fieldRef: {fieldPath: "metadata.annotations['policy']"}}]
      containers:
        - name: {{ $task }}
          {{- include "stockade.image" $ | nindent 10 }}
          {{- include "stockade.unprivileged" $ | nindent 10 }}
          command: [manage, {{ $task }}, {{ $.Release.Name | quote }}]
          volumeMounts:
            - {name: policy, mountPath: /policy}
{{- end }}
