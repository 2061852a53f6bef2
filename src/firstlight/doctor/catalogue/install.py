"""Packages and system libraries that are missing, or do not fit each other."""

from firstlight.doctor.catalogue.entry import Entry, Sign, Weight, fix, proof, symptom
from firstlight.doctor.finding import Text
from firstlight.errors import Cause

_CUDA_LIBRARY = (
    r"lib(?:cudart|cublas|cudnn|nvrtc|cusparse|cusolver|cufft|curand|cupti|cufile|nccl|nvJitLink|nvshmem|nvTools)"
)
_CUDA_SYMBOL = (
    r"symbol:? _*(?:p?nccl|nvJitLink|cublas|cudnn|cusparse|cusolver|nvrtc|nvshmem|cupti|cuda[A-Z])|version lib(?:cu|nv)"
)
_TORCH_SYMBOL = r"symbol:? (?:_Z\w{0,80}?(?:3c10|2at|5torch|6caffe2)|aoti_torch|torch_|c10::|at::)"
_FRESH = fix(
    "Install into a fresh environment, and let {engine} choose its own dependencies: `pip install {requirement}`.",
    "在全新环境中安装，让 {engine} 自行选择依赖：`pip install {requirement}`。",
)
_LIBRARIES = (
    r"transformers|tokenizers?\b|huggingface_hub|torch(?:vision|ao|audio)?\b|triton|numpy|pydantic|flashinfer|xgrammar"
    r"|outlines|mistral_common|compressed_tensors|vllm(?!')|sglang|sgl_kernel|fastapi|openai|typing_extensions|protobuf"
    r"|cutlass|flash_attn|pynvml|ray\b|starlette|llguidance"
)
_MISSING_TOOL = (
    r"(?:directory|denied): '(?:[\w./-]{0,200}[/-])?(?:ninja|nvcc|gcc|g\+\+|cc|c\+\+|clang)'"
    r"|\b(?:ninja|nvcc|gcc|g\+\+|c\+\+|cicc): (?:command not|not found|No such)"
    r"|fatal error: (?:cu\w+|nv\w+|std\w+|assert|crt/\w+)\.h"
)

