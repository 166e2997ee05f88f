"""The kernels by themselves. On a GPU they must give the CPU reference's results, byte for byte."""

import ctypes
import mmap
import random
import struct
from pathlib import Path

import pytest

from tests.floats import FORMATS, weights, with_every_pattern
from tools.devkit import product
from tools.devkit.cuda import KiB, MiB

PTX = str(product.ROOT / "src/codec/kernels/compiled/kernels.ptx")
PAGE, JOBS = 4096, 248


def launch(cu, kernel, jobs, tile_size, output=0, key=0):
    """Each job is a tile's address, an offset in the output, and a coding."""
    packed = b"".join(struct.pack("<QI4s", *job) for job in jobs).ljust(16 * JOBS, b"\0")
    run(cu, kernel, len(jobs), struct.pack("<QQII", output, key, tile_size, len(jobs)) + packed)


def run(cu, kernel, blocks, parameter):
    if "module" not in vars(cu):
        cu.module = cu.get("cuModuleLoadData", Path(PTX).read_bytes())
    batch = ctypes.create_string_buffer(parameter)
    function = cu.get("cuModuleGetFunction", cu.module, kernel.encode())
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(batch))
    cu.cuLaunchKernel(function, blocks, 1, 1, 512, 1, 1, 0, 0, parameters, 0)


def survey(cu, tiles):
    """Each tile's address, digest, coding, and whether one word fills it."""
    size, addresses = len(tiles[0]), [cu.holding(tile) for tile in tiles]
    key, output = cu.holding(random.Random(7).randbytes(size + 32)), cu.holding(bytes(48 * JOBS))
    launch(cu, "survey", [(address, 0, b"") for address in addresses], size, output, key)
    found = struct.iter_unpack("<32s4x4sI4x", cu.read(output, 48 * len(tiles)))
    return [(at, *rest, not bits) for at, (*rest, bits) in zip(addresses, found, strict=True)]


def encode(cu, address, coding, size):
    """The code, what follows it in the output, and whether it was said not to fit."""
    output, misfit = cu.holding(b"\xee" * 2 * size), cu.holding(bytes(4))
    launch(cu, "encode", [(address, 0, coding)], size, output, misfit)
    code, length = cu.read(output, 2 * size), PAGE * int.from_bytes(coding[:2], "little")
    return code[:length], set(code[length:]), any(cu.read(misfit, 4))


def through_all_kernels(cu, tiles):
    results = []
    for tile, (address, digest, coding, filled) in zip(tiles, survey(cu, tiles), strict=True):
        code, beyond, misfit = encode(cu, address, coding, len(tile))
        assert (beyond, misfit) == ({0xEE}, False)
        if len(code) <= len(tile):
            cu.write(address, code.ljust(len(tile), b"\xdb"))
            launch(cu, "decode", [(address, 0, coding)], len(tile))
            assert cu.read(address, len(tile)) == tile
        results.append((digest, coding, filled, code))
    return results


