"""Imports PyTorch and describes it."""

import contextlib
import importlib
import json
import sys
from typing import Any


def tell(**facts: object) -> None:
    print("\nfirstlight-facts " + json.dumps(facts, default=str), file=sys.__stdout__, flush=True)


def describe(torch: Any) -> None:
    with contextlib.suppress(Exception):
        tell(version=str(torch.__version__))
    with contextlib.suppress(Exception):
        tell(cuda=torch.version.cuda)
    with contextlib.suppress(Exception):
        tell(hip=torch.version.hip)
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="replace") as maps:
        tell(loaded=sorted({line[line.index("/") :].strip() for line in maps if "/" in line and ".so" in line}))
    # In older releases, get_arch_list() is empty unless a GPU works.
    with contextlib.suppress(Exception):
        tell(archs=torch._C._cuda_getArchFlags().split())
    with contextlib.suppress(Exception):
        archs = [str(arch) for arch in torch.cuda.get_arch_list()]
        if archs:
            tell(archs=archs)


def describe_gpus(cuda: Any) -> None:
    gpus = []
    for index in range(cuda.device_count() if hasattr(cuda, "device_count") else 1):
        name = cuda.get_device_name(index) if hasattr(cuda, "get_device_name") else ""
        gpus.append({"index": index, "name": name, "capability": list(cuda.get_device_capability(index))})
    tell(gpus=gpus)


if __name__ == "__main__":
    try:
        module = importlib.import_module("torch")
    except BaseException as error:
        tell(error=f"{type(error).__name__}: {error}")
    else:
        tell(imported=True)
        describe(module)
        if "gpus" in sys.argv:
            with contextlib.suppress(Exception):
                describe_gpus(module.cuda)
    tell(done=True)