ENTRIES = (
    Entry(
        Cause.CUDA_RUNTIME_MISSING,
        Text(
            "A compiled package needs a CUDA library that this environment does not have.",
            "某个已编译的包需要的 CUDA 库在当前环境中不存在。",
        ),
        details=(fix("It asks for {library}.", "缺少的是 {library}。"),),
        signs=(
            proof(
                "cannot open shared object file",
                "not found in the system path",
                "Could not load library",
                line=_CUDA_LIBRARY,
            ),
            proof("cannot find -lcudart", "Unable to load any of {libcudnn", "failed to open libnvrtc"),
        ),
        captures=(
            rf"(?P<library>{_CUDA_LIBRARY}[\w-]*\.so[.\d]*)",
            r"lib(?:cudart|nvrtc|cublas(?:Lt)?)\.so\.(?P<major>1\d)",
        ),
        explains=(Cause.DRIVER_NOT_VISIBLE, Cause.PACKAGE_VERSION_CONFLICT),
        fixes=(
            fix(
                "This GPU needs CUDA 13, and the binary is for CUDA {major}: "
                "install cu130 builds of both {engine} and PyTorch, compiled for 11.0 (vLLM 0.20.0 or later). "
                "Adding a CUDA {major} runtime would not give it kernels for this GPU.",
                "这块 GPU 需要 CUDA 13，而该二进制文件是为 CUDA {major} 构建的："
                "请安装为 11.0 编译的 cu130 版 {engine} 和 PyTorch（vLLM 0.20.0 及以上）。"
                "补装 CUDA {major} 运行时并不会带来适用于该 GPU 的内核。",
                lambda v: v.version("capability") == (11, 0) and v.below("major", 13),
            ),
            fix(
                "The binary was built for CUDA {major}; compare `torch.version.cuda`. "
                "Install {engine} and PyTorch built for the same CUDA major version. "
                "`--torch-backend` chooses only PyTorch's.",
                "该二进制文件是为 CUDA {major} 构建的，请对照 `torch.version.cuda`。"
                "{engine} 和 PyTorch 的 CUDA 主版本必须一致。`--torch-backend` 只决定 PyTorch 的版本。",
            ),
            fix(
                "Reinstall PyTorch's CUDA build with its nvidia-* dependencies, which carry these libraries.",
                "重新安装 CUDA 版 PyTorch 及其 nvidia-* 依赖，这些库由它们提供。",
                lambda v: "major" not in v,
            ),
            fix(
                "`firstlight doctor --python PATH` lists what each extension needs. "
                "Never link one major version of a library under another's name.",
                "`firstlight doctor --python PATH` 会列出每个扩展需要的库。"
                "切勿把某个主版本的库链接成另一个主版本的名字。",
            ),
        ),
        source="vllm-project/vllm#43435 and #44335",
    ),
    Entry(
        Cause.CUDA_LIBRARY_CONFLICT,
        Text("CUDA libraries of different versions were loaded together.", "同时加载了不同版本的 CUDA 库。"),
        signs=(
            proof("undefined symbol", "not defined in file * with link time reference", line=_CUDA_SYMBOL),
            proof(
                "cuDNN version incompatibility",
                "CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH",
                "version `libcu * not found",
                "version `libnv * not found",
            ),
        ),
        explains=(Cause.DRIVER_NOT_VISIBLE, Cause.NCCL_COMMUNICATION),
        fixes=(
            fix(
                "Start without LD_LIBRARY_PATH and LD_PRELOAD, so that PyTorch loads the libraries that it came with.",
                "去掉 LD_LIBRARY_PATH 和 LD_PRELOAD 再启动，让 PyTorch 加载自带的库。",
                change={"LD_LIBRARY_PATH": "", "LD_PRELOAD": ""},
            ),
            fix(
                "Run `pip check`, and look for nvidia-* packages of both CUDA 12 and 13.",
                "运行 `pip check`，并检查是否同时装有 CUDA 12 和 13 的 nvidia-* 包。",
            ),
            _FRESH,
        ),
        source="the search order in ld.so(8); the nvidia-* pins in PyTorch's wheel metadata",
    ),
    Entry(
        Cause.TORCH_ABI_MISMATCH,
        Text(
            "An extension was compiled against another PyTorch than the installed one.",
            "某个扩展编译时所用的 PyTorch 与当前安装的不一致。",
        ),
        details=(fix("The extension is in {extension}.", "该扩展属于 {extension}。"),),
        signs=(
            proof("undefined symbol", line=_TORCH_SYMBOL),
            proof("Symbol not found: __ZN", line="c10|2at|5torch"),
            symptom(
                "operator torchvision::nms does not exist",
                "compiled with different CUDA * versions",
                "libtorch_cuda.so: cannot open",
                "libc10_cuda.so: cannot open",
                "libtorch_cuda_cu.so: cannot open",
            ),
        ),
        captures=(r"-packages/(?P<extension>\w+)[\w/.-]{0,200}\.so: undefined",),
        explains=(Cause.DRIVER_NOT_VISIBLE, Cause.PACKAGE_VERSION_CONFLICT),
        fixes=(
            fix(
                "Put back the PyTorch that vLLM {vllm} was compiled against: torch=={pinned_torch}.",
                "装回 vLLM {vllm} 编译时所用的 PyTorch：torch=={pinned_torch}。",
                lambda v: v.get("extension", "vllm") == "vllm" and v.version("torch") != v.version("pinned_torch"),
            ),
            fix(
                "Install the build of {extension} that is made for the installed PyTorch, "
                "or rebuild it with `--no-build-isolation --no-cache-dir`.",
                "安装与当前 PyTorch 配套的 {extension}，或用 `--no-build-isolation --no-cache-dir` 重新编译它。",
                lambda v: v.get("extension") not in ("vllm", "torch"),
            ),
            _FRESH,
        ),
        source="vLLM's installation guide, and the torch pin in each wheel's metadata",
    ),
    Entry(
        Cause.SYSTEM_LIBRARY_TOO_OLD,
        Text(
            "The system's C or C++ library is older than a binary needs.",
            "系统的 C/C++ 运行库低于某个二进制文件的要求。",
        ),
        details=(fix("It needs {symbol_version}.", "需要 {symbol_version}。"),),
        signs=(proof("GLIBC_ * not found", "GLIBCXX_ * not found", "CXXABI_ * not found"),),
        captures=(r"(?P<symbol_version>(?:GLIBC|GLIBCXX|CXXABI)_[\d.]+)",),
        explains=(Cause.DRIVER_NOT_VISIBLE, Cause.PACKAGE_VERSION_CONFLICT),
        fixes=(
            fix(
                "Install a newer libstdc++. In a conda environment: `conda install -c conda-forge libstdcxx-ng`.",
                "安装更新的 libstdc++。在 conda 环境中：`conda install -c conda-forge libstdcxx-ng`。",
                lambda v: v.shows("CXX"),
            ),
            fix(
                "Run in a container of a newer distribution, or build the package from source on this system. "
                "Do not replace the system's glibc by hand.",
                "在较新发行版的容器中运行，或在本系统上从源码编译该包。不要手动替换系统的 glibc。",
            ),
        ),
        source="PEP 600 (manylinux); libstdc++'s ABI policy",
    ),
    Entry(
        Cause.COMPILER_MISSING,
        Text(
            "Kernels are compiled at start-up, and a build tool or header is missing.",
            "启动时需要编译内核，但缺少编译工具或头文件。",
        ),
        signs=(
            proof(
                "Python.h: No such file",
                "'Python.h' file not found",
                "Failed to find C compiler",
                "No working C++ compiler",
                "InvalidCxxCompiler",
                "Could not find nvcc",
                "Ninja is required",
                "CUDA_HOME environment variable is not set",
                "Could not find CUDA installation",
                "cannot execute 'cc1",
                "cannot execute 'as'",
                "error trying to exec 'cc1",
                "Cannot find ptxas",
                "nvcc not found",
                "CUDA_HOME * not found",
                "Failed to find C++ compiler",
            ),
            proof(
                "No such file or directory",
                "not found",
                "Permission denied",
                line=_MISSING_TOOL,
            ),
            symptom("CalledProcessError * gcc", "CalledProcessError * /cc'", line=r"-l:libcuda\.so\.1"),
        ),
        fixes=(
            fix(
                "Install Python's headers: `sudo apt install python{python}-dev` (RHEL: python{python}-devel).",
                "安装 Python 头文件：`sudo apt install python{python}-dev`（RHEL 为 python{python}-devel）。",
                lambda v: v.shows(r"Python\.h|-l:libcuda"),
            ),
            fix(
                "Install the headers of the Python that runs the engine: `sudo apt install python3-dev` (RHEL: "
                "python3-devel).",
                "安装运行引擎的 Python 的头文件：`sudo apt install python3-dev`（RHEL 为 python3-devel）。",
                lambda v: v.shows(r"Python\.h") and "python" not in v,
            ),
            fix(
                "Run `pip install ninja`, and put the environment's bin directory on PATH.",
                "运行 `pip install ninja`，并把该环境的 bin 目录加入 PATH。",
                lambda v: v.shows("'ninja'|ninja: (not|command)|Ninja is"),
            ),
            fix(
                "Install NVIDIA's CUDA toolkit of PyTorch's CUDA version (or use a `devel` image), "
                "and set CUDA_HOME to it.",
                "安装与 PyTorch 的 CUDA 版本一致的 NVIDIA 工具包（或使用 `devel` 镜像），并设置 CUDA_HOME。",
                lambda v: v.shows(r"nvcc|cicc|CUDA_HOME|CUDA installation|error: (cu|nv)|find ptxas"),
            ),
            fix(
                "Make sure that a C and C++ compiler is on PATH (`sudo apt install build-essential`), "
                "or named by CC and CXX.",
                "确认 PATH 中有 C/C++ 编译器（`sudo apt install build-essential`），或用 CC 和 CXX 指定。",
            ),
        ),
        source="Triton's `runtime/build.py`; FlashInfer's `jit/cpp_ext.py`",
    ),
    Entry(
        Cause.PACKAGE_VERSION_CONFLICT,
        Text("Installed Python packages have versions that do not work together.", "已安装的 Python 包版本互不兼容。"),
        signs=(
            symptom(
                "Invalid type of HuggingFace config",
                "requires version * but * is installed",
                "Please install * >=",
                "is required, but found version",
            ),
            Sign(("Config' object has no attribute",), Weight.GUESS),
            proof(
                "is already used by a Transformers config",
                "has no attribute all_special_tokens_extended",
                "numpy.dtype size changed",
                "numpy.core.multiarray failed to import",
                "is required for a normal functioning of this module",
                "Numba needs NumPy",
                "Descriptors cannot * be created directly",
                "flashinfer * version * does not match",
                "is installed with version * less than the minimum",
                "No module named 'numpy.lib.function_base'",
                "Detected incompatible Protobuf",
                "Detected mismatched Protobuf",
            ),
            symptom(
                "A module that was compiled using NumPy 1",
                "did not match any variant of untagged enum",
                "Numpy is not available",
                "`rope_scaling` must be a dictionary with two fields",
                "requires transformers>=",
                "Please upgrade transformers",
            ),
            symptom(
                "cannot import name",
                "AttributeError: module * has no attribute",
                line=_LIBRARIES,
                unless="circular import|partially initialized|unknown location",
            ),
            symptom("No module named", line=rf"named '(?:{_LIBRARIES})\.(?!_)\w"),
            symptom(
                "AttributeError * has no attribute",
                line=r"(?:Tokenizer\w*|Processor\w*|tokenizer)'? (?:object )?has no",
            ),
            Sign(
                ("got an unexpected keyword argument",),
                Weight.GUESS,
                tip=_LIBRARIES,
                unless="EngineArgs|ServerArgs|SamplingParams",
            ),
        ),
        fixes=(
            fix(
                "This {engine} predates Transformers 5: `pip install 'transformers<5'`.",
                "当前 {engine} 早于 Transformers 5：`pip install 'transformers<5'`。",
                lambda v: v.shows("all_special_tokens_extended"),
            ),
            fix(
                "Upgrade vLLM to 0.10.0 or later, or `pip install 'transformers<4.54'`.",
                "把 vLLM 升级到 0.10.0 或更高版本，或 `pip install 'transformers<4.54'`。",
                lambda v: v.shows("aimv2"),
            ),
            fix(
                "Run `pip check`, and install the versions that it asks for.", "运行 `pip check`，并安装它要求的版本。"
            ),
            _FRESH,
        ),
        source="vLLM's `requirements/common.txt`",
    ),
)
