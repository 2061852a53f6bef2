"""Checks that PyTorch imports, and that its build suits the GPUs and the driver."""

import re

from firstlight.doctor.finding import Text
from firstlight.doctor.machine import advice
from firstlight.doctor.machine.remarks import Remarks, finding
from firstlight.doctor.machine.survey import Machine
from firstlight.errors import Cause
from firstlight.hardware.compatibility import MINIMUM_DRIVER
from firstlight.hardware.pytorch import TorchBuild, import_cause

_OLD_CPU = Text(
    "Use a build for this CPU. In a virtual machine, pass the host's CPU type through.",
    "请使用适合此 CPU 的版本。虚拟机请把 CPU 类型设为与宿主机一致。",
)


def _import_fixes(machine: Machine, cause: Cause, detail: str) -> list[Text]:
    if cause is Cause.SYSTEM_LIBRARY_TOO_OLD:
        return [advice.NEWER_LIBSTDCXX if re.search("GLIBCXX_|CXXABI_", detail) else advice.NEWER_SYSTEM]
    if cause is Cause.CPU_INSTRUCTION_UNSUPPORTED:
        return [_OLD_CPU]
    return [advice.CLEAR_LIBRARY_PATH] * (cause is Cause.CUDA_LIBRARY_CONFLICT) + [advice.reinstall_torch(machine)]


def check_torch_import(machine: Machine) -> Remarks:
    failure = machine.torch.failure if machine.torch else None
    if failure is None:
        return
    unmet = [need for module in machine.modules if module.package == "torch" for need in module.linkage.unmet]
    if any(need.library.partition(".")[0] in failure.detail for need in unmet):
        return  # the check of its libraries says more
    seen = [f"import torch: {failure}"]
    summary = Text("PyTorch cannot be imported.", "无法导入 PyTorch。")
    if cause := import_cause(failure):
        yield finding(cause, summary, seen, *_import_fixes(machine, cause, failure.detail))
        return
    command = f"{machine.python} -X faulthandler -X importtime -c 'import torch'"
    fixes = (Text(f"See where it stops: `{command}`", f"查看停在何处：`{command}`"), advice.reinstall_torch(machine))
    if failure.kind == "timeout":
        summary = Text(
            "Importing PyTorch did not finish. It hangs, or the disk is slow; if so, a second run will be quicker.",
            "导入 PyTorch 未能完成：可能已卡住，也可能是磁盘较慢（若是后者，再运行一次会更快）。",
        )
    yield finding(Cause.UNKNOWN, summary, seen, *fixes, confidence="low")


def _check_cpu_build(machine: Machine, torch: TorchBuild) -> Remarks:
    summary = Text(
        f"PyTorch {torch.version} is built without CUDA, so it cannot use the GPU.",
        f"PyTorch {torch.version} 不含 CUDA，无法使用 GPU。",
    )
    if torch.hip or (machine.engine and "cpu" in (machine.engine.version or "")):
        yield summary  # the whole environment is meant for another device
    elif not torch.failure or "+cpu" in torch.version:
        seen = ["torch.version.cuda is None", *(f"GPU: {name}" for name in machine.capabilities.values())]
        yield finding(Cause.TORCH_ARCH_UNSUPPORTED, summary, seen, *advice.install_torch(machine))


def _check_driver_age(machine: Machine, torch: TorchBuild) -> Remarks:
    driver, libcuda, cuda = machine.driver, machine.libcuda.loaded, torch.cuda
    if not torch.is_too_new_for(driver):
        return
    if libcuda and "compat" in libcuda.resolve().parent.parts[-2:] and not driver.problem:
        return  # NVIDIA's forward-compatibility package runs a newer CUDA on an older driver
    needed = MINIMUM_DRIVER[min(machine.torch_cuda_major or 0, max(MINIMUM_DRIVER))]
    summary = Text(
        f"PyTorch is built for CUDA {cuda}, which needs driver {needed} or later.",
        f"PyTorch 是 CUDA {cuda} 版，需要 {needed} 或更高版本的驱动。",
    )
    seen = [f"driver {driver.version or ''} runs CUDA {driver.cuda_major}.x at most", f"torch {torch.version}"]
    fixes = [advice.update_driver(needed)]
    if (others := advice.install_torch(machine))[0] not in fixes:
        fixes += [Text(f"Or keep the driver. {others[0].en}", f"或者保留现有驱动。{others[0].zh}"), *others[1:]]
    yield finding(Cause.DRIVER_TOO_OLD, summary, seen, *fixes)


def _check_archs(machine: Machine, torch: TorchBuild) -> Remarks:
    if not torch.archs:
        yield Text(
            "PyTorch did not say which GPUs it is compiled for, so that was not checked.",
            "未能获知 PyTorch 为哪些 GPU 编译，因此没有检查这一项。",
        )
    elif unfit := [name for gpu, name in machine.capabilities.items() if torch.lacks_code_for(gpu)]:
        names = ", ".join(unfit)
        summary = Text(
            f'PyTorch {torch.version} has no code for {names}: kernels will fail with "no kernel image is available".',
            f"PyTorch {torch.version} 不含 {names} 的代码，运行时会报 “no kernel image is available”。",
        )
        seen = [f"PyTorch is compiled for {' '.join(torch.archs)}", *(f"GPU: {name}" for name in unfit)]
        yield finding(Cause.TORCH_ARCH_UNSUPPORTED, summary, seen, *advice.install_torch(machine))


def check_torch_build(machine: Machine) -> Remarks:
    torch, engine = machine.torch, machine.engine
    pinned = engine.pinned("torch") if engine else None
    if engine and torch and pinned and pinned != torch.version.partition("+")[0]:
        yield Text(
            f"{engine.name} {engine.version} asks for PyTorch {pinned}, but {torch.version} is installed.",
            f"{engine.name} {engine.version} 要求 PyTorch {pinned}，但安装的是 {torch.version}。",
        )
    if not machine.gpus:
        return
    if torch is None:
        fixes = advice.install_torch(machine)
        yield Text(
            " ".join(["The GPU needs PyTorch, which is not installed.", *(fix.en for fix in fixes)]),
            "".join(["使用 GPU 需要 PyTorch，但尚未安装。", *(fix.zh for fix in fixes)]),
        )
    elif torch.lacks_cuda:
        yield from _check_cpu_build(machine, torch)
    elif torch.hip is None:
        yield from _check_driver_age(machine, torch)
        yield from _check_archs(machine, torch)
