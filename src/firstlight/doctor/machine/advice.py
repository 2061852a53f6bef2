"""Fixes that several checks give, fitted to the machine."""

from firstlight.doctor.finding import Text
from firstlight.doctor.machine.survey import Machine
from firstlight.hardware.torch_wheels import suitable_wheel

_DISTRIBUTIONS = {"flash_attn_2_cuda": "flash-attn", "flashinfer": "flashinfer-python"}


def update_driver(branch: int) -> Text:
    return Text(
        f"Update the NVIDIA driver to {branch} or later (on the host, if this is a container), and reboot.",
        f"把 NVIDIA 驱动升级到 {branch} 或更高版本（容器环境请在宿主机上升级），然后重启。",
    )


def matching_vllm(cuda_major: int) -> Text:
    if cuda_major >= 13:
        return Text(
            "Install a CUDA 13 build of vLLM with the PyTorch that it pins, best in a new environment: "
            '`uv pip install "vllm>=0.20" --torch-backend=cu130`. From 0.20 the default wheel is built for CUDA 13.',
            "安装 CUDA 13 版的 vLLM 及其指定的 PyTorch，最好使用新环境："
            '`uv pip install "vllm>=0.20" --torch-backend=cu130`。从 0.20 起，默认 wheel 即为 CUDA 13 版。',
        )
    return Text(
        "Install a CUDA 12 build of vLLM with the PyTorch that it pins, best in a new environment: from 0.20, the "
        "`+cu129` wheel on vLLM's release page, with `--torch-backend=cu129`. That flag alone picks only PyTorch.",
        "安装 CUDA 12 版的 vLLM 及其指定的 PyTorch，最好使用新环境：0.20 起请用 vLLM 发布页上的 `+cu129` wheel，"
        "并加上 `--torch-backend=cu129`。该参数本身只决定 PyTorch 的版本。",
    )


def install_torch(machine: Machine) -> list[Text]:
    """How to get a PyTorch that suits the GPUs and the driver, without breaking an engine built for this one."""
    wheel = suitable_wheel(machine.capabilities, machine.driver.cuda_major, machine.pip)
    if wheel is None:
        archs = ";".join(f"{major}.{minor}" for major, minor in machine.capabilities)
        return [
            Text(
                "No official PyTorch wheel is known to cover this machine. On a Jetson, install NVIDIA's build for "
                f'your JetPack; otherwise build PyTorch with TORCH_CUDA_ARCH_LIST="{archs}".',
                "没有已知的官方 PyTorch wheel 适用于本机。Jetson 请安装 NVIDIA 为对应 JetPack 提供的版本；"
                f'其他情况请用 TORCH_CUDA_ARCH_LIST="{archs}" 自行编译。',
            )
        ]
    fixes = [update_driver(wheel.driver_needed)] if wheel.driver_needed else []
    en, zh = (
        f"PyTorch built for CUDA {wheel.cuda}: `{wheel.command}`",
        f"CUDA {wheel.cuda} 版的 PyTorch：`{wheel.command}`",
    )
    if not machine.engine:
        return [*fixes, Text(f"Install {en}", f"安装 {zh}")]
    name = machine.engine.name
    if name == "vllm" and float(wheel.cuda) >= 12 and min(machine.capabilities, default=(7, 5)) >= (7, 5):
        fixes.append(matching_vllm(int(float(wheel.cuda))))
    return [
        *fixes,
        Text(
            f"Do not replace PyTorch alone: {name} is compiled against it. For a source build, start from {en}",
            f"不要单独更换 PyTorch：{name} 是针对它编译的。若要从源码编译 {name}，请先安装 {zh}",
        ),
    ]


def reinstall_torch(machine: Machine) -> Text:
    """The same version again, with the libraries that it depends on."""
    version, _, variant = machine.torch.version.partition("+") if machine.torch else ("", "", "")
    command = f"{machine.pip} install --force-reinstall torch" + (f"=={version}" if version[:1].isdigit() else "")
    if variant.startswith(("cu", "cpu", "rocm")):
        command += f" --index-url https://download.pytorch.org/whl/{variant}"
    return Text(f"Reinstall PyTorch with its libraries: `{command}`", f"重新安装 PyTorch 及其依赖库：`{command}`")


def rebuild(machine: Machine, package: str) -> Text:
    if package == "torch":
        return reinstall_torch(machine)
    archs = ";".join(f"{major}.{minor}" for major, minor in machine.capabilities)
    command = f"{machine.pip} install --no-build-isolation --no-deps --force-reinstall ."
    command = f'TORCH_CUDA_ARCH_LIST="{archs}" {command}' if archs else command
    name = _DISTRIBUTIONS.get(package, package)
    return Text(
        f"Install a build of {name} made for this PyTorch, CUDA and GPU, or compile one in its source: `{command}`",
        f"安装与当前 PyTorch、CUDA 和 GPU 匹配的 {name}，或在其源码目录中编译：`{command}`",
    )


NEWER_SYSTEM = Text(
    "Use a newer distribution or container image, or build the package from source here. Do not replace glibc by hand.",
    "请换用较新的发行版或容器镜像，或在本机从源码编译该软件包。不要手动替换 glibc。",
)
NEWER_LIBSTDCXX = Text(
    "Get a newer libstdc++. Under conda: `conda install -c conda-forge libstdcxx-ng`.",
    "安装较新的 libstdc++。conda 环境：`conda install -c conda-forge libstdcxx-ng`。",
)
CLEAR_LIBRARY_PATH = Text(
    "Take other CUDA toolkits and NCCL copies off LD_LIBRARY_PATH and LD_PRELOAD, so that PyTorch's own are loaded.",
    "从 LD_LIBRARY_PATH 和 LD_PRELOAD 中去掉其他 CUDA 工具包和 NCCL，让 PyTorch 加载自带的库。",
)
