# shellcheck shell=bash
# What every rig starts with: a node that has Stockade installed. A rig takes the binary to test as
# its first argument, and returns once its daemons are ready. They end with scripts/isolate.
#
#   /run/rig            the binary, its handlers, and the engine's clients
#   /var/log/NAME.log   each daemon's output. Its pid is in /run/rig/NAME.pid
#   RIG_POLICY          lines for the top of the node's policy
set -euo pipefail

rigs=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
tools=${STOCKADE_TOOLS:?run this through scripts/isolate}
bin=/run/rig
PATH=$bin:$PATH

fail() {
  echo "rig: $*" >&2
  exit 1
}

# daemon PROGRAM ARG...
daemon() {
  setsid "$@" </dev/null >"/var/log/$1.log" 2>&1 &
  daemons[$!]=$1
  echo $! >"$bin/$1.pid"
}

# await COMMAND...: until it succeeds. Gives up at once if a daemon has died.
await() {
  local deadline=$((SECONDS + ${STOCKADE_TEST_PATIENCE:-120})) pid
  until "$@" &>/var/log/await.log; do
    for pid in "${!daemons[@]}"; do
      kill -0 "$pid" 2>/dev/null || fail "${daemons[pid]} exited: $(tail -n 20 "/var/log/${daemons[pid]}.log")"
    done
    [ $SECONDS -lt $deadline ] || fail "still failing: $*: $(tail -n 20 /var/log/*.log)"
    sleep 0.3
  done
}

# install_engine 20|28: that Docker release, with the containerd that Debian pairs with it.
install_engine() {
  [ -d "$tools/docker-$1" ] || fail "Docker $1 is missing: run scripts/setup engines"
  ln -s -t $bin "$tools/docker-$1"/usr/{bin,sbin}/*
  # Debian's docker-init is a link to a package that is only unpacked.
  ln -sf "$tools/docker-20/usr/bin/tini-static" $bin/docker-init
}

# start_containerd 1|2: release 1.6 gets a file of config version 2, and release 2 one of version 3.
start_containerd() {
  local plugin
  mkdir /etc/containerd
  mkdir -p /etc/cni/net.d /opt/cni
  ln -s "$tools/cni/usr/lib/cni" /opt/cni/bin
  cat >/etc/cni/net.d/pods.conflist <<JSON
{"name": "pods", "cniVersion": "1.0.0", "plugins": [
  {"type": "bridge", "bridge": "pods", "isDefaultGateway": true, "hairpinMode": true,
   "ipam": {"type": "host-local", "subnet": "198.51.100.0/24"}}]}
JSON
  case $1 in
    1) install_engine 20 && plugin=io.containerd.grpc.v1.cri ;;
    2) install_engine 28 && plugin=io.containerd.cri.v1.runtime ;;
    *) fail "there is no containerd $1" ;;
  esac
  cat >/etc/containerd/config.toml <<TOML
version = $(($1 + 1))

[plugins."$plugin"]
restrict_oom_score_adj = true # root may lack CAP_SYS_RESOURCE here
TOML
  if [ "$1" = 1 ]; then
    echo 'sandbox_image = "localhost/pause:latest"'
  else
    printf '\n[plugins."io.containerd.cri.v1.images".pinned_images]\nsandbox = "localhost/pause:latest"\n'
  fi >>/etc/containerd/config.toml
  # Under systemd the driver is in a drop-in, for `setup` to find.
  if [ -d /run/systemd/system ]; then
    sed -i '1a imports = ["conf.d/*.toml"]' /etc/containerd/config.toml
    mkdir /etc/containerd/conf.d
    printf 'version = %s\n[plugins."%s".containerd.runtimes.runc.options]\nSystemdCgroup = true\n' $(($1 + 1)) $plugin >/etc/containerd/conf.d/driver.toml
  fi
  [ -n "${RIG_BARE:-}" ] || stockade setup containerd --write >&2
  daemon containerd
  await ctr --connect-timeout 1s version
}

install_stockade() {
  local handler runsc list='["example.com", "web:8080", "*.svc.test:*"]'
  runsc=$(PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin command -v runsc) ||
    fail "runsc is missing: run scripts/setup run"
  mkdir -p $bin /etc/stockade
  install -t $bin "$1" "$1-gateway" "$1-pull"
  for handler in trusted standard untrusted microvm; do ln -s stockade "$bin/stockade-$handler"; done
  # A link of the node's own, which a test may remove.
  ln -s "$runsc" $bin/runsc
  [ ! -d "$tools/kernel" ] || "$rigs/../../scripts/guest-image" "$tools/kernel" "$1" /var/lib/stockade/guest >&2
  cat >/etc/stockade/policy.toml <<TOML
${RIG_POLICY:-}
[runsc]
path = "$bin/runsc"

[microvm]
image = "/var/lib/stockade/guest"
accelerator = "tcg"

[gateway]
ca_file = "/run/internet/ca.pem"

[tiers.standard]
private_ranges = ["10.99.0.0/16", "172.16.0.0/12", "192.168.0.0/16"]
[tiers.untrusted]
private_ranges = ["10.99.0.0/16", "172.16.0.0/12", "192.168.0.0/16"]

[profiles.web]
tier = "standard"
secrets = ["LISTED_KEY@example.com"]
egress = $list
[profiles.agent]
tier = "untrusted"
egress = $list
[profiles.machine]
tier = "untrusted"
backend = "microvm"
egress = $list
[profiles.contained]
tier = "standard"
root_user = "contain"
egress = ["packages.example.com"]
[profiles.contained-runsc]
tier = "untrusted"
root_user = "contain"
egress = ["packages.example.com"]
[profiles.contained-vm]
tier = "untrusted"
backend = "microvm"
root_user = "contain"
[profiles.owner]
tier = "standard"
root_user = "contain"
owned_host_paths = ["/tmp/owned"]
[profiles.owner-runsc]
tier = "untrusted"
root_user = "contain"
owned_host_paths = ["/tmp/owned"]
[profiles.brief]
tier = "standard"
max_lifetime = "1s"
[profiles.loose]
tier = "standard"
root_user = "keep"
TOML
}

# The node routes to tests/internet, which leads nowhere else. Its log is /run/internet/log.
start_internet() {
  ip netns add internet
  ip link add uplink type veth peer eth0 netns internet
  ip address add 10.7.0.2/24 dev uplink
  ip link set uplink up
  ip -n internet address add 10.7.0.1/24 dev eth0
  ip -n internet link set eth0 up
  ip -n internet link set lo up
  ip -n internet route add default via 10.7.0.2
  for range in 203.0.113.0/24 10.99.0.0/16; do ip route add $range via 10.7.0.1; done
  echo 1 >/proc/sys/net/ipv4/ip_forward
  echo 'nameserver 203.0.113.53' >/etc/resolv.conf
  daemon nsenter --net=/run/netns/internet "$rigs/../../tests/internet/up" /run/internet
  await grep ready /var/log/nsenter.log
}

[ -n "${STOCKADE_ISOLATED:-}" ] || fail "run this through scripts/isolate"
[ ! -e $bin ] || fail "this node already has a rig"
daemons=()
umask 022
install_stockade "${1:?name the stockade binary}"
start_internet
