# shellcheck shell=bash
# The images that the engines' tests run, made of Debian's packages. $tools/images/NAME.tar is
# localhost/NAME:latest, for `docker load`, `podman load` and `ctr images import`.

: "${tools:?}"

fill_busybox() {
  local applet
  mkdir bin etc root
  mkdir -m 1777 tmp
  cp /bin/busybox bin/
  for applet in $(bin/busybox --list | grep -vx busybox); do ln -s busybox "bin/$applet"; done
  add_accounts
}

# Like Kubernetes' own pause image, it holds one static program and no /etc.
fill_pause() {
  cp /bin/busybox sleep
}

# Unpacked and never configured, which takes seconds where an installation takes minutes.
add_packages() {
  unpack_whole "$PWD" trixie base-files bash coreutils dash grep sed "$@"
  add_accounts
}

fill_debian() {
  add_packages git npm python3-pip python3-setuptools python3-wheel
  # pip reads this even when it is offline.
  cat usr/share/ca-certificates/mozilla/*.crt >etc/ssl/certs/ca-certificates.crt
  # Without byte code, every start of pip would compile it again.
  chroot . python3 -m compileall -q /usr/lib/python3{,.13} >&2
}

# Servers that start as root, with the entrypoints of integration/images, and a working apt.
fill_services() {
  local id=100 name
  add_packages apt diffutils dpkg findutils libc-bin nginx nodejs passwd postgresql redis-server tar util-linux
  rm -rf usr/lib/*/lib{LLVM,z3}* usr/lib/postgresql/*/lib/{bitcode,llvmjit*}
  for name in _apt postgres redis www-data; do
    echo "$name:x:$((++id)):$id::/nonexistent:/bin/sh" >>etc/passwd
    echo "$name:x:$id:" >>etc/group
  done
  touch var/lib/dpkg/status
  rm -rf var/run && ln -s ../run var/run
  install -D -t app "${here:?}"/../integration/images/*
}

add_accounts() {
  printf '%s\n' root:x:0:0:root:/root:/bin/sh nobody:x:65534:65534:nobody:/nonexistent:/bin/sh >etc/passwd
  printf '%s\n' root:x:0: nogroup:x:65534: >etc/group
}

# image NAME CONFIG [FILE...]: builds it with fill_NAME, unless the archive was made by this very recipe.
image() {
  local name=$1 config=$2 archive=$tools/images/$1.tar work=$tools/images/$1.partial recipe
  recipe=$(declare -f "fill_$name" add_accounts add_packages && echo "$config" && cat "${@:3}" </dev/null)
  [ ! -e "$archive" ] || [ "$(cat "$archive.recipe" 2>/dev/null)" != "$recipe" ] || return 0
  begin "building the $name image"
  rm -rf "$work"
  mkdir -p "$work/root"
  (cd "$work/root" && "fill_$name")
  "${here:?}/pack-image" "$work/root" "localhost/$name:latest" "$config" "$archive"
  echo "$recipe" >"$archive.recipe"
  rm -r "$work"
}

build_images() {
  install_packages busybox-static
  image busybox '{"Env": ["PATH=/bin"], "Cmd": ["sh"]}'
  image pause '{"Entrypoint": ["/sleep", "3650d"], "User": "65535:65535"}'
  image debian '{"Env": ["PATH=/usr/local/bin:/usr/bin"], "Cmd": ["bash"], "User": "root"}'
  image services '{"Env": ["PATH=/usr/sbin:/usr/bin"], "WorkingDir": "/app"}' "$here"/../integration/images/*
}
