"""Plays a seeded sequence of memory calls, wrong ones included, and logs all that they show.

Addresses and handles differ from run to run, so the log has them relative or by index. No call
reads memory that was never written, or touches memory in a way that would fault the GPU.
"""

import ctypes
import dataclasses
import hashlib
import os
import random

from tools.devkit.cuda import IpcHandle, KiB, MiB, ints

SIZES = (8, 64 * KiB, 2 * MiB - 512, 2 * MiB, 2 * MiB + 8, 5 * MiB + 512, 34 * MiB)
SLOT, SLOTS = 4 * MiB, 6
CONTEXT, DEVICE_POINTER, RANGE_START, POOL = 1, 3, 11, 17
# All but the ids, and those that describe the driver's own rounding.
ATTRIBUTES = (1, 2, 3, 6, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 21)


@dataclasses.dataclass
class Range:
    kind: str
    address: int
    size: int


@dataclasses.dataclass
class Handle:
    value: int
    size: int
    references: int = 1
    written: bool = False


class Player:
    def __init__(self, cu, seed, cycles):
        self.cu, self.rng, self.cycles = cu, random.Random(seed), cycles
        self.stream = cu.stream()
        self.pools = [cu.get("cuDeviceGetDefaultMemPool", 0), cu.create_pool()]
        self.base = cu.reserve(SLOT * SLOTS)
        self.ranges, self.handles = [], []
        # By address: the handle, and the access.
        self.mapped = {}

    def play(self, steps):
        moves = [name for name in dir(self) if name.startswith("move_")]
        return [(move, getattr(self, move)()) for move in self.rng.choices(moves, k=steps)]

    def output(self, name, *arguments):
        value = ctypes.c_uint64()
        return self.cu.code(name, ctypes.byref(value), *arguments), value.value

    def keep(self, kind, code, address, size):
        if code == 0 and size:
            self.ranges.append(Range(kind, address, size))
            self.cu.fill(address, size, self.rng.randrange(999), self.stream)
            self.cu.cuStreamSynchronize(self.stream)
        return kind, size, code, address % 256

    def anything(self):
        """An allocation or a mapping, and an address in it."""
        mappings = [Range("mapped", at, handle.size) for at, (handle, _) in self.mapped.items()]
        chosen = self.rng.choice([*self.ranges, *mappings, Range("unknown", 4096, 8)])
        return chosen, chosen.address + self.rng.choice((0, 0, 4, chosen.size - 1))

    def move_allocate(self):
        size = self.rng.choice((*SIZES, 0, 1 << 42))
        return self.keep("plain", *self.output("cuMemAlloc_v2", size), size)

    def move_allocate_pitched(self):
        width, element, pitch = (
            self.rng.choice((8, 700, 3000)),
            self.rng.choice((4, 16, 5)),
            ctypes.c_size_t(),
        )
        code, address = self.output("cuMemAllocPitch_v2", ctypes.byref(pitch), width, 1500, element)
        return self.keep("plain", code, address, pitch.value * 1500 * (code == 0))

    def move_allocate_pooled(self):
        size, pool = self.rng.choice((*SIZES, 0)), self.rng.choice((None, *self.pools))
        call = ("cuMemAllocFromPoolAsync", size, pool) if pool else ("cuMemAllocAsync", size)
        return self.keep(
            "counted" if pool == self.pools[1] else "pooled", *self.output(*call, self.stream), size
        )

    def move_free(self):
        chosen, address = self.anything()
        name = self.rng.choice(("cuMemFree_v2", "cuMemFreeAsync"))
        if chosen.kind == "counted":
            # The driver goes on counting what cuMemFree frees as in use, and gpuckpt does not.
            name = "cuMemFreeAsync"
        codes = [self.cu.code(name, address, self.stream)]
        self.cu.cuCtxSynchronize()
        if codes == [0]:
            self.ranges.remove(chosen)
            if chosen.kind == "plain" and name == "cuMemFree_v2":
                codes.append(self.cu.code(name, address))
        return name, chosen.kind, chosen.size, address - chosen.address, codes

    move_free_again = move_free

    def move_trim(self):
        return self.cu.code("cuMemPoolTrimTo", self.rng.choice(self.pools), 0)

    def move_pool_use(self):
        return self.cu.pool_bytes(self.pools[1], 7)

    def move_create(self):
        size, handle_types = self.rng.choice((2 * MiB, SLOT, 0, MiB)), self.rng.randrange(2)
        code, value = self.output("cuMemCreate", size, ints(1, handle_types, 1, 0, 0, 0, 0, 0), 0)
        if code == 0:
            self.handles.append(Handle(value, size))
        return size, code

    def held_handle(self):
        return self.rng.choice([handle for handle in self.handles if handle.references] or [None])

    def move_map(self):
        handle, address = self.held_handle(), self.base + SLOT * self.rng.randrange(SLOTS)
        if handle:
            code = self.cu.code("cuMemMap", address, handle.size, 0, handle.value, 0)
            if code == 0:
                self.mapped[address] = handle, 0
            return code

    move_map_again = move_map

    def move_release(self):
        if handle := self.held_handle():
            handle.references -= 1
            return self.cu.code("cuMemRelease", handle.value)

    def move_properties(self):
        if handle := self.held_handle():
            prop = ints(*[0] * 8)
            return self.cu.code("cuMemGetAllocationPropertiesFromHandle", prop, handle.value), list(
                prop
            )

    def move_retain(self):
        chosen, address = self.anything()
        code, value = self.output("cuMemRetainAllocationHandle", address)
        if code == 0:
            handle, _ = self.mapped[chosen.address]
            handle.references += 1
            return value == handle.value
        return chosen.kind, code

    def move_unmap(self):
        chosen, _ = self.anything()
        if chosen.kind in ("mapped", "plain") and chosen.size % (2 * MiB) == 0:
            code = self.cu.code("cuMemUnmap", chosen.address, chosen.size)
            self.mapped.pop(chosen.address if code == 0 else None, None)
            return chosen.kind, code

    def move_set_access(self):
        if self.mapped:
            address, flags = self.rng.choice(list(self.mapped)), self.rng.choice((0, 1, 3, 3))
            handle, _ = self.mapped[address]
            self.cu.cuMemSetAccess(address, handle.size, ints(1, 0, flags), 1)
            self.mapped[address] = handle, flags
            if flags == 3:
                self.cu.fill(address, handle.size, self.rng.randrange(999))
                self.cu.cuCtxSynchronize()
                handle.written = True
            return self.output("cuMemGetAccess", ints(1, 0), address)

    def move_read(self):
        chosen, _ = self.anything()
        handle, flags = self.mapped.get(chosen.address, (None, 0))
        if chosen in self.ranges or (flags and handle.written):
            return chosen.kind, hashlib.sha256(
                self.cu.read(chosen.address, chosen.size)
            ).hexdigest()

    def move_write(self):
        if self.ranges:
            chosen = self.rng.choice(self.ranges)
            address = chosen.address + self.rng.randrange(chosen.size - 7)
            return self.cu.code("cuMemcpyHtoD_v2", address, self.rng.randbytes(8), 8)

    def relative(self, attribute, value, chosen):
        if attribute in (DEVICE_POINTER, RANGE_START) and value:
            # For a mapping the driver gives its reservation's start, or its own.
            return "base" if value == self.base else value - chosen.address
        names = {CONTEXT: [0, self.cu.context], POOL: [0, *self.pools]}.get(attribute)
        return names.index(value) if names else value

    def move_attributes(self):
        chosen, address = self.anything()
        singly = [self.output("cuPointerGetAttribute", a, address) for a in ATTRIBUTES]
        values = (ctypes.c_uint64 * len(ATTRIBUTES))()
        outputs = (ctypes.c_void_p * len(values))(
            *range(ctypes.addressof(values), 2**63, 8)[: len(values)]
        )
        code = self.cu.code(
            "cuPointerGetAttributes", len(values), ints(*ATTRIBUTES), outputs, address
        )
        seen = zip(ATTRIBUTES, singly, values, strict=True)
        return (
            chosen.kind,
            chosen.size,
            code,
            {
                a: (one[0], self.relative(a, one[1], chosen), self.relative(a, value, chosen))
                for a, one, value in seen
            },
        )

    def move_address_range(self):
        (chosen, address), size = self.anything(), ctypes.c_size_t()
        if chosen.kind == "plain" and chosen.size > 2 * MiB and chosen.size % (2 * MiB):
            address = self.rng.choice((address, chosen.address + chosen.size + 1024))
        code, start = self.output("cuMemGetAddressRange_v2", ctypes.byref(size), address)
        # The driver may have put another allocation just past the end.
        if address >= chosen.address + chosen.size:
            return start == chosen.address
        return chosen.kind, code, start == chosen.address, size.value

    def move_sync_memops(self):
        chosen, address = self.anything()
        return chosen.kind, self.cu.code(
            "cuPointerSetAttribute", ints(self.rng.randrange(2)), 6, address
        )

    def move_ipc_handle(self):
        chosen, address = self.anything()
        if chosen.size >= 2 * MiB:
            return chosen.kind, self.cu.code(
                "cuIpcGetMemHandle", ctypes.byref(IpcHandle()), address
            )

    def move_cycle(self):
        if self.rng.random() < 0.2 and self.cycles:
            for action in ("Lock", "Checkpoint", "Restore", "Unlock"):
                assert self.cu.checkpoint(action, os.getpid()) == 0, action
