"""Checks that each package's compiled modules would load, and that they have code for the GPUs."""

from firstlight.console import listing
from firstlight.doctor.finding import Finding, Text
from firstlight.doctor.machine import advice
from firstlight.doctor.machine.driver import EXPOSE_DRIVER, driver_finding
from firstlight.doctor.machine.faults import Fault, FaultFinder
from firstlight.doctor.machine.modules import Module
from firstlight.doctor.machine.remarks import Remarks, finding
from firstlight.doctor.machine.survey import Machine
from firstlight.errors import Cause
from firstlight.hardware.compatibility import runs_on
from firstlight.hardware.fatbin import gpu_code
from firstlight.hardware.torch_wheels import suitable_wheel

_NO_CROSS_LINK = Text(
    "Do not link one CUDA major version's library under another's name, and remove any such link: their ABIs differ.",
    "不要把一个 CUDA 大版本的库链接成另一个大版本的名字，已有的此类链接请删除：两者的 ABI 不同。",
)


def _runtime_fixes(machine: Machine, package: str, missing: list[str]) -> list[Text]:
    major, torch = machine.torch_cuda_major, machine.torch
    runtimes = [name for name in missing if name.startswith("libcudart.")]
    if package == "torch" or (major and all(name.startswith(f"libcudart.so.{major}") for name in runtimes)):
        return [advice.reinstall_torch(machine), *([] if package == "torch" else [advice.rebuild(machine, package)])]
    if not major or not torch:
        return [*advice.install_torch(machine), _NO_CROSS_LINK]
    if not all(runs_on(torch.archs, gpu) for gpu in machine.capabilities if torch.archs):
        wheel = suitable_wheel(machine.capabilities, machine.driver.cuda_major)  # this PyTorch has to go as well
        major = int(float(wheel.cuda)) if wheel else major
    matching = [advice.matching_vllm(major)] if package == "vllm" else []
    return [*matching, advice.rebuild(machine, package), _NO_CROSS_LINK]


def _fixes(machine: Machine, package: str, cause: Cause, subjects: list[str]) -> list[Text]:
    rebuild = advice.rebuild(machine, package)
    if cause is Cause.CUDA_RUNTIME_MISSING:
        return _runtime_fixes(machine, package, subjects)
    if cause is Cause.DRIVER_NOT_VISIBLE:
        return [EXPOSE_DRIVER]
    if cause is Cause.SYSTEM_LIBRARY_TOO_OLD:
        is_glibc = any(subject.startswith("GLIBC_") for subject in subjects)
        return [advice.NEWER_SYSTEM] if is_glibc else [advice.NEWER_LIBSTDCXX, advice.NEWER_SYSTEM]
    if cause is Cause.CUDA_LIBRARY_CONFLICT:
        is_runtime = any(subject.startswith("libcudart.") for subject in subjects)
        return [_NO_CROSS_LINK if is_runtime else advice.CLEAR_LIBRARY_PATH, rebuild]
    if cause is Cause.TORCH_ABI_MISMATCH:
        installed = machine.interpreter.packages.get(package)
        pinned = installed.pinned("torch") if installed else None
        if not pinned or (machine.torch and machine.torch.version.partition("+")[0] == pinned):
            return [rebuild]
        command = f"{machine.pip} install torch=={pinned}"
        return [Text(f"Install the PyTorch that it pins: `{command}`", f"安装它指定的 PyTorch：`{command}`"), rebuild]
    names = listing(subjects)
    return [Text(f"Install the system package that provides {names}.", f"安装提供 {names} 的系统软件包。"), rebuild]


def _summary(machine: Machine, package: str, cause: Cause, subjects: list[str]) -> Text:
    names, torch = listing(subjects, 3), machine.torch
    if cause is Cause.TORCH_ABI_MISMATCH and torch:
        return Text(
            f"{package} was compiled against another build of PyTorch than {torch.version}, and will not load.",
            f"{package} 是针对另一个 PyTorch 版本编译的，与 {torch.version} 不兼容，无法加载。",
        )
    en, zh = f"{package} will not load: it needs {names}", f"{package} 无法加载：它需要 {names}"
    if cause in (Cause.SYSTEM_LIBRARY_TOO_OLD, Cause.CUDA_LIBRARY_CONFLICT):
        return Text(f"{en}, and the library found is another version.", f"{zh}，而找到的库版本不符。")
    if cause is Cause.CUDA_RUNTIME_MISSING and torch and torch.cuda and package != "torch":
        return Text(
            f"{en}. PyTorch here is built for CUDA {torch.cuda}.", f"{zh}。当前 PyTorch 是 CUDA {torch.cuda} 版。"
        )
    return Text(f"{en}, which cannot be found.", f"{zh}，但找不到。")


