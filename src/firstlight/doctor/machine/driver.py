"""Checks the NVIDIA driver, and that the GPUs are there to be used."""

import os

from firstlight.console import size_text
from firstlight.doctor.finding import Finding, Text
from firstlight.doctor.machine.remarks import Remarks, finding
from firstlight.doctor.machine.survey import Machine
from firstlight.errors import Cause
from firstlight.hardware.gpus import DriverProblem, visible_gpus
from firstlight.hardware.libcuda import is_stub

EXPOSE_DRIVER = Text(
    "In a container, start it with `--gpus all` (this needs the NVIDIA Container Toolkit). "
    "On a host, install the NVIDIA driver and reboot. `nvidia-smi` must list the GPU.",
    "容器环境请加 `--gpus all` 启动（需要 NVIDIA Container Toolkit）；宿主机请安装 NVIDIA 驱动并重启。"
    "`nvidia-smi` 应能列出 GPU。",
)
_LOAD_MODULE = Text(
    "Load it with `sudo modprobe nvidia`. After a kernel update, rebuild it first with `sudo dkms autoinstall`.",
    "用 `sudo modprobe nvidia` 加载。若刚升级过内核，请先执行 `sudo dkms autoinstall` 重新编译。",
)
_GRANT_ACCESS = Text(
    "Join the group that owns /dev/nvidia* (often `video`), and log in again.",
    "把当前用户加入 /dev/nvidia* 所属的组（通常是 `video`），然后重新登录。",
)
_REBOOT = Text(
    "Reboot: after a driver update, the old kernel module stays loaded until then.",
    "重启机器：驱动升级后，旧的内核模块在重启前仍在运行。",
)
_DROP_COMPAT = Text(
    "Take CUDA's `compat` folder and any copied driver library off LD_LIBRARY_PATH and the loader's cache, "
    "or update the host's driver.",
    "从 LD_LIBRARY_PATH 和动态库缓存中去掉 CUDA 的 `compat` 目录及复制来的驱动库，或升级宿主机驱动。",
)
_START_FABRIC = Text(
    "Install the fabric manager of exactly the driver's version, then `sudo systemctl start nvidia-fabricmanager`.",
    "安装与驱动版本完全一致的 fabric manager，然后执行 `sudo systemctl start nvidia-fabricmanager`。",
)
_INSPECT = Text(
    "Run `nvidia-smi` and `sudo dmesg | grep NVRM`. Reboot, and reinstall the driver if it still fails.",
    "运行 `nvidia-smi` 和 `sudo dmesg | grep NVRM` 查看原因。重启后若仍失败，请重装驱动。",
)
_PROBLEMS: dict[DriverProblem, tuple[str, tuple[Text, ...]]] = {
    DriverProblem.ABSENT: ("找不到 NVIDIA 驱动库", (EXPOSE_DRIVER,)),
    DriverProblem.NOT_LOADED: ("NVIDIA 内核模块未加载", (_LOAD_MODULE, EXPOSE_DRIVER)),
    DriverProblem.NO_PERMISSION: ("当前进程无权访问 GPU", (_GRANT_ACCESS,)),
    DriverProblem.NO_DEVICE: ("NVIDIA 驱动没有发现 GPU", (EXPOSE_DRIVER, _INSPECT)),
    DriverProblem.BROKEN: ("NVIDIA 驱动无法正常工作", (_INSPECT,)),
    DriverProblem.MISMATCH: ("NVIDIA 驱动库与内核模块的版本不一致", (_REBOOT, _DROP_COMPAT)),
    DriverProblem.FABRIC_NOT_READY: ("NVSwitch 的 fabric manager 没有运行", (_START_FABRIC,)),
    DriverProblem.COMPAT_UNSUPPORTED: ("CUDA 前向兼容库不支持这块 GPU", (_DROP_COMPAT,)),
}


def _stub_finding(machine: Machine) -> Finding:
    stub, real = machine.libcuda.loaded or "libcuda.so.1", machine.libcuda.real
    summary = Text(
        "The CUDA toolkit's stub is loaded in place of the driver's libcuda.so.1. It holds no driver.",
        "加载的 libcuda.so.1 是 CUDA 工具包的桩库（stub），其中没有驱动。",
    )
    remove = Text(
        f"Take every `stubs` folder off LD_LIBRARY_PATH and /etc/ld.so.conf.d. If {stub} is a link or a copy "
        "that someone made, remove it.",
        f"从 LD_LIBRARY_PATH 和 /etc/ld.so.conf.d 中去掉所有 `stubs` 目录。若 {stub} 是手建的链接或副本，请删除。",
    )
    seen = [f"loaded: {stub}", f"the driver's own: {real}" if real and real != stub else "", machine.driver.detail]
    return finding(Cause.DRIVER_NOT_VISIBLE, summary, seen, remove, *(() if real else (EXPOSE_DRIVER,)))


def driver_finding(machine: Machine) -> Finding | None:
    problem, loaded = machine.driver.problem, machine.libcuda.loaded
    has_hardware = bool(machine.gpus or machine.devices)
    if problem is DriverProblem.STUB or (loaded and is_stub(loaded)):
        return _stub_finding(machine) if has_hardware or machine.torch_cuda_major else None
    if problem is None or (problem is DriverProblem.ABSENT and (machine.gpus or not machine.devices)):
        return None
    cause, (chinese, fixes) = problem.cause, _PROBLEMS[problem]
    summary = Text(f"The GPU cannot be used: {problem.value}.", f"无法使用 GPU：{chinese}。")
    seen = [machine.driver.detail, *(f"NVIDIA device: {device}" for device in machine.devices[:2])]
    return finding(
        cause,
        summary,
        seen,
        *fixes,
        confidence="high" if has_hardware or cause is Cause.DRIVER_LIBRARY_MISMATCH else "medium",
    )


def check_driver(machine: Machine) -> Remarks:
    if found := driver_finding(machine):
        yield found
    elif not machine.gpus and machine.torch_cuda_major:
        yield Text(
            "PyTorch is a CUDA build, but no NVIDIA GPU or driver is visible, so only the CPU can be used. "
            "A container needs `--gpus all` to see one.",
            "PyTorch 是 CUDA 版，但看不到 NVIDIA GPU 或驱动，只能使用 CPU。容器需要加 `--gpus all` 才能看到 GPU。",
        )


def check_gpu_use(machine: Machine) -> Remarks:
    if machine.driver.gpus and not visible_gpus(machine.driver.gpus):
        setting = f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')!r}"
        yield Text(
            f"{setting} hides every GPU. Unset it to use them.", f"{setting} 隐藏了所有 GPU。要使用 GPU，请取消该变量。"
        )
    for gpu in machine.gpus:
        if gpu.total_memory and gpu.free_memory is not None and gpu.free_memory < 0.85 * gpu.total_memory:
            free, total = size_text(gpu.free_memory), size_text(gpu.total_memory)
            yield Text(
                f"GPU {gpu.index} has {free} free of {total}. Stop what uses it, or lower --gpu-memory-utilization.",
                f"GPU {gpu.index} 共 {total}，仅剩 {free}。请停止占用它的进程，或调低 --gpu-memory-utilization。",
            )
