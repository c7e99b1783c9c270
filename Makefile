# Each target first installs what it needs: see scripts/setup.

export STOCKADE_TOOLS ?= /var/cache/stockade-dev
export PATH := $(STOCKADE_TOOLS)/bin:$(PATH)

# A test waits for part of its time, so one more than there are cores keeps them busy.
export RUST_TEST_THREADS ?= $(shell echo $$(($$(nproc) + 1)))

# Found by their first line, since most have no extension.
SCRIPTS = $(shell git grep --untracked -nIE '^.(!/.*[/ ](ba)?sh$$| shellcheck shell=)' | sed -n 's/:1:.*//p')

.PHONY: build guest-image run test test-containers test-vm lint check
.NOTPARALLEL:

build:
	scripts/setup build
	cargo build --release --locked

run:
	scripts/setup run
	cargo build --release --locked
	scripts/isolate examples/tiers/run $(abspath target/release/stockade)

guest-image: build
	scripts/setup vm
	scripts/guest-image $(STOCKADE_TOOLS)/kernel target/release/stockade target/guest

# Other suites join by becoming prerequisites of `test`.
test: test-containers test-robustness test-vm

test-containers:
	scripts/setup test vm
	cargo test --locked --lib --test architecture --test seeds
	cargo test --locked --test containers -- --skip microvm

test-vm:
	scripts/setup test vm
	scripts/test-vm

.PHONY: test-arm test-kvm test-lsm test-qemu test-systemd
test-arm:
	scripts/setup vm arm
	scripts/test-vm arm

test-systemd:
	scripts/setup kubernetes vm
	cargo build --locked
	for engine in docker kubernetes; do \
	  VM_MEMORY=6G VM_TIMEOUT=2400 scripts/vm --systemd integration/tests/systemd $(abspath target/debug/stockade) $$engine || exit; \
	done

test-lsm:
	scripts/setup test vm lsm
	scripts/test-vm lsm

test-kvm:
	scripts/setup test vm
	scripts/test-vm kvm

test-qemu:
	scripts/setup test vm qemus
	for suite in trixie forky; do \
	  cargo --config "target.'cfg(target_os = \"linux\")'.runner = 'scripts/with-qemu $$suite'" \
	    test --locked --test containers -- microvm:: but_not_logs_or_fates::microvm an_entrypoint_runs_as_it_is_and_the_image_keeps_its_owners::microvm || exit; \
	done

lint:
	scripts/setup lint
	cargo fmt --check
	cargo tree --locked --manifest-path fuzz/Cargo.toml --depth 0
	cargo clippy --locked --all-targets -- -D warnings
	cargo clippy --locked --test '*' -- -D warnings
	shellcheck --external-sources $(SCRIPTS)
	ruff format --no-cache --check
	ruff check --no-cache
	$(STOCKADE_TOOLS)/python/bin/mypy --config-file integration/python/pyproject.toml --cache-dir target/mypy \
	  integration/python/src examples

# For before a commit. It leaves out the cases on guests, which take most of the time.
check: lint
	scripts/setup test vm
	cargo test --locked --lib --test architecture --test seeds
	cargo test --locked --test containers -- --skip runsc --skip microvm

# MEASURES picks some, as in `make bench MEASURES="run exec"`. See docs/performance.md.
# Only what is measured needs an optimised build.
.PHONY: bench bench-vm
bench: build
	scripts/setup run peers engines vm bench
	STOCKADE_TEST_BINARY=$(abspath target/release/stockade) \
	  cargo bench --locked --profile dev --bench compare -- --out target/bench $(MEASURES)

bench-vm:
	$(MAKE) bench MEASURES=vm

# The short forms are part of `test`. See docs/robustness.md.
.PHONY: test-robustness test-upgrade faults soak fuzz
test-robustness:
	scripts/setup test vm
	cargo test --locked --test robustness

faults soak: export STOCKADE_TEST_EXHAUSTIVE = 1
faults soak: export STOCKADE_TEST_BINARY = $(abspath target/quick/stockade)
faults soak:
	scripts/setup test vm
	cargo build --locked --profile quick
	cargo test --locked --test robustness -- --show-output $@::

test-upgrade:
	scripts/setup test vm
	last=$$(scripts/last-release) && STOCKADE_TEST_LAST_RELEASE=$$last cargo test --locked --test upgrade

fuzz:
	scripts/setup fuzz
	fuzz/run $(FUZZ)

.PHONY: test-python
test: test-python
test-python:
	scripts/setup test vm engines python
	cargo test --locked --test python

ENGINES = docker_20 docker_28 containerd_1 containerd_2 podman
.PHONY: test-engines test-kubernetes
test: test-engines
test-engines:
	scripts/setup engines vm
	cargo test --locked $(ENGINES:%=--test %)

# Last, and with the optimised build, which takes a fifth off each emulated boot.
.PHONY: test-microvm
test: test-microvm
test-microvm: build
	scripts/setup test vm
	STOCKADE_TEST_BINARY=$(abspath target/release/stockade) cargo test --locked --test containers microvm

# These mostly wait for the kubelet, so more of them run at once than there may be cores.
test-kubernetes:
	scripts/setup kubernetes vm
	cargo test --locked --test kubernetes -- --test-threads 4

.PHONY: node-image test-fleet
IMAGE ?= localhost/stockade:latest
node-image: build
	scripts/setup kubernetes vm
	scripts/node-image target/release/stockade $(IMAGE) target/node-image.tar

test-fleet:
	scripts/setup fleet vm
	cargo build --locked
	scripts/isolate integration/tests/fleet $(abspath target/debug/stockade)

PREFIX ?= /usr/local
.PHONY: install dist cargo-install test-packages

# A file target, so that `sudo make install` after `make build` builds nothing as root.
target/release/stockade: Cargo.toml Cargo.lock build.rs integration/starter-policy.toml \
  $(shell find src seccomp integration/kubernetes -type f)
	$(MAKE) build

# The guest image goes where the default policy looks for it, whatever the prefix.
install: target/release/stockade
	scripts/install $< "$(DESTDIR)$(PREFIX)"
	[ ! -d target/guest ] || [ -z "$$(find target/guest -name 'initr*' ! -newer $<)" ] || \
	  echo "warning: target/guest is older than the binary: run make guest-image" >&2
	[ ! -d target/guest ] || install -D -m 644 -t "$(DESTDIR)/var/lib/stockade/guest" target/guest/*

# ARM=1 adds the packages for aarch64.
dist: build
	scripts/setup python
	rm -rf target/dist
	scripts/dist target/release/stockade target/dist
ifdef ARM
	scripts/setup cross
	scripts/cross build --release
	NATIVE_BINARY=target/release/stockade scripts/dist target/cross/aarch64-unknown-linux-gnu/release/stockade target/dist
endif

# `cargo install` builds the last commit. It shares the tests' compiled dependencies, and would take an
# earlier build of this tree for its own.
cargo-install:
	scripts/setup build
	cargo clean --profile dev --package stockade $(patsubst src/%/Cargo.toml,--package stockade-%,$(wildcard src/*/Cargo.toml))
	AWS_LC_SYS_NO_JITTER_ENTROPY=1 cargo install --debug --locked --force --target-dir target --root target/cargo-install \
	  --git "file://$(CURDIR)" stockade

test-packages: cargo-install
	scripts/setup test
	$(MAKE) dist guest-image install DESTDIR=target/staged PREFIX=/usr/local
	integration/tests/packages target/dist target/cargo-install target/staged
