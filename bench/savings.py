"""What the code gains on each type of number, and what the savings cost where there are none."""

from contextlib import ExitStack
from pathlib import Path
from statistics import median

from bench.cycles import Json, by_gpuckpt, load, on_workload, typical
from bench.workloads import Weights
from tools.devkit.cuda import Cuda
from tools.devkit.product import gpuckpt
from tools.devkit.remote import Remote

TYPES = ("bfloat16", "float32", "float16", "float8_e4m3fn", "float8_e5m2")
ALL_OFF = {"GPUCKPT_SKIP": 0, "GPUCKPT_COMPRESS": 0, "GPUCKPT_DIRECT": 0}
ROUNDS = 8


def load_type(cu: Cuda, name: str) -> None:
    import torch

    vars(cu)["workload"] = None
    torch.cuda.empty_cache()
    vars(cu)["workload"] = Weights(cu, 8, 0, name)


def image_and_upload(program: Remote) -> Json:
    rates = []
    for _ in range(3):
        out = gpuckpt("suspend", program.pid, "--keep-context")
        back = by_gpuckpt("resume", program.pid)
        rates.append(back["bytes"] / 1e9 / back["phases"]["copy_in"])
    stored = back["bytes"] - back["skipped_bytes"]
    return {"bytes": stored, "image": out["image_bytes"] / stored, "up_gb_per_s": median(rates)}


def types() -> Json:
    result = {}
    with Remote(preload=True) as program:
        for name in TYPES:
            program(load_type, name)
            result[name] = image_and_upload(program)
            if not program(on_workload, "is_intact"):
                raise RuntimeError(f"{name}: the memory changed")
    return result


def real_weights(file: Path) -> Json:
    """The image of the tensors in a safetensors file, or in the start of one."""
    data = file.read_bytes()
    data = data[8 + int.from_bytes(data[:8], "little") :]
    data = data[: len(data) >> 21 << 21]
    if not data:
        raise RuntimeError(f"{file} is not a safetensors file with 2 MiB of weights or more")
    with Remote(preload=True) as program:
        program(Cuda.start)
        address = program(Cuda.holding, data)
        result = image_and_upload(program)
        if program(Cuda.read, address, len(data)) != data:
            raise RuntimeError("the memory changed")
    return {"name": file.stem, "bytes": result["bytes"], "image": result["image"]}


def cost() -> Json:
    """Two processes with 32 GiB of incompressible data take turns, one with the savings off."""
    with ExitStack() as stack:
        programs = {
            "on": stack.enter_context(Remote(True)),
            "off": stack.enter_context(Remote(True, (), **ALL_OFF)),
        }
        samples: Json = {name: {"suspend": [], "resume": []} for name in programs}
        for program in programs.values():
            program(load, "32g-large")
        for _ in range(1 + ROUNDS):
            for name, program in programs.items():
                program(on_workload, "change")
                for action, times in samples[name].items():
                    times.append(by_gpuckpt(action, program.pid))
                if not program(on_workload, "is_intact"):
                    raise RuntimeError("the memory changed")
    return {
        name: {action: typical(times[1:]) for action, times in actions.items()}
        for name, actions in samples.items()
    }


MEASUREMENTS = {"types": types, "savings_cost": cost}
