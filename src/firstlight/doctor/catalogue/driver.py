"""The NVIDIA driver, and its libraries."""

from firstlight.doctor.catalogue.entry import Entry, Sign, Weight, fix, proof, symptom
from firstlight.doctor.finding import Text
from firstlight.errors import Cause

_LATER = (Cause.DRIVER_NOT_VISIBLE, Cause.NOT_ENOUGH_GPUS, Cause.NCCL_COMMUNICATION)

ENTRIES = (
    Entry(
        Cause.DRIVER_NOT_VISIBLE,
        Text("The process cannot see an NVIDIA driver or GPU.", "进程看不到 NVIDIA 驱动或 GPU。"),
        signs=(
            proof(
                "Found no NVIDIA driver",
                "libcuda.so.1: cannot open shared",
                "libnvidia-ml.so.1: cannot open shared",
                "NVML Shared Library Not Found",
                "NVMLError_LibraryNotFound",
                "NVMLError_DriverNotLoaded",
                "Driver Not Loaded",
                "couldn't communicate with the NVIDIA driver",
                "could not select device driver",
                "driver is a stub library",
                "unknown or invalid runtime name: nvidia",
                "unresolvable CDI devices",
                "no adapters were found",
                "Failed to initialize NVML: Unknown Error",
                "GPU access blocked by the operating system",
            ),
            symptom(
                "Failed to infer device type",
                "No CUDA GPUs are available",
                "CUDA_ERROR_NO_DEVICE",
                "cudaErrorNoDevice",
                "No HIP GPUs are available",
                "nvidia-smi not found",
                "nvidia-container-cli: initialization error",
                "nvidia-container-runtime-hook * not found",
                "UnspecifiedPlatform * has no attribute",
                "no CUDA-capable device is detected",
                "Device string must not be empty",
                "No accelerator * is available",
                "CUDA driver initialization failed",
                "CUDA unknown error",
                "0 active drivers",
                "no GPUs found",
                "NVMLError_Unknown",
            ),
            Sign(("No platform detected", "The NVIDIA Driver was not detected"), Weight.SYMPTOM, warning=True),
        ),
        explains=(Cause.NOT_ENOUGH_GPUS, Cause.LIBCUDA_LINK_MISSING),
        fixes=(
            fix(
                "Take every `stubs` directory out of LD_LIBRARY_PATH and ld.so.conf: a stub holds no driver.",
                "从 LD_LIBRARY_PATH 和 ld.so.conf 中去掉所有 `stubs` 目录：stub 库里没有驱动。",
                lambda v: v.shows("stub library"),
            ),
            fix(
                "Run `nvidia-smi` where the engine runs. If it fails on the host, install or load the driver.",
                "在引擎所在的环境运行 `nvidia-smi`。如果在宿主机上也失败，请安装或加载驱动。",
            ),
            fix(
                "In a container, install the NVIDIA Container Toolkit and start with `--gpus all` (Kubernetes: "
                "request nvidia.com/gpu). Check that CUDA_VISIBLE_DEVICES is not empty.",
                "在容器中，请安装 NVIDIA Container Toolkit 并用 `--gpus all` 启动（Kubernetes 需申请 nvidia.com/gpu）。"
                "确认 CUDA_VISIBLE_DEVICES 不为空。",
            ),
            fix(
                "With no NVIDIA GPU, use a CPU build, or `firstlight serve`.",
                "如果没有 NVIDIA GPU，请使用 CPU 构建，或 `firstlight serve`。",
            ),
        ),
        source="NVIDIA Container Toolkit's guide; NVIDIA/nvidia-container-toolkit#668",
    ),
    Entry(
        Cause.DRIVER_TOO_OLD,
        Text(
            "The NVIDIA driver is older than this build's CUDA needs.", "NVIDIA 驱动低于当前构建的 CUDA 所要求的版本。"
        ),
        details=(fix("It supports CUDA up to {driver_cuda}.", "它最高支持 CUDA {driver_cuda}。"),),
        signs=(
            proof(
                "driver on your system is too old",
                "driver version is insufficient",
                "unsatisfied condition: cuda>=",
                "PTX was compiled with an unsupported toolchain",
                "cudaErrorInsufficientDriver",
                "cudaErrorUnsupportedPtxVersion",
                "CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
                "API call is not supported in the installed CUDA driver",
                "requires NVIDIA Driver Release",
            ),
            proof("undefined symbol: cu", line=r"symbol: cu[A-Z]"),
            symptom("device kernel image is invalid", stack="[Tt]riton"),
        ),
        captures=(r"found version (?P<driver_code>\d{4,5})", r"cuda>=(?P<needed_cuda>\d+\.\d)"),
        explains=_LATER,
        fixes=(
            fix(
                "Update the host's driver to {needed_driver} or later, for CUDA {needed_cuda}.",
                "把宿主机驱动升级到 {needed_driver} 或更高，以支持 CUDA {needed_cuda}。",
            ),
            fix(
                "Update the host's driver: CUDA 12 needs 525, and CUDA 13 needs 580. "
                "Compiling PTX needs a driver as new as the build (12.8: 570, 12.9: 575).",
                "升级宿主机驱动：CUDA 12 需要 525，CUDA 13 需要 580。即时编译 PTX 要求驱动不旧于构建版本（12.8 为 570，"
                "12.9 为 575）。",
                lambda v: "needed_driver" not in v,
            ),
            fix(
                "Or install {engine} and PyTorch together, both built for a CUDA no newer than the one `nvidia-smi` "
                "shows.",
                "或者同时安装 {engine} 和 PyTorch，二者的 CUDA 构建版本都不高于 `nvidia-smi` 显示的版本。",
            ),
        ),
        source="NVIDIA's CUDA compatibility guide",
    ),
    Entry(
        Cause.DRIVER_LIBRARY_MISMATCH,
        Text(
            "The parts of the NVIDIA driver do not match, or are not all running.",
            "NVIDIA 驱动的各组件版本不一致，或没有全部运行。",
        ),
        signs=(
            proof(
                "Driver/library version mismatch",
                "NVMLError_LibRmVersionMismatch",
                "RM has detected an NVML/RM version mismatch",
                "system not yet initialized",
                "unsupported display driver",
                "forward compatibility was attempted",
                "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
                "CUDA_ERROR_SYSTEM_NOT_READY",
                "cudaGetDeviceCount * Error 802",
                "cudaGetDeviceCount * Error 803",
                "cudaGetDeviceCount * Error 804",
            ),
        ),
        explains=_LATER,
        fixes=(
            fix(
                "Error 802: on the host, start the Fabric Manager of exactly the driver's version: "
                "`sudo systemctl enable --now nvidia-fabricmanager`.",
                "错误 802：在宿主机上启动与驱动版本完全一致的 Fabric Manager："
                "`sudo systemctl enable --now nvidia-fabricmanager`。",
                lambda v: v.shows("rror 802|not yet init|NOT_READY"),
            ),
            fix(
                "Error 803: a libcuda other than the host driver's is loaded. "
                "Take CUDA's `compat` directory out of LD_LIBRARY_PATH and /etc/ld.so.conf.d, then run `ldconfig`.",
                "错误 803：加载的 libcuda 与宿主机驱动不一致。从 LD_LIBRARY_PATH 和 /etc/ld.so.conf.d 中去掉 CUDA 的 "
                "`compat` 目录，再运行 `ldconfig`。",
                lambda v: v.shows("rror 803|display driver|DRIVER_MISMATCH"),
            ),
            fix(
                "Error 804: this GPU cannot use the `compat` libraries (forward compatibility). "
                "Update the host's driver, or use an image for a CUDA no newer than the driver's.",
                "错误 804：这块 GPU 不能使用 `compat` 前向兼容库。请升级宿主机驱动，或改用 CUDA 版本不高于驱动的镜像。",
                lambda v: v.shows("rror 804|forward compat"),
            ),
            fix(
                "If the driver was updated since the last boot, reboot the host: "
                "the old kernel module is still loaded.",
                "如果上次开机后更新过驱动，请重启宿主机：旧的内核模块仍在使用。",
            ),
        ),
        source="the CUDA runtime's list of error codes; NVIDIA's Fabric Manager guide",
    ),
    Entry(
        Cause.LIBCUDA_LINK_MISSING,
        Text(
            "A run-time compile links with -lcuda, but the linker finds no file named libcuda.so.",
            "运行时编译用 -lcuda 链接，但链接器找不到名为 libcuda.so 的文件。",
        ),
        signs=(
            proof("cannot find -lcuda", "unable to find library -lcuda", line=r"-lcuda(?![a-zA-Z])"),
            proof("libcuda.so cannot found", "libcuda.so: cannot open shared"),
        ),
        fixes=(
            fix(
                "Give the driver's library that name: `sudo ln -s {libcuda_directory}/libcuda.so.1 "
                "{libcuda_directory}/libcuda.so`.",
                "为驱动库补上这个名字：`sudo ln -s {libcuda_directory}/libcuda.so.1 {libcuda_directory}/libcuda.so`。",
            ),
            fix(
                "Find the driver's libcuda.so.1 with `ldconfig -p`, "
                "and in its directory run `sudo ln -s libcuda.so.1 libcuda.so`.",
                "用 `ldconfig -p` 找到驱动的 libcuda.so.1，在其所在目录运行 `sudo ln -s libcuda.so.1 libcuda.so`。",
                lambda v: "libcuda_directory" not in v,
            ),
            fix(
                "Without root, make a directory with links named libcuda.so and libcuda.so.1 to the driver's "
                "libcuda.so.1, and set TRITON_LIBCUDA_PATH to it.",
                "没有 root 权限时，新建一个目录，在其中建立指向驱动 libcuda.so.1 的链接 libcuda.so 和 libcuda.so.1，"
                "并把 TRITON_LIBCUDA_PATH 设为该目录。",
            ),
            fix(
                "Or move to a {engine} release that comes with Triton 3.6.0 or later, "
                "which links libcuda.so.1 directly.",
                "或者升级到自带 Triton 3.6.0 及以上版本的 {engine}，它会直接链接 libcuda.so.1。",
                lambda v: v.version("triton") < (3, 6) and not v.shows("flashinfer/"),
            ),
        ),
        source="Triton's `backends/nvidia/driver.py`; triton-lang/triton#8667",
    ),
)
