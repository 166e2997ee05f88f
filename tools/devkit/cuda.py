"""The CUDA driver API through ctypes, on whichever libcuda.so.1 the loader finds."""

import ctypes
import hashlib
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30


class CudaError(Exception):
    """A driver call failed. The arguments are its name and its result."""


class Buffer(NamedTuple):
    """Device memory, and the seed that it was filled from."""

    address: int
    size: int
    seed: int


def ints(*values: int) -> Any:
    """A structure of 32-bit fields."""
    return (ctypes.c_int * len(values))(*values)


class IpcHandle(ctypes.Structure):
    """It is passed by value."""

    _fields_ = [("words", ctypes.c_uint64 * 8)]


class Cuda:
    """`cu.cuName(...)` makes that call and raises if it fails. Integers go as 64 bits."""

    def __init__(self) -> None:
        self.library = ctypes.CDLL("libcuda.so.1")
        self.context = 0
        self._modules: dict[int, int] = {}

    def __getattr__(self, name: str) -> Callable[..., None]:
        if not name.startswith("cu"):
            raise AttributeError(name)
        getattr(self.library, name)

        def call(*arguments: Any) -> None:
            if code := self.code(name, *arguments):
                raise CudaError(name, code)

        return call

    def code(self, name: str, *arguments: Any) -> int:
        """Make a call and return its result."""
        wide = (ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments)
        return int(getattr(self.library, name)(*wide))

    def get(self, name: str, *arguments: Any) -> int:
        """Make a call whose first parameter is its output, and return that."""
        output = ctypes.c_uint64()
        getattr(self, name)(ctypes.byref(output), *arguments)
        return output.value

    def start(self, device: int = 0) -> int:
        """Make a device's primary context the calling thread's."""
        self.cuInit(0)
        self.context = self.get("cuDevicePrimaryCtxRetain", device)
        self.cuCtxSetCurrent(self.context)
        return self.context

    def stream(self) -> int:
        return self.get("cuStreamCreate", 1)

    def free_bytes(self) -> int:
        return self.get("cuMemGetInfo_v2", ctypes.byref(ctypes.c_size_t()))

    def reserve(self, size: int) -> int:
        return self.get("cuMemAddressReserve", size, 0, 0, 0)

    def create(self, size: int, device: int = 0, handle_types: int = 0) -> int:
        return self.get("cuMemCreate", size, ints(1, handle_types, 1, device, 0, 0, 0, 0), 0)

    def map(self, address: int, size: int, handle: int, access: int = 3) -> int:
        """Map a handle for device 0. Access 1 is read-only, and 0 is none."""
        self.cuMemMap(address, size, 0, handle, 0)
        if access:
            self.cuMemSetAccess(address, size, ints(1, 0, access), 1)
        return address

    def create_pool(self, device: int = 0, handle_types: int = 0) -> int:
        return self.get("cuMemPoolCreate", ints(1, handle_types, 1, device, *[0] * 18))

    def pool_bytes(self, pool: int, attribute: int) -> int:
        value = ctypes.c_uint64()
        self.cuMemPoolGetAttribute(pool, attribute, ctypes.byref(value))
        return value.value

    def launch(self, kernel: str, *parameters: int, stream: int = 0) -> None:
        """Launch one of kernels.ptx in the current context."""
        context = self.get("cuCtxGetCurrent")
        if context not in self._modules:
            self._modules[context] = self.get("cuModuleLoadData", self._kernels)
        function = self.get("cuModuleGetFunction", self._modules[context], kernel.encode())
        values = (ctypes.c_uint64 * 4)(*parameters)
        pointers = (ctypes.c_void_p * 4)(*(ctypes.addressof(values) + 8 * i for i in range(4)))
        blocks = min(1024, 1 + values[1] // 256)
        self.cuLaunchKernel(function, blocks, 1, 1, 256, 1, 1, 0, stream, pointers, 0)

    @cached_property
    def _kernels(self) -> bytes:
        return Path(__file__).with_name("kernels.ptx").read_bytes()

    def fill(self, address: int, size: int, seed: int, stream: int = 0) -> Buffer:
        """Start to write incompressible data. No two seeds give the same word anywhere."""
        self.launch("fill", address, size // 8, seed << 40, stream=stream)
        return Buffer(address, size, seed)

    def filled(self, *sizes: int, seed: int = 1) -> list[Buffer]:
        """Allocate and fill."""
        return [self.fill(self.get("cuMemAlloc_v2", n), n, seed + i) for i, n in enumerate(sizes)]

    def wrong_words(self, buffers: list[Buffer]) -> int:
        """Compare every byte with what `fill` wrote."""
        counter = self.get("cuMemAlloc_v2", 8)
        self.cuMemcpyHtoD_v2(counter, bytes(8), 8)
        for address, size, seed in buffers:
            self.launch("check", address, size // 8, seed << 40, counter)
        wrong = int.from_bytes(self.read(counter, 8), "little")
        self.cuMemFree_v2(counter)
        return wrong

    def spin(self, seconds: float, stream: int = 0) -> None:
        self.launch("spin", 0, 0, int(seconds * 1e9), stream=stream)

    def read(self, address: int, size: int) -> bytes:
        data = ctypes.create_string_buffer(size)
        self.cuMemcpyDtoH_v2(data, address, size)
        return data.raw

    def write(self, address: int, data: bytes) -> None:
        self.cuMemcpyHtoD_v2(address, data, len(data))
        self.cuCtxSynchronize()

    def holding(self, data: bytes) -> int:
        """Allocate memory with these contents."""
        self.write(address := self.get("cuMemAlloc_v2", len(data)), data)
        return address

    def digest(self, buffers: list[Buffer]) -> list[str]:
        self.cuCtxSynchronize()
        return [hashlib.sha256(self.read(b.address, b.size)).hexdigest() for b in buffers]

    def checkpoint(self, action: str, pid: int, first_word: int = 0) -> int:
        """Call cuCheckpointProcess<action>, and return its result."""
        return self.code(f"cuCheckpointProcess{action}", pid, (ctypes.c_uint64 * 8)(first_word))

    def checkpoint_state(self, pid: int) -> tuple[int, int]:
        """The result of cuCheckpointProcessGetState, and the state."""
        state = ctypes.c_int(-1)
        return self.code("cuCheckpointProcessGetState", pid, ctypes.byref(state)), state.value
