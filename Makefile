PYTHON ?= python3
RELEASE := target/release
VENV := .venv/bin

.PHONY: build demo test lint kernels dist

build:
	cargo build --release --locked
	mkdir -p $(RELEASE)/sim
	ln -sf ../libsimcuda.so $(RELEASE)/sim/libcuda.so.1
	ln -sf libcuda.so.1 $(RELEASE)/sim/libnvidia-ml.so.1
	cp tests/sim/nvidia-smi $(RELEASE)/sim/
	mkdir -p $(RELEASE)/dropin
	ln -sf ../gpuckpt-cuda-checkpoint $(RELEASE)/dropin/cuda-checkpoint

demo: build
	$(RELEASE)/gpuckpt-demo "$(CURDIR)/$(RELEASE)/sim"

test: lint build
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

# The binaries that the GPU tests and the benchmark need, for a machine without Rust.
dist: build
	mkdir -p dist
	cp -rL $(RELEASE)/sim $(RELEASE)/dropin dist/
	cp $(addprefix $(RELEASE)/,libgpuckpt.so gpuckpt gpuckpt-demo) dist/

$(VENV)/pytest: tests/requirements.txt
	$(PYTHON) -m venv .venv
	$(VENV)/pip install --quiet --requirement $<
	touch $@