def _load_findings(machine: Machine, package: str, faults: list[Fault], essential: bool) -> list[Finding]:
    causes = dict.fromkeys(fault.cause for fault in faults)
    if driver_finding(machine):
        causes.pop(Cause.DRIVER_NOT_VISIBLE, None)  # already reported
    if Cause.CUDA_RUNTIME_MISSING in causes:  # the same wrong build explains these too
        causes.pop(Cause.TORCH_ABI_MISMATCH, None)
    findings = []
    for cause in sorted(causes, key=lambda cause: cause is Cause.DRIVER_NOT_VISIBLE):
        subjects = list(dict.fromkeys(fault.subject for fault in faults if fault.cause is cause))
        seen = [fault.seen for fault in faults if fault.cause is cause]
        summary, fixes = _summary(machine, package, cause, subjects), _fixes(machine, package, cause, subjects)
        findings.append(finding(cause, summary, seen, *fixes, confidence="high" if essential else "medium"))
    return findings


def _main_modules(modules: list[Module]) -> list[Module]:
    """Beside `_C` lie modules for one GPU or one feature, which the package can do without."""
    top_level = [module for module in modules if module.elf.path.parent.name == module.package]
    return [module for module in top_level if module.elf.path.name.startswith(("_C.", "_C_stable_libtorch."))]


def _check_gpu_code(machine: Machine, package: str, modules: list[Module]) -> Remarks:
    code = {module.elf.path: gpu_code(module.elf.path) for module in _main_modules(modules)}
    if not any(code.values()):
        code = {module.elf.path: gpu_code(module.elf.path) for module in modules}
    archs = {arch for each in code.values() for arch in each}
    unfit = ", ".join(name for gpu, name in machine.capabilities.items() if not runs_on(archs, gpu, jetson_rule=False))
    if archs and unfit:
        summary = Text(f"{package} has no GPU code for {unfit}.", f"{package} 不含 {unfit} 的 GPU 代码。")
        seen = [f"{path} is compiled for {' '.join(each)}" for path, each in code.items() if each]
        is_thor = package == "vllm" and (11, 0) in machine.capabilities
        fixes = [*([advice.matching_vllm(13)] if is_thor else []), advice.rebuild(machine, package)]
        yield finding(Cause.KERNEL_ARCH_UNSUPPORTED, summary, seen, *fixes) if modules[0].essential else summary


def _is_for_want_of_a_gpu(machine: Machine, fault: Fault) -> bool:
    needs_cuda = fault.cause is Cause.CUDA_RUNTIME_MISSING or "_cuda" in fault.subject
    return not machine.gpus and (
        fault.cause is Cause.DRIVER_NOT_VISIBLE or (needs_cuda and not machine.torch_cuda_major)
    )


def _stops_a_start(machine: Machine, modules: list[Module], broken: list[Module], faults: list[Fault]) -> bool:
    """Packages ship optional modules, and CUDA ones that they never load on a machine without a GPU."""
    if modules[0].essential and any(module in broken for module in _main_modules(modules) or modules):
        return True
    if any(_is_for_want_of_a_gpu(machine, fault) for fault in faults):
        return False
    return modules[0].essential or len(broken) == len(modules)


def check_extensions(machine: Machine) -> Remarks:
    finder, torch = FaultFinder(machine.modules), machine.torch
    reported: set[Fault] = set()
    for package in dict.fromkeys(module.package for module in machine.modules):
        modules = [module for module in machine.modules if module.package == package]
        if package == "torch" and torch and not torch.failure and any(m.elf.path in torch.loaded for m in modules):
            continue  # seen to load
        faults = [[fault for fault in finder.faults(module) if fault not in reported] for module in modules]
        broken = [module for module, its_faults in zip(modules, faults, strict=True) if its_faults]
        every_fault = [fault for its_faults in faults for fault in its_faults]
        reported.update(every_fault)
        if broken and _stops_a_start(machine, modules, broken, every_fault):
            yield from _load_findings(machine, package, every_fault, modules[0].essential)
        elif broken:
            seen = every_fault[0].seen
            yield Text(
                f"A module of {package} will not load, which matters only if it is used: {seen}",
                f"{package} 的某个模块无法加载，只有用到它时才有影响：{seen}",
            )
        if package != "torch" and machine.capabilities:
            yield from _check_gpu_code(machine, package, modules)
