{{- $engine := required (printf "engine is %q, and engines has no such entry." .Values.engine) (index .Values.engines .Values.engine) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
data:
  policy.toml: {{ toJson .Values.policy }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: stockade, app.kubernetes.io/instance: {{ .Release.Name | quote }}}
  updateStrategy:
    rollingUpdate: {maxUnavailable: {{ .Values.maxUnavailable }}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: stockade, app.kubernetes.io/instance: {{ .Release.Name | quote }}}
      annotations:
        checksum/policy: {{ sha256sum .Values.policy }}
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ .Values.metrics.port | quote }}
    spec:
      {{- include "stockade.placement" . | nindent 6 }}
      serviceAccountName: {{ .Release.Name }}-node
      # Only the container that labels the node gets the token.
      automountServiceAccountToken: false
      hostPID: true
      # A change that is under way is finished, or undone.
      terminationGracePeriodSeconds: {{ mul 3 .Values.engineTimeoutSeconds }}
      volumes:
        - {name: host, hostPath: {path: /}}
        - {name: policy, configMap: {name: {{ .Release.Name | quote }}}}
        - {name: metrics, emptyDir: {}}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt}
      containers:
        - name: node
          {{- include "stockade.image" . | nindent 10 }}
          command: [manage, node]
          securityContext: {privileged: true}
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: GOAL, value: install}
            - {name: BIN, value: {{ .Values.binDir | quote }}}
            - {name: ENGINE, value: {{ $engine.setup | quote }}}
            - {name: CONFIG, value: {{ $engine.config | quote }}}
            - {name: RESTART, value: {{ $engine.restart | replace "$" "$$" | quote }}}
            - {name: CHECK, value: {{ $engine.check | replace "$" "$$" | quote }}}
            - {name: PATIENCE, value: {{ .Values.engineTimeoutSeconds | quote }}}
            - {name: INTERVAL, value: {{ .Values.metrics.intervalSeconds | quote }}}
          volumeMounts:
            - {name: host, mountPath: /host, mountPropagation: HostToContainer}
            - {name: policy, mountPath: /policy}
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
            - {name: metrics, mountPath: /www/metrics}
          readinessProbe:
            exec: {command: [test, -e, /tmp/ready]}
            periodSeconds: 3
        - name: metrics
          {{- include "stockade.image" . | nindent 10 }}
          {{- include "stockade.unprivileged" . | nindent 10 }}
          command: [httpd, -f, -h, /www, -c, /etc/httpd.conf, -p, {{ .Values.metrics.port | quote }}]
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          volumeMounts:
            - {name: metrics, mountPath: /www/metrics, readOnly: true}
