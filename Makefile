PYTHON ?= python3
export PREFIX ?= /usr/local
VENV := .venv/bin
TARGET := $(or $(CARGO_TARGET_DIR),target)
OLDEST_GLIBC := 2.28
# With FOR_GLIBC set, cargo-zigbuild builds for that version and not for this machine's.
TRIPLE := x86_64-unknown-linux-gnu
CARGO := cargo $(if $(FOR_GLIBC),zigbuild --target $(TRIPLE).$(FOR_GLIBC),build)
RELEASE := $(TARGET)/$(if $(FOR_GLIBC),$(TRIPLE)/)release

.PHONY: build demo install wheel test lint kernels

build:
	$(CARGO) --release --locked
	mkdir -p "$(RELEASE)/sim" "$(RELEASE)/dropin"
	ln -sf ../libsimcuda.so "$(RELEASE)/sim/libcuda.so.1"
	ln -sf libcuda.so.1 "$(RELEASE)/sim/libnvidia-ml.so.1"
	cp tests/sim/nvidia-smi "$(RELEASE)/sim/"
	ln -sf ../gpuckpt-cuda-checkpoint "$(RELEASE)/dropin/cuda-checkpoint"

demo: build
	"$(RELEASE)/gpuckpt" demo

install: build
	tools/install.sh "$(RELEASE)"

wheel: $(VENV)/pytest
	rm -f dist/*.whl
	PATH="$(CURDIR)/$(VENV):$$PATH" FOR_GLIBC=$(OLDEST_GLIBC) hatchling build --target wheel

test: lint build wheel
	cargo test --locked
	$(VENV)/pytest

lint: $(VENV)/pytest
	cargo fmt --check
	cargo clippy --all-targets --locked -- -D warnings
	$(VENV)/ruff format --check
	$(VENV)/ruff check
	$(VENV)/mypy
	$(VENV)/python tools/compile_kernels.py --check

kernels: $(VENV)/pytest
	$(VENV)/python tools/compile_kernels.py

$(VENV)/pytest: tests/requirements.txt
	$(PYTHON) -m venv .venv
	$(VENV)/pip install --quiet --requirement $<
	touch $@
