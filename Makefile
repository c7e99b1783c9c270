# Each target first installs what it needs: see scripts/setup.

export STOCKADE_TOOLS ?= /var/cache/stockade-dev
export PATH := $(STOCKADE_TOOLS)/bin:$(PATH)

# Found by their first line, since most have no extension.
SCRIPTS = $(shell git grep --untracked -nIE '^.(!/.*[/ ](ba)?sh$$| shellcheck shell=)' | sed -n 's/:1:.*//p')

.PHONY: build guest-image run test test-containers lint
.NOTPARALLEL:

build:
	scripts/setup build
	cargo build --release --locked

guest-image: build
	scripts/setup vm
	scripts/guest-image $(STOCKADE_TOOLS)/kernel target/release/stockade target/guest

# Other suites join by becoming prerequisites of `test`.
test: test-containers

test-containers:
	scripts/setup test vm
	cargo test --locked --lib --test containers

lint:
	scripts/setup lint
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	shellcheck --external-sources $(SCRIPTS)
