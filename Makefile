# `make help` lists the targets. Each installs what it needs; docs/testing.md says where.

TRAINIT_BIN ?= dist/trainit
BASE_IMAGE ?= debian:bookworm-slim
DIST ?= dist
export TRAINIT_BIN

# A binary that the caller names is used as it is.
BINARY := $(if $(filter dist/trainit,$(TRAINIT_BIN)),build)

# The runner reports a test that cannot run on this machine as skipped.
TEST := cargo test --locked --no-fail-fast --config 'target."cfg(unix)".runner="scripts/test-runner"'

.PHONY: build dist dist-aarch64 schema demo demo-cluster images test test-all lint bench reliability clean help

# At a fixed address it has nothing to relocate, which saves time and memory in each of its processes.
build: ## The static binary, as dist/trainit
	cargo rustc --release --locked -- -C relocation-model=static
	install -D "$${CARGO_TARGET_DIR:-target}/$$(rustc --print host-tuple)/release/trainit" dist/trainit

dist: $(BINARY) ## The tarball, wheel and image, with checksums, in dist/
	PYTHONPATH=scripts python3 -m dist "$(TRAINIT_BIN)" "$(DIST)" $(ARGS)

dist-aarch64: ## The same for aarch64, cross-built, in dist/aarch64/
	binary=$$(scripts/dist-aarch64 --release) && install -D "$$binary" "$(DIST)/aarch64/trainit"
	PYTHONPATH=scripts python3 -m dist "$(DIST)/aarch64/trainit" "$(DIST)/aarch64" \
	  --runner "$$(scripts/need aarch64)/bin/qemu-aarch64" $(ARGS)

schema: ## Write docs/job.schema.json again, after a change of settings
	cargo run --locked -- __generate "$${CARGO_TARGET_DIR:-target}/share"
	cp "$${CARGO_TARGET_DIR:-target}/share/trainit/job.schema.json" docs/

demo: $(BINARY) ## Train on two nodes on this machine, without Docker
	@examples/digits/demo

images: $(BINARY) ## The images trainit (the binary alone) and trainit-mpi
	scripts/images $(BASE_IMAGE)

demo-cluster: images ## Train in two containers on data from HDFS
	@examples/digits/demo-cluster

test: ## The test suite
	$(TEST) $(ONLY)

test-all: ## The test suite with its heavy tests
	$(TEST) $(ONLY) -- --include-ignored

lint: ## rustfmt, clippy, cargo-deny, shellcheck, ruff and mypy
	scripts/lint

bench: $(BINARY) ## Measure against the targets; SUITE="a b" picks from scripts/bench
	@PYTHONPATH=scripts python3 -m bench $(SUITE)

reliability: $(BINARY) ## Run the same faults against trainit and its peers
	@PYTHONPATH=scripts python3 -m reliability $(ARGS)

clean: ## Remove what was built
	cargo clean
	rm -rf dist

help:
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "%-14s%s\n", $$1, $$2 }' Makefile
