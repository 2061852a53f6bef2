"""Checks the interpreter, shared memory and firstlight's own install."""

import os
from pathlib import Path

from firstlight.console import size_text
from firstlight.doctor.finding import Text
from firstlight.doctor.machine.remarks import Remarks, finding
from firstlight.doctor.machine.survey import Machine
from firstlight.errors import Cause

_ENOUGH_SHARED_MEMORY = 512 * 2**20
_NATIVE_LIBRARY = "backends/cpu/libfirstlight_kernels.so"


def check_interpreter(machine: Machine) -> Remarks:
    if failure := machine.interpreter.failure:
        summary = Text(
            "This Python fails while it starts, so its packages were not examined.",
            "这个 Python 在启动时就失败了，因此没有检查它的软件包。",
        )
        command = f"{machine.python} -v -c pass"
        fix = Text(
            f"Look for a broken .pth file, sitecustomize.py or PYTHONHOME: `{command}`",
            f"检查是否有损坏的 .pth 文件、sitecustomize.py 或 PYTHONHOME：`{command}`",
        )
        yield finding(Cause.UNKNOWN, summary, [str(failure)], fix, confidence="low")


def check_shared_memory(machine: Machine) -> Remarks:
    if (free := machine.shared_memory or 0) >= _ENOUGH_SHARED_MEMORY:
        return
    summary = Text(
        f"/dev/shm has {size_text(free)} free, too little for workers on several GPUs to talk through.",
        f"/dev/shm 仅剩 {size_text(free)}，不够多块 GPU 的工作进程通信使用。",
    )
    fix = Text(
        "Start Docker with `--ipc=host` or `--shm-size=16g`. In Kubernetes, mount an emptyDir with `medium: Memory` "
        "there. On a host: `sudo mount -o remount,size=16G /dev/shm`.",
        "Docker 请加 `--ipc=host` 或 `--shm-size=16g`；Kubernetes 请在该路径挂载 `medium: Memory` 的 emptyDir；"
        "宿主机请执行 `sudo mount -o remount,size=16G /dev/shm`。",
    )
    if len(machine.gpus) > 1:
        seen = [f"/dev/shm: {size_text(free)} free", f"{len(machine.gpus)} GPUs"]
        yield finding(Cause.SHARED_MEMORY_TOO_SMALL, summary, seen, fix, confidence="medium")
    elif machine.gpus or machine.engine:
        yield Text(f"{summary.en} {fix.en}", summary.zh + fix.zh)


def check_firstlight(machine: Machine) -> Remarks:
    package = machine.interpreter.packages.get("firstlight")
    if package is None or package.metadata is None:  # a checkout on the path is not an install
        return
    # An editable install keeps what it compiled beside its metadata.
    places = [folder / _NATIVE_LIBRARY for folder in (*package.folders, package.metadata.parents[1] / "firstlight")]
    if override := os.environ.get("FIRSTLIGHT_LIBRARY"):
        places = [Path(override)]
    if any(map(os.path.isfile, places)):
        return
    summary = Text(
        "firstlight has no CPU kernels. It installs without them when it finds no C++ compiler.",
        "firstlight 缺少 CPU 内核。安装时若找不到 C++ 编译器，就不会编译它们。",
    )
    commands = "`apt install g++` (Debian, Ubuntu), `dnf install gcc-c++` (Fedora), `conda install cxx-compiler`"
    again = f"{machine.pip} install --force-reinstall --no-deps --no-cache-dir ."
    fixes = (
        Text(f"Install a C++ compiler: {commands}", f"安装 C++ 编译器：{commands}"),
        Text(f"Then, in firstlight's source folder: `{again}`", f"然后在 firstlight 的源码目录中执行：`{again}`"),
    )
    yield finding(Cause.COMPILER_MISSING, summary, [f"there is no {places[0]}"], *fixes)