def samples(size):
    rng, tiles = random.Random(size), [bytes(size), b"\x80\x3f" * (size // 2)]
    for name in FORMATS:
        plain = weights(name, size)
        noise = rng.randbytes(size // 8)
        tiles += [plain, noise + plain[len(noise) :], plain[len(noise) :] + bytes(len(noise))]
        tiles += [with_every_pattern(plain)] * (size >= 2 * MiB)
    return [*tiles, rng.randbytes(size)]


@pytest.mark.parametrize("size", [64 * KiB, 2 * MiB])
def test_every_format_comes_back_and_gives_the_references_bytes(start, on_gpu, size):
    tiles = samples(size)
    results = start(preload=False)(through_all_kernels, tiles)
    assert {coding[2] for _, coding, _, code in results if len(code) < size} == {0, 1, 2, 3, 4}
    assert [filled for _, _, filled, _ in results] == [True] * 2 + [False] * (len(tiles) - 2)
    if on_gpu:
        reference = start(preload=False, LD_LIBRARY_PATH=product.SIMULATED_DRIVER)
        assert reference(lambda cu: hasattr(cu.library, "simFail"))
        same = map(tuple.__eq__, results, reference(through_all_kernels, tiles))
        assert list(same) == [True] * len(tiles)


@pytest.mark.parametrize("kind", ["noise", "weights", "zeros"])
def test_a_flipped_bit_and_two_swapped_words_are_changes(start, kind):
    def digests(cu):
        size, rng = 2 * MiB, random.Random(kind)
        make = {"noise": rng.randbytes, "weights": lambda n: weights("bf16", n), "zeros": bytes}
        tiles = [tile := make[kind](size)]
        for bit in {0, 8 * size - 1, *(rng.randrange(8 * size) for _ in range(24))}:
            tiles.append(flipped := bytearray(tile))
            flipped[bit // 8] ^= 1 << bit % 8
        for distance in (1, 2, 4, 128, size // 8, *rng.sample(range(1, size // 8), 12)):
            first, words = rng.randrange(size // 8), memoryview(bytearray(tile)).cast("I")
            words[first], words[first + distance] = words[first + distance], words[first]
            tiles += [words.obj] * (words.obj != tile)
        found = survey(cu, [*map(bytes, tiles), tile])
        return [digest for _, digest, _, _ in found], [filled for *_, filled in found]

    (*changed, again), filled = start(preload=False)(digests)
    assert len(set(changed)) == len(changed) > (26 if kind == "zeros" else 40)
    assert again == changed[0]
    assert not any(filled[1:-1]) and filled[0] == (kind == "zeros")


def test_a_tile_that_changed_since_its_survey_is_reported_and_overruns_nothing(start):
    def change_then_encode(cu):
        ((address, _, coding, _),) = survey(cu, [weights("bf16", 2 * MiB)])
        cu.write(address, random.Random(1).randbytes(2 * MiB))
        return encode(cu, address, coding, 2 * MiB)[1:]

    assert start(preload=False)(change_then_encode) == ({0xEE}, True)


def test_damaged_code_touches_nothing_beside_its_tile(start):
    def decode_noise(cu):
        size, rng = 64 * KiB, random.Random(2)
        for format in range(len(FORMATS)):
            for noise in (rng.randbytes(size), b"\xff" * size, bytes(size)):
                address = cu.holding(b"\xee" * size + noise + b"\xee" * size)
                launch(cu, "decode", [(address + size, 0, bytes([12, 0, format, 3]))], size)
                yield set(cu.read(address, size) + cu.read(address + 2 * size, size))

    assert start(preload=False)(lambda cu: list(decode_noise(cu))) == [{0xEE}] * 15


def test_pull_copies_exactly_its_bytes_and_sees_each_change_on_the_host(start):
    def pull(cu):
        host, rng = mmap.mmap(-1, 4 * MiB), random.Random(3)
        first = ctypes.addressof(ctypes.c_char.from_buffer(host))
        cu.cuMemHostRegister_v2(first, len(host), 0)
        source = cu.get("cuMemHostGetDevicePointer_v2", first + PAGE, 0)
        # 32 blocks of threads take 256 KiB in one load each, and 1 MiB in one round.
        for size in (PAGE, 256 * KiB + PAGE, MiB, 3 * MiB - PAGE):
            host[:] = rng.randbytes(len(host))
            target = cu.holding(b"\xee" * len(host))
            run(cu, "pull", 32, struct.pack("<QQQ", target + PAGE, source, size))
            right = (b"\xee" * PAGE + host[PAGE : PAGE + size]).ljust(len(host), b"\xee")
            yield cu.read(target, len(host)) == right
        cu.cuMemHostUnregister(first)

    assert start(preload=False)(lambda cu: list(pull(cu))) == [True] * 4
