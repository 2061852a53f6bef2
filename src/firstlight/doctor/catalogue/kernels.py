"""Compiled code that does not fit the GPU or the CPU."""

from firstlight.doctor.catalogue.entry import Entry, Sign, Weight, fix, omen, proof, symptom
from firstlight.doctor.finding import Text
from firstlight.errors import Cause

_NO_IMAGE = ("no kernel image is available", "cudaErrorNoKernelImageForDevice", "CUDA_ERROR_NO_BINARY_FOR_GPU")
_FP8 = r"(?i)fp8|f8f8|float8|e4m3"
_EXTENSION = r"_custom_ops|torch\.ops\.|flash_?attn|flashinfer|xformers|sgl_kernel|bitsandbytes|marlin|FlashAttention"
_PLAIN_TORCH = (
    r"torch\.(zeros|ones|full|arange|empty|rand|tensor)|\.(fill|zero)_\(|torch/utils/_device"
    r"|in (__init__|set_device|init_device|_compute_inv_freq)"
)
_CUTLASS = ("Error Internal", "cutlass::Status::kSuccess", "cutlass cannot initialize", "cutlass cannot run")
_GPU = fix("The GPU has compute capability {capability}.", "该 GPU 的计算能力为 {capability}。")

ENTRIES = (
    Entry(
        Cause.TORCH_ARCH_UNSUPPORTED,
        Text("This PyTorch build has no code for the GPU.", "当前 PyTorch 版本没有为这块 GPU 编译内核。"),
        details=(_GPU,),
        signs=(
            omen(
                "is not compatible with the current PyTorch installation",
                "PyTorch no longer supports this GPU",
                "Found GPU * which is of compute capability (CC)",
            ),
            symptom(
                *_NO_IMAGE,
                tip=_PLAIN_TORCH,
                unless=rf"in forward|profile_run|process_weights|{_EXTENSION}",
            ),
        ),
        explains=(Cause.KERNEL_ARCH_UNSUPPORTED, Cause.NCCL_COMMUNICATION),
        fixes=(
            fix(
                "In a fresh environment, install PyTorch {first_torch} or later built for {torch_build}, "
                "together with a {engine} compiled against it. Do not upgrade torch alone under a compiled {engine}.",
                "在新环境中安装 {first_torch} 或更高版本的 PyTorch（{torch_build} 构建），以及与之配套编译的 {engine}。"
                "不要在已编译的 {engine} 下单独升级 torch。",
            ),
            fix(
                "Thor needs CUDA 13 builds for aarch64, and a vLLM compiled for 11.0: release 0.20.0 or later, "
                "an image made for Thor, or a source build with TORCH_CUDA_ARCH_LIST=11.0.",
                "Thor 需要 aarch64 的 CUDA 13 构建，以及为 11.0 编译的 vLLM：0.20.0 及以上版本、Thor 专用镜像，"
                "或用 TORCH_CUDA_ARCH_LIST=11.0 从源码编译。",
                lambda v: v.version("capability") == (11, 0),
            ),
            fix(
                "If Triton then rejects the GPU, set TRITON_PTXAS_PATH and TRITON_PTXAS_BLACKWELL_PATH to CUDA 13's "
                "ptxas.",
                "如果随后 Triton 不识别该 GPU，把 TRITON_PTXAS_PATH 和 TRITON_PTXAS_BLACKWELL_PATH 都指向 CUDA 13 的 "
                "ptxas。",
                lambda v: v.version("capability") in ((10, 3), (11, 0), (12, 1)),
            ),
            fix(
                "Below capability 7.5, use a cu126 build of PyTorch with an older {engine} that still supports the GPU "
                "(vLLM 0.6 takes 7.0). CUDA 13 has dropped it.",
                "计算能力低于 7.5 时，请使用 cu126 构建的 PyTorch 和仍支持该 GPU 的旧版 {engine}（vLLM 0.6 支持 7.0）。"
                "CUDA 13 已不再支持它。",
                lambda v: v.below("capability", 7, 5),
            ),
            fix(
                "Choose a matching pair of PyTorch and {engine} whose `torch.cuda.get_arch_list()` covers the GPU. "
                "`firstlight doctor --python PATH` checks an environment.",
                "选择配套的 PyTorch 和 {engine}，其 `torch.cuda.get_arch_list()` 须包含该 GPU。"
                "可用 `firstlight doctor --python PATH` 检查环境。",
            ),
        ),
        source="PyTorch's `torch/cuda/__init__.py` and `RELEASE.md`; vllm-project/vllm#39233",
    ),
    Entry(
        Cause.KERNEL_ARCH_UNSUPPORTED,
        Text("A compiled extension has no kernel for this GPU.", "某个已编译的扩展没有适用于这块 GPU 的内核。"),
        details=(_GPU,),
        signs=(
            symptom("AssertionError", tip=r"assert .{0,40}(?:fa_version_supported|capability)"),
            symptom(
                "CUDA error * hopper/flash_fwd_launch_template",
                "No operator found for `memory_efficient_attention",
                "is not supported with Compute Capability",
                "is only supported on * capability",
                "requires compute capability",
                "only supported on Hopper",
                "only supported on Blackwell",
                "Sinks are only supported in FlashAttention 3",
                "CUDA error: named symbol not found",
                unless="Bfloat16",
            ),
            proof(*_NO_IMAGE, tip=_EXTENSION),
            symptom(*_NO_IMAGE, stack=r"in forward|profile_run|process_weights|\.cu\b"),
            Sign((*_NO_IMAGE, "CUDA error: invalid device function"), Weight.GUESS),
            proof(
                "No compiled * for * capability",
                "FlashAttention only supports Ampere",
                "FlashAttention * only supported on * capability",
                "FlashInfer requires * sm",
                "only supports sm75 and above",
                "Unsupported CUDA architecture",
                "No supported CUDA architectures found",
                "requires device with capability",
                "Int8 not supported * SM",
                "No implemented * for * compute capability",
                "was built for sm * but",
                "Arch conditional MMA instruction",
                "is not supported on sm * architecture",
                "Feature * requires .target sm_",
            ),
            symptom(
                "Unsupported FA version",
                "Unsupported architecture",
                "compute capability not supported",
                "Unsupported GPU architecture",
                "Unsupported compute capability",
                unless=r"ForCausalLM|[Mm]odel arch",
            ),
            symptom(*_CUTLASS),
        ),
        fixes=(
            fix(
                "Install a {engine} build for CUDA {first_cuda} or later whose kernels cover capability {capability}.",
                "安装 CUDA {first_cuda} 或更高版本构建、且内核覆盖计算能力 {capability} 的 {engine}。",
            ),
            fix(
                "Choose the Triton attention back end, which compiles for the GPU: "
                "--attention-backend TRITON_ATTN (SGLang: triton; older vLLM: VLLM_ATTENTION_BACKEND).",
                "改用会针对本机 GPU 编译的 Triton 注意力后端：--attention-backend TRITON_ATTN（SGLang 为 triton；"
                "旧版 vLLM 用 VLLM_ATTENTION_BACKEND）。",
                lambda v: v.shows(r"(?i)flash.?(attn|attention|infer)|xformers"),
            ),
            fix(
                "Use a checkpoint in another format, such as BF16, which does not call this kernel.",
                "换用不调用该内核的权重格式，例如 BF16。",
                lambda v: v.shows("quantization|cutlass|marlin"),
            ),
            fix(
                "Build the extension from source with TORCH_CUDA_ARCH_LIST={capability}.",
                "用 TORCH_CUDA_ARCH_LIST={capability} 从源码编译该扩展。",
            ),
            fix(
                "Run `firstlight doctor --python PATH` to rule PyTorch itself out, "
                "and start with CUDA_LAUNCH_BLOCKING=1 so that the traceback names the extension to replace.",
                "运行 `firstlight doctor --python PATH` 排除 PyTorch 本身的问题，并设置 CUDA_LAUNCH_BLOCKING=1 启动，"
                "让回溯指出需要更换的扩展。",
            ),
        ),
        source="NVIDIA's Blackwell compatibility guide; vLLM's `scaled_mm_entry.cu`",
    ),
    Entry(
        Cause.FP8_KERNEL_UNSUPPORTED,
        Text(
            "The engine chose an FP8 kernel that this build cannot run on this GPU.",
            "引擎选择的 FP8 内核在当前构建和这块 GPU 上无法运行。",
        ),
        details=(
            _GPU,
            fix(
                "A build for CUDA {cuda} has no Hopper FP8 kernel, and calls the int8 one in its place.",
                "CUDA {cuda} 构建不含 Hopper 的 FP8 内核，因而误调用了 int8 内核。",
                lambda v: v.below("cuda", 12) and v.shows("kInt8"),
            ),
        ),
        signs=(
            proof(
                *_CUTLASS,
                "No compiled * for * capability",
                "No implemented * for * compute capability",
                "CUBLAS_STATUS_NOT_SUPPORTED",
                "Unsupported architecture",
                stack=_FP8,
                line=".",
            ),
            proof(*_NO_IMAGE, stack=_FP8, tip=r"scaled_mm|fp8_quant|quant_fp8"),
            symptom(*_CUTLASS, tip="scaled_mm", unless="int8"),
            proof(
                "Expected a.dtype() == torch::kInt8",
                "fp8e4nv * not supported",
                "torch._scaled_mm is only supported on",
                "Conversion from/to f8e4m3nv is only supported",
                "FP8 * is not supported on * capability",
                "FP8 * requires * capability",
                "does not support fp8 kv",
                "e4m3 * requires .target",
                "Failed to find a kernel that can implement the ScaledMM",
                "CutlassBlockFP8 * not supported",
                "fp8 * only supported on * sm",
            ),
        ),
        fixes=(
            fix(
                "Install vLLM and PyTorch built for CUDA 12 (driver 525 or later) in a fresh environment. "
                "The wheel's CUDA matters, not the installed toolkit's.",
                "在新环境中安装 CUDA 12 构建的 vLLM 和 PyTorch（驱动 525 及以上）。起作用的是 wheel 的 CUDA 版本，"
                "而不是系统里的工具包。",
                lambda v: v.shows("kInt8") or v.below("cuda", 12),
            ),
            fix(
                "Upgrade vLLM from {vllm} to 0.5.4 or later, which checks for the kernel before it uses it for "
                "fbgemm_fp8.",
                "把 vLLM 从 {vllm} 升级到 0.5.4 或更高版本，它会先检查内核是否可用再用于 fbgemm_fp8。",
                lambda v: v.below("vllm", 0, 5, 4),
            ),
            fix(
                "Upgrade vLLM to 0.10.1 or later, with the PyTorch that it pins: "
                "it adds block FP8 for capability 12.0. The GPU supports FP8 and needs no replacing.",
                "把 vLLM 升级到 0.10.1 或更高版本（连同它指定的 PyTorch）：该版本为计算能力 12.0 增加了分块 FP8 内核。"
                "这块 GPU 支持 FP8，无需更换。",
                lambda v: (
                    v.version("capability") == (12, 0) and v["engine"] == "vLLM" and v.version("vllm") < (0, 10, 1)
                ),
            ),
            fix(
                "Until then, try the Marlin kernel with VLLM_TEST_FORCE_FP8_MARLIN=1 (untested).",
                "在此之前，可尝试用 VLLM_TEST_FORCE_FP8_MARLIN=1 改走 Marlin 内核（未经验证）。",
                lambda v: v.below("vllm", 0, 10, 1) and v.shows("block_fp8"),
                {"VLLM_TEST_FORCE_FP8_MARLIN": "1"},
            ),
            fix(
                "On a current vLLM, pass the CUTLASS kernel over with "
                "VLLM_DISABLED_KERNELS=CutlassFp8BlockScaledMMKernel.",
                "在新版 vLLM 中，用 VLLM_DISABLED_KERNELS=CutlassFp8BlockScaledMMKernel 跳过 CUTLASS 内核。",
                lambda v: (
                    v["engine"] == "vLLM" and not v.below("vllm", 0, 16) and v.shows("(?i)block") and v.shows("cutlass")
                ),
                {"VLLM_DISABLED_KERNELS": "CutlassFp8BlockScaledMMKernel"},
            ),
            fix(
                "GPUs below capability 8.9 have no FP8 arithmetic: leave --kv-cache-dtype at auto, "
                "and prefer AWQ or GPTQ weights.",
                "计算能力低于 8.9 的 GPU 不支持 FP8 运算：--kv-cache-dtype 保持 auto，并优先使用 AWQ 或 GPTQ 权重。",
                lambda v: v.below("capability", 8, 9) or v.shows("e4nv|e4m3nv"),
            ),
            fix(
                "Use the model's BF16 checkpoint, if it fits in memory: it needs no FP8 kernel.",
                "如果显存足够，改用该模型的 BF16 权重：它不需要 FP8 内核。",
            ),
        ),
        source="vllm-project/vllm#22131, #6871 and #43367",
    ),
    Entry(
        Cause.PTXAS_TOO_OLD,
        Text(
            "The CUDA assembler that compiles kernels at run time is older than the GPU.",
            "运行时编译内核所用的 CUDA 汇编器（ptxas）比这块 GPU 旧。",
        ),
        details=(_GPU,),
        signs=(
            proof(
                "ptxas * fatal * is not defined for",
                "is not defined for option 'gpu-name'",
                "Unsupported .version * current version is",
                "does not support .target",
                "nvcc fatal * Unsupported gpu architecture",
                "is not a recognized processor for this target",
                "Triton only support CUDA 10.0 or higher",
            ),
            symptom(
                "ptxas * --gpu-name",
                line=r"gpu-name[=', ]{1,4}sm_1\d\d",
                stack="non-zero exit|error code|Repro command",
            ),
        ),
        fixes=(
            fix(
                "Install a CUDA toolkit of {first_cuda} or later: the first that knows capability {capability}.",
                "安装 {first_cuda} 或更高版本的 CUDA 工具包：从该版本起才支持计算能力 {capability}。",
            ),
            fix(
                "Point CUDA_HOME and PATH at a toolkit that knows the GPU.",
                "把 CUDA_HOME 和 PATH 指向支持该 GPU 的工具包。",
                lambda v: v.shows("nvcc"),
            ),
            fix(
                "Set both TRITON_PTXAS_PATH and TRITON_PTXAS_BLACKWELL_PATH to a CUDA 13 ptxas; "
                "which one Triton reads depends on its version.",
                "把 TRITON_PTXAS_PATH 和 TRITON_PTXAS_BLACKWELL_PATH 都指向 CUDA 13 的 ptxas；"
                "Triton 读取哪一个取决于其版本。",
                lambda v: not v.shows("nvcc"),
                dict.fromkeys(("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"), "/usr/local/cuda/bin/ptxas"),
            ),
        ),
        source="Triton's `backends/nvidia/compiler.py` and `knobs.py`; vllm-project/vllm#34470",
    ),
    Entry(
        Cause.CPU_INSTRUCTION_UNSUPPORTED,
        Text("A binary uses instructions that this CPU lacks.", "某个二进制文件使用了这颗 CPU 不支持的指令。"),
        signs=(
            proof(
                "Illegal instruction",
                "Signals.SIGILL",
                "signal SIGILL",
                "status=4/ILL",
                "vLLM CPU backend requires AVX",
                unless=r"CUDA|cudaError|was encountered",
            ),
            symptom(
                "exited with code 132",
                "exit code 132",
                "exit code: 132",
                "exitcode: -4",
                "exit code: -4",
                "Exited (132)",
            ),
            symptom("Failed core proc", line=r": -4[,}]"),
        ),
        fixes=(
            fix(
                "See what the CPU has (`lscpu | grep -o 'avx[^ ]*'`), then install a build for that, "
                "or build from source on this machine. vLLM's CPU builds often assume AVX-512.",
                "先查看 CPU 支持的指令（`lscpu | grep -o 'avx[^ ]*'`），再安装对应的构建，或在本机从源码编译。"
                "vLLM 的 CPU 构建通常要求 AVX-512。",
            ),
            fix(
                "In a virtual machine, pass the host's CPU model through. "
                "Do not emulate an image made for another architecture.",
                "在虚拟机中，请直通宿主机的 CPU 型号。不要模拟运行其他架构的镜像。",
            ),
        ),
        source="vLLM's CPU installation guide",
    ),
)
