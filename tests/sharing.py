"""Ways for two programs to share memory. The functions that take `cu` run inside a program."""

import ctypes
import os
import socket
import uuid

from tools.devkit.cuda import Cuda, IpcHandle, MiB

SIZE = 5 * MiB + 8


def export(cu, size=SIZE):
    (buffer,), handle = cu.filled(size), IpcHandle()
    cu.cuCtxSynchronize()
    cu.cuIpcGetMemHandle(ctypes.byref(handle), buffer.address + 512)
    return buffer, bytes(handle)


def try_open(cu, handle):
    address = ctypes.c_uint64()
    code = cu.code(
        "cuIpcOpenMemHandle_v2", ctypes.byref(address), IpcHandle.from_buffer_copy(handle), 1
    )
    return code, address.value


def share(owner, borrower, size=SIZE):
    """By legacy IPC. Returns a buffer as the owner and as the borrower see it."""
    buffer, handle = owner(export, size)
    code, address = borrower(try_open, handle)
    assert code == 0
    return buffer, buffer._replace(address=address)


def share_event(owner, borrower):
    """Returns an event as the owner and as the borrower see it."""

    def export(cu):
        event, handle = cu.get("cuEventCreate", 6), IpcHandle()
        cu.cuIpcGetEventHandle(ctypes.byref(handle), event)
        return event, bytes(handle)

    event, name = owner(export)
    return event, borrower(
        lambda cu: cu.get("cuIpcOpenEventHandle", IpcHandle.from_buffer_copy(name))
    )


def make_exportable(cu, seed=1):
    cu.handle = cu.create(6 * MiB, handle_types=1)
    return cu.fill(cu.map(cu.reserve(6 * MiB), 6 * MiB, cu.handle), 6 * MiB, seed)


def export_handle(cu):
    """The program keeps the handle and the descriptor, as PyTorch does."""
    buffer = make_exportable(cu)
    cu.cuCtxSynchronize()
    export_again(cu)
    return buffer


def export_again(cu):
    cu.descriptor = cu.get("cuMemExportToShareableHandle", cu.handle, 1, 0)


def import_exported(owner, borrower, buffer, keep=False):
    """Passes the owner's latest descriptor, and returns the buffer as the borrower sees it."""

    def listen(cu):
        cu.listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        cu.listener.bind(name)

    def send(cu):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
            connection.connect(name)
            socket.send_fds(connection, [b"."], [cu.descriptor])

    def receive(cu):
        with cu.listener:
            (cu.descriptor,) = socket.recv_fds(cu.listener, 1, 1)[1]
        cu.handle = cu.get("cuMemImportFromShareableHandle", cu.descriptor, 1)
        if not keep:
            os.close(cu.descriptor)
        return buffer._replace(address=cu.map(cu.reserve(buffer.size), buffer.size, cu.handle))

    name = f"\0{uuid.uuid4()}"
    borrower(listen)
    owner(send)
    return borrower(receive)


def share_handle(owner, borrower):
    """The same as `share`, by an exported handle."""
    buffer = owner(export_handle)
    return buffer, import_exported(owner, borrower, buffer)


def write(cu, buffer, seed):
    cu.fill(buffer.address, buffer.size, seed)
    cu.cuCtxSynchronize()


class Pair:
    """Two programs with memory of their own, that have each borrowed some of the other's."""

    def __init__(self, first, second):
        self.programs, self.pids, self.seed = (first, second), (first.pid, second.pid), 1
        self.own = [program(Cuda.filled, 4096, 2 * MiB) for program in self.programs]
        self.shared = [share(first, second, 2 * MiB), share_handle(second, first)[::-1]]

    def check(self):
        """Every byte is right, and a write of either still shows in the other."""
        for index, program in enumerate(self.programs):
            shared = [views[index]._replace(seed=self.seed) for views in self.shared]
            assert program(Cuda.wrong_words, self.own[index] + shared) == 0
            self.seed += 1
            for buffer in shared:
                program(write, buffer, self.seed)
