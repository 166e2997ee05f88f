"""Finds the bytes of an array, through the CUDA array interface or DLPack."""

from __future__ import annotations

import ctypes
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuckpt._replies import Error

DLPACK_CUDA, DLPACK_CUDA_MANAGED = 2, 13

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Span(NamedTuple):
    address: int
    size: int


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def span_of(array: Any) -> Span:
    """Fails unless the array is on a GPU, and has no gaps."""
    # PyTorch exports no tensor that needs a gradient, and has the interface for some types only.
    if getattr(array, "requires_grad", False):
        array = array.detach()
    try:
        interface = array.__cuda_array_interface__
    except (AttributeError, KeyError, TypeError, RuntimeError):
        return _by_dlpack(array)
    size = re.fullmatch(r".(.)(\d+)(\[.*\])?", interface["typestr"])
    if size is None:
        raise Error(f"the array's type {interface['typestr']!r} has no size")
    item = int(size[2]) * (4 if size[1] == "U" else 1)
    return _dense(interface["data"][0], item, interface["shape"], interface.get("strides"))


def _by_dlpack(array: Any) -> Span:
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"a {type(array).__name__} has neither the CUDA array interface nor DLPack")
    if array.__dlpack_device__()[0] not in (DLPACK_CUDA, DLPACK_CUDA_MANAGED):
        raise Error("the array is not on a CUDA GPU")
    capsule = array.__dlpack__()
    tensor = DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    item, spare_bits = divmod(tensor.bits * tensor.lanes, 8)
    if spare_bits:
        raise Error("the array's elements are not whole bytes; keep and mark a byte view of it")
    strides = [step * item for step in tensor.strides[: tensor.ndim]] if tensor.strides else None
    return _dense(tensor.data + tensor.byte_offset, item, tensor.shape[: tensor.ndim], strides)


def _dense(address: int, item: int, shape: Sequence[int], strides: Sequence[int] | None) -> Span:
    """The axes may come in any order, and may run backwards."""
    size, covered = item * math.prod(shape), item
    axes = zip(strides, shape) if strides and size else ()
    for step, count in sorted(axes, key=lambda axis: abs(axis[0])):
        if count > 1 and abs(step) != covered:
            raise Error("the array has gaps or repeats; mark its base, or keep and mark each part")
        address += min(0, step * (count - 1))
        covered *= count
    return Span(address, size)
