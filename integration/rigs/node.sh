# shellcheck shell=bash
# What every rig starts with: a node that has Stockade installed. A rig takes the binary to test as
# its first argument, and returns once its daemons are ready. They end with scripts/isolate.
#
#   /run/rig            the binary, its handlers, and the engine's clients
#   /var/log/NAME.log   each daemon's output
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
}

# await COMMAND...: until it succeeds. Gives up at once if a daemon has died.
await() {
  local deadline=$((SECONDS + 120)) pid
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
  stockade setup containerd --write >&2
  daemon containerd
  await ctr --connect-timeout 1s version
}

install_stockade() {
  local handler runsc
  runsc=$(PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin command -v runsc) ||
    fail "runsc is missing: run scripts/setup run"
  mkdir -p $bin /etc/stockade
  install "$1" $bin/stockade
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
TOML
}

[ -n "${STOCKADE_ISOLATED:-}" ] || fail "run this through scripts/isolate"
[ ! -e $bin ] || fail "this node already has a rig"
daemons=()
umask 022
install_stockade "${1:?name the stockade binary}"
