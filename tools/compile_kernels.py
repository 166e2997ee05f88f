"""Compile the kernels with NVRTC, which NVIDIA ships on PyPI. No GPU is needed."""

import argparse
import ctypes
import sys
from importlib.metadata import distribution
from pathlib import Path

KERNELS = Path(__file__).resolve().parents[1] / "src/codec/kernels"
# Machine code serves its own generation, and later minor versions of it. PTX serves the rest.
TARGETS = {
    "kernels.ptx": "compute_75",
    **{f"sm_{number}.cubin": f"sm_{number}" for number in (75, 80, 90, 100, 120)},
}


def compiled(target: str) -> bytes:
    package = distribution("nvidia-cuda-nvrtc-cu12")
    nvrtc = ctypes.CDLL(str(package.locate_file("nvidia/cuda_nvrtc/lib/libnvrtc.so.12")))
    program = ctypes.c_void_p()

    def output(kind: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, data)
        return data.raw

    source = (KERNELS / "kernels.cu").read_bytes()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernels.cu", 0, None, None)
    # Local memory would have the driver grow the context, which can fail on a full GPU.
    strict = "--ptxas-options=--warn-on-local-memory-usage"
    options = [word.encode() for word in (f"-arch={target}", "-default-device", strict)]
    array = (ctypes.c_char_p * len(options))(*options)
    failed = nvrtc.nvrtcCompileProgram(program, len(options), array)
    log = output("ProgramLog").rstrip(b"\0").decode()
    if failed or log:
        sys.exit(f"compiling for {target} gave {failed}:\n{log}")
    return output("CUBIN") if target.startswith("sm_") else output("PTX").rstrip(b"\0")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only compare with the stored files")
    check = parser.parse_args().check
    for name, target in TARGETS.items():
        path, code = KERNELS / "compiled" / name, compiled(target)
        if not check:
            path.write_bytes(code)
        elif path.read_bytes() != code:
            sys.exit(f"{path} is not what kernels.cu compiles to; run `make kernels`")


if __name__ == "__main__":
    main()
