# shellcheck shell=bash
# Debian's packages for scripts/setup. Each suite has an apt state of its own under $tools/apt, so
# the machine's sources are never edited, and a broken one among them stops nothing.

: "${tools:?}" "${codename:?}"

# Prints "URI SUITE" for each `main` component that apt is configured with.
configured_sources() {
  # shellcheck disable=SC2016 # these are apt's variables
  apt-get indextargets --no-release-info --format '$(REPO_URI) $(RELEASE)' \
    'Identifier: Packages' 'Component: main' | awk '!seen[$0]++'
}

# Vendors' repositories use the release's name too, but only Debian's has an -updates suite.
debian_mirror() {
  configured_sources | awk -v name="$codename" '
    $2 ~ "^(" name "|stable|oldstable)-updates$" { certain = $1 }
    $2 == name && !likely { likely = $1 }
    END { if (certain likely == "") exit 1; print certain ? certain : likely }' ||
    fail "apt has no source for Debian $codename"
}

# sources_for SUITE. "host" is this machine's release with its updates and backports.
sources_for() {
  local mirror
  mirror=$(debian_mirror)
  if [ "$1" = host ]; then
    printf '%s\n' "$mirror $codename" "$mirror $codename-updates"
    configured_sources | awk '$2 ~ /-security$/'
    [ "$codename" = bookworm ] || echo "$mirror $codename-backports"
  else
    echo "$mirror $1"
  fi | sed 's|.*|deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] & main|'
}

# in_suite SUITE[:ARCHITECTURE] PROGRAM ARG...: apt-get or apt-cache on that suite, whose lists are fetched once a run.
in_suite() {
  local suite=${1%:*} foreign=${1#"${1%:*}"} program=$2 state=$tools/apt/${1/:/-}
  shift 2
  local options=(-qq -o "Dir::Etc::sourcelist=$state/sources.list" -o Dir::Etc::sourceparts=-
    -o "Dir::State::lists=$state/lists" -o "Dir::Cache=$state/cache" -o APT::Default-Release=
    -o APT::Sandbox::User=root -o Acquire::Languages=none -o Acquire::Retries=3
    -o DPkg::Lock::Timeout=300)
  [ "$suite" = host ] || options+=(-o Dir::State::status=/dev/null)
  [ -z "$foreign" ] || options+=(-o "APT::Architecture=${foreign#:}" -o "APT::Architectures=${foreign#:}")
  if [ "$(cat "$state/updated-by" 2>/dev/null)" != "$$" ]; then
    mkdir -p "$state/lists/partial" "$state/cache/archives/partial"
    sources_for "$suite" >"$state/sources.list"
    apt-get "${options[@]}" update >&2
    echo $$ >"$state/updated-by"
  fi
  DEBIAN_FRONTEND=noninteractive "$program" "${options[@]}" "$@"
}

# install_packages PACKAGE...: those that are missing, on the machine itself.
install_packages() {
  local package missing=() installed
  installed=$(dpkg-query -W -f '${db:Status-Status} ${Package}\n' "$@" 2>/dev/null) || true
  for package; do
    grep -qxF "installed $package" <<<"$installed" || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  begin "installing ${missing[*]}"
  in_suite host apt-get install -y --no-install-recommends "${missing[@]}" >/dev/null
}

# unpack_whole FOLDER SUITE PACKAGE...: with all that they depend on, into the folder at that path.
unpack_whole() {
  local archive folder=$1 archives=$1.archives
  mkdir -p "$folder" "$archives/partial"
  in_suite "$2" apt-get install -y --download-only --no-install-recommends -o "Dir::Cache::Archives=$archives" "${@:3}" >/dev/null
  for archive in "$archives"/*.deb; do dpkg -x "$archive" "$folder"; done
  rm -rf "$archives" "$folder"/usr/share/{doc,locale,man}
}

# unpack FOLDER SUITE PACKAGE...: their files only, so no service starts. FOLDER appears complete or not at all.
unpack() {
  local folder=$tools/$1 suite=$2 archive
  shift 2
  [ ! -d "$folder" ] || return 0
  begin "unpacking $* from $suite"
  rm -rf "$folder.partial"
  mkdir -p "$folder.partial/archives"
  (cd "$folder.partial/archives" && in_suite "$suite" apt-get download "$@")
  for archive in "$folder.partial"/archives/*.deb; do dpkg -x "$archive" "$folder.partial"; done
  rm -r "$folder.partial/archives"
  mv "$folder.partial" "$folder"
}
