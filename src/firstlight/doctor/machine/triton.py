"""Checks what Triton needs at run time: a compiler, Python.h, a libcuda to link and a ptxas for the GPU."""

import os
import shlex

from firstlight.doctor.finding import Text
from firstlight.doctor.machine.driver import EXPOSE_DRIVER, driver_finding
from firstlight.doctor.machine.remarks import Remarks, finding
from firstlight.doctor.machine.survey import Machine
from firstlight.errors import Cause
from firstlight.hardware.compatibility import first_cuda
from firstlight.hardware.libcuda import DRIVER_NAME, LINK_NAME, triton_can_link, triton_link_name
from firstlight.hardware.toolchain import PTXAS_VARIABLES, every_ptxas, python_header, triton_ptxas, triton_target

_PRIVATE_FOLDER = "~/.local/lib/libcuda"


def check_compiler(machine: Machine) -> Remarks:
    interpreter, lacks = machine.interpreter, []
    if not machine.compiler:
        named = os.environ.get("CC")
        seen = "neither gcc nor clang is on PATH" if named is None else f"CC={named!r} names no program"
        commands = "`apt install gcc` (Debian, Ubuntu), `dnf install gcc` (Fedora), `conda install c-compiler`"
        fix = Text(
            f"Install one, and unset CC or point it there: {commands}",
            f"安装编译器，并取消 CC 或让它指向该编译器：{commands}",
        )
        lacks.append((Text("a C compiler", "C 编译器"), seen, fix))
    if not python_header(interpreter):
        python = "python" + interpreter.version.rpartition(".")[0]
        commands = f"`apt install {python}-dev` (Debian, Ubuntu), `dnf install {python}-devel` (Fedora)"
        fix = Text(f"Install Python's headers: {commands}", f"安装 Python 头文件：{commands}")
        lacks.append((Text("Python.h", "Python.h"), f"there is no {interpreter.include}/Python.h", fix))
    if not lacks:
        return
    names, evidence, fixes = zip(*lacks, strict=True)
    en, zh = " and ".join(name.en for name in names), " 和 ".join(name.zh for name in names)
    summary = Text(
        f"This machine lacks {en}, which Triton and torch.compile need at run time.",
        f"本机缺少 {zh}，而 Triton 和 torch.compile 在运行时需要。",
    )
    if machine.gpus and ("triton" in interpreter.packages or machine.engine):
        yield finding(Cause.COMPILER_MISSING, summary, evidence, *fixes)
    else:
        yield summary


def check_libcuda_link(machine: Machine) -> Remarks:
    triton, libcuda = machine.interpreter.packages.get("triton"), machine.libcuda
    real = libcuda.real
    if not machine.gpus or (real is None and driver_finding(machine)):
        return
    if triton is None:
        if real and not os.path.exists(real.with_name(LINK_NAME)):
            yield Text(
                f"{real.parent} has no {LINK_NAME}. A Triton older than 3.6 would fail with `cannot find -lcuda`.",
                f"{real.parent} 中没有 {LINK_NAME}。3.6 之前的 Triton 会报 `cannot find -lcuda`。",
            )
        return
    if triton_can_link(libcuda, triton, machine.compiler):
        return
    name, searched = triton_link_name(triton), ", ".join(map(str, libcuda.triton_folders))
    if real is None:
        summary = Text(
            f"A GPU is present, but the driver's {DRIVER_NAME} is not.", f"有 GPU，但找不到驱动的 {DRIVER_NAME}。"
        )
        capabilities = Text(
            "In a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility when starting it.",
            "容器环境请在启动时设置 NVIDIA_DRIVER_CAPABILITIES=compute,utility。",
        )
        seen = [f"{DRIVER_NAME} is neither on LD_LIBRARY_PATH nor in the loader's cache"]
        yield finding(Cause.DRIVER_NOT_VISIBLE, summary, seen, capabilities, EXPOSE_DRIVER)
        return
    symptom = "cannot find -lcuda" if name == LINK_NAME else f"cannot find -l:{name}"
    symptom = symptom if searched else "libcuda.so cannot found"
    summary = Text(
        f"Triton {triton.version or ''} cannot link the driver: it finds no {name}, and will fail with `{symptom}`.",
        f"Triton {triton.version or ''} 无法链接驱动：找不到 {name}，运行时会报 `{symptom}`。",
    )
    source = shlex.quote(str(real))
    links = " && ".join(f"ln -sf {source} {_PRIVATE_FOLDER}/{each}" for each in (LINK_NAME, DRIVER_NAME))
    private = f"mkdir -p {_PRIVATE_FOLDER} && {links} && export TRITON_LIBCUDA_PATH={_PRIVATE_FOLDER}"
    fixes = [
        Text(
            f"Without root, link it in a folder of your own: `{private}`",
            f"无需 root，在自己的目录中建立链接：`{private}`",
        )
    ]
    if name == LINK_NAME and real.parent in (folder.absolute() for folder in libcuda.triton_folders):
        shared = f"sudo ln -sf {source} {shlex.quote(str(real.with_name(LINK_NAME)))}"
        fixes.append(Text(f"Or, for every user: `{shared}`", f"或为所有用户建立链接：`{shared}`"))
    seen = [f"the driver's library is {real}", f"Triton searches {searched or 'no folder'}, which has no {name}"]
    yield finding(Cause.LIBCUDA_LINK_MISSING, summary, seen, *fixes)


def check_ptxas(machine: Machine) -> Remarks:
    triton = machine.interpreter.packages.get("triton")
    for capability, gpu in machine.capabilities.items():
        ptxas = triton_ptxas(triton, capability) if triton else None
        if ptxas is None or ptxas.knows(capability):
            continue
        target = triton_target(capability)
        summary = Text(
            f"Triton's ptxas (CUDA {ptxas.release}) does not know {target}, so it can compile nothing for {gpu}.",
            f"Triton 使用的 ptxas（CUDA {ptxas.release}）不认识 {target}，无法为 {gpu} 编译任何内核。",
        )
        better = next((each.path for each in every_ptxas(machine.interpreter) if each.knows(capability)), None)
        path = shlex.quote(str(better or "/usr/local/cuda/bin/ptxas"))
        command = "export " + " ".join(f"{variable}={path}" for variable in PTXAS_VARIABLES.values())
        fixes = [Text(f"Point Triton at one that does: `{command}`", f"让 Triton 改用支持它的 ptxas：`{command}`")]
        if better is None:
            cuda = ".".join(map(str, first_cuda(capability) or ()))
            en, zh = (
                (f"CUDA {cuda} or later", f"CUDA {cuda} 或更高版本") if cuda else ("a CUDA with it", "支持它的 CUDA")
            )
            fixes.insert(
                0, Text(f"Install the ptxas of {en}; the driver can stay.", f"安装 {zh} 的 ptxas，无需更换驱动。")
            )
        yield finding(Cause.PTXAS_TOO_OLD, summary, [f"{ptxas.path} is release {ptxas.release}", f"GPU: {gpu}"], *fixes)
