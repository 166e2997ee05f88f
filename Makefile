PYTHON ?= python3
export PREFIX ?= /usr/local
VENV := .venv/bin
TARGET := $(or $(CARGO_TARGET_DIR),target)
OLDEST_GLIBC := 2.28
# With FOR_GLIBC set, cargo-zigbuild builds for that version and not for this machine's.
TRIPLE := x86_64-unknown-linux-gnu
CARGO := cargo $(if $(FOR_GLIBC),zigbuild --target $(TRIPLE).$(FOR_GLIBC),build)
RELEASE := $(TARGET)/$(if $(FOR_GLIBC),$(TRIPLE)/)release

# The last release, which this one must work with. The tests build it from the history.
RELEASED := 562e4de
# The quick end-to-end tests that touch the most.
SMOKE := command cycle layers manual memory room sharing swap
# Each worker needs up to 2 GiB.
SIDE_BY_SIDE := --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: build demo install wheel check test lint kernels last-release kit

build:
	$(CARGO) --release --locked
	mkdir -p "$(RELEASE)/sim" "$(RELEASE)/dropin"
	ln -sf ../libsimcuda.so "$(RELEASE)/sim/libcuda.so.1"
	ln -sf libcuda.so.1 "$(RELEASE)/sim/libnvidia-ml.so.1"
	cp tests/sim/nvidia-smi "$(RELEASE)/sim/"
	ln -sf ../gpuckpt-cuda-checkpoint "$(RELEASE)/dropin/cuda-checkpoint"
	tools/python-for-containers.sh "$(RELEASE)/python"

demo: build
	"$(RELEASE)/gpuckpt" demo

install: build
	tools/install.sh "$(RELEASE)"

wheel: $(VENV)/pytest
	rm -f dist/*.whl
	PATH="$(CURDIR)/$(VENV):$$PATH" FOR_GLIBC=$(OLDEST_GLIBC) hatchling build --target wheel

check: lint build
	cargo test --locked
	$(VENV)/pytest $(SIDE_BY_SIDE) $(SMOKE:%=tests/e2e/test_%.py)

test: lint build wheel target/released/debug/gpuckpt
	cargo test --locked
	$(VENV)/pytest $(SIDE_BY_SIDE) -m "not serial"
	$(VENV)/pytest -m serial

lint: $(VENV)/pytest
	cargo fmt --check
	cargo clippy --all-targets --locked -- -D warnings
	$(VENV)/ruff format --check
	$(VENV)/ruff check
	$(VENV)/mypy
	$(VENV)/python tools/compile_kernels.py --check

target/released/source:
	mkdir -p $@
	git archive $(RELEASED) | tar -x -C $@

# For the benchmark's comparisons.
last-release: | target/released/source
	cd target/released/source && \
		cargo build --release --locked --target-dir .. --package gpuckpt-cli --package gpuckpt-shim

kit: wheel last-release
	tools/pack-kit.sh

target/released/debug/gpuckpt: | target/released/source
	cd target/released/source && CARGO_PROFILE_DEV_DEBUG=0 \
		cargo build --locked --target-dir .. --package gpuckpt-cli --package gpuckpt-shim

kernels: $(VENV)/pytest
	$(VENV)/python tools/compile_kernels.py

$(VENV)/pytest: tests/requirements.txt
	$(PYTHON) -m venv .venv
	$(VENV)/pip install --quiet --requirement $<
	touch $@
