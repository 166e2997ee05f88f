"""At each SIGHUP it prints its variables as Python and C see them, draws, and its callbacks."""

import ctypes
import json
import os
import random
import signal

import numpy.random

import gpuckpt
from tools.devkit.cuda import Cuda, MiB

signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
getenv = ctypes.CDLL(None).getenv
getenv.restype = ctypes.c_char_p
(cu := Cuda()).start()
cu.filled(2 * MiB)
calls = []
gpuckpt.add_callbacks(
    after_resume=lambda: calls.append("resumed"),
    after_restore=lambda: calls.append(f"restored with {os.environ['KEY']}"),
)
print("ready", flush=True)
while signal.sigwait({signal.SIGHUP}):
    seen = [os.environ["KEY"], getenv(b"KEY").decode(), getenv(b"KEPT").decode()]
    print(json.dumps([seen, random.random(), numpy.random.random(), calls]), flush=True)
