# What `make node-image` builds, in a registry of yours.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The text of /etc/stockade/policy.toml: --set-file policy=policy.toml. If it is empty, the node's stays,
# and a profile's class is admitted only in a namespace that lists it.
policy: ""

# Where the binaries go on the node.
binDir: /usr/local/bin

# One of the engines below.
engine: containerd

# `restart` and `check` are shell commands that run on the node. `check` succeeds once the engine serves pods.
engines:
  containerd:
    setup: containerd
    config: /etc/containerd/config.toml
    restart: systemctl restart containerd
    check: ctr plugins ls | grep -E '^io.containerd.grpc.v1 +cri .* ok *$'
  k3s:
    setup: containerd
    config: /var/lib/rancher/k3s/agent/etc/containerd/config-v3.toml.d/stockade.toml
    restart: systemctl try-restart k3s || systemctl try-restart k3s-agent
    check: k3s crictl info
  crio:
    setup: crio
    config: /etc/crio/crio.conf.d/90-stockade.conf
    restart: systemctl restart crio
    check: systemctl is-active crio

# How long an engine may take to return, before its configuration is put back.
engineTimeoutSeconds: 120

# How many nodes are changed at once in an upgrade or a removal. A node that fails holds up the rest.
maxUnavailable: 1

nodeSelector:
  kubernetes.io/os: linux
tolerations: []

metrics:
  port: 9746
  intervalSeconds: 30
