"""GPU, host and shared memory."""

from firstlight.doctor.catalogue.entry import Entry, Sign, Weight, fix, proof, symptom
from firstlight.doctor.finding import Text
from firstlight.errors import Cause

_SMALLER = fix(
    "Use a quantized or smaller checkpoint, or more GPUs with --tensor-parallel-size.",
    "换用量化或更小的模型，或用 --tensor-parallel-size 使用更多 GPU。",
)

ENTRIES = (
    Entry(
        Cause.KV_CACHE_TOO_SMALL,
        Text(
            "After the weights, too little memory is left to cache one request of full length.",
            "加载权重后，剩余内存不足以缓存一个最大长度的请求。",
        ),
        details=(fix("There is room for {fits} tokens.", "目前只能容纳 {fits} 个 token。"),),
        signs=(
            proof(
                "larger than the maximum number of tokens that can be stored",
                "KV cache is needed, which is larger than",
                "To serve at least one request with",
                "No available memory for the cache blocks",
                "Not enough memory. Please try to increase",
                "exceeds available Mamba cache blocks",
                "leave no GPU memory for the KV cache",
            ),
        ),
        captures=(
            r"(?:stored in KV cache \(|maximum model length is )(?P<fits>[1-9]\d*)",
            r"Mamba cache blocks \((?P<sequences>\d+)",
            r"mem_fraction_static=(?P<gpu_memory_utilization>[\d.]*\d)",
        ),
        fixes=(
            fix(
                "Set --max-model-len {fits} or less.",
                "设置 --max-model-len {fits} 或更小。",
                change={"--max-model-len": "{fits}"},
            ),
            fix(
                "Set --max-num-seqs {sequences} or less.",
                "设置 --max-num-seqs {sequences} 或更小。",
                change={"--max-num-seqs": "{sequences}"},
            ),
            fix(
                "If nothing else uses the GPU, raise --gpu-memory-utilization to {higher_share}.",
                "如果没有其他进程使用该 GPU，把 --gpu-memory-utilization 提高到 {higher_share}。",
                change={"--gpu-memory-utilization": "{higher_share}"},
            ),
            fix(
                "On a CPU, raise VLLM_CPU_KVCACHE_SPACE.",
                "在 CPU 上，请调大 VLLM_CPU_KVCACHE_SPACE。",
                lambda v: v.shows("KVCACHE_SPACE"),
            ),
            fix(
                "Lower --max-model-len and --max-num-seqs, or raise --gpu-memory-utilization.",
                "调低 --max-model-len 和 --max-num-seqs，或调高 --gpu-memory-utilization。",
                lambda v: "fits" not in v,
            ),
            _SMALLER,
        ),
        source="vLLM's `v1/core/kv_cache_utils.py`",
    ),
    Entry(
        Cause.GPU_OUT_OF_MEMORY,
        Text("The GPU ran out of memory.", "GPU 显存不足。"),
        details=(fix("An allocation of {wanted} failed.", "申请 {wanted} 时失败。"),),
        signs=(
            proof(
                "CUDA out of memory",
                "HIP out of memory",
                "XPU out of memory",
                "NPU out of memory",
                "torch.OutOfMemoryError",
                "torch.cuda.OutOfMemoryError",
                "CUDA error: out of memory",
                "CUDA_ERROR_OUT_OF_MEMORY",
                "cudaErrorMemoryAllocation",
                "Cuda failure * out of memory",
                "[CUDA]: out of memory",
                "not enough GPU memory",
                "Cuda error * 'out of memory'",
            ),
            symptom(
                "CUBLAS_STATUS_ALLOC_FAILED", "cudaMalloc failed", "Error 2: out of memory", "Failed to CUDA calloc"
            ),
        ),
        captures=(r"Tried to allocate (?P<wanted>[\d.]+ \w+)", r"with (?P<sequences>\d+) dummy requests"),
        explains=(Cause.NCCL_COMMUNICATION,),
        fixes=(
            fix(
                "Lower --max-num-seqs: the warm-up ran {sequences} requests at once.",
                "调低 --max-num-seqs：预热时同时运行了 {sequences} 个请求。",
                lambda v: v.number("sequences") > 32,
                {"--max-num-seqs": "32"},
            ),
            fix(
                "Check with `nvidia-smi` that no other process holds memory on this GPU.",
                "用 `nvidia-smi` 确认没有其他进程占用这块 GPU 的显存。",
            ),
            fix(
                "Capturing CUDA graphs needs extra memory: try --enforce-eager.",
                "捕获 CUDA graph 需要额外显存：可尝试 --enforce-eager。",
                lambda v: v.shows("capture"),
                {"--enforce-eager": ""},
            ),
            fix(
                "Leave more room for activations: lower --gpu-memory-utilization, --max-num-seqs or --max-model-len.",
                "为激活值留出更多空间：调低 --gpu-memory-utilization、--max-num-seqs 或 --max-model-len。",
                lambda v: not v.shows("load_model|create_weights"),
            ),
            _SMALLER,
        ),
        source='vLLM\'s guide "Conserving Memory"',
    ),
    Entry(
        Cause.GPU_MEMORY_IN_USE,
        Text("Another process holds GPU memory that the engine asked for.", "其他进程占用了引擎所需的显存。"),
        details=(fix("{free} of {total} GiB are free.", "共 {total} GiB，空闲 {free} GiB。"),),
        signs=(
            proof(
                "Free memory on device * is less than desired",
                "less than desired GPU memory utilization",
                "memory capacity is unbalanced",
                "Error in memory profiling",
            ),
            symptom("busy or unavailable"),
        ),
        captures=(r"\((?P<free>[\d.]+)/(?P<total>[\d.]+) GiB\)",),
        fixes=(
            fix(
                "Find the process with `nvidia-smi` (often a worker of an earlier start) and stop it if it is yours, "
                "or choose a free GPU with CUDA_VISIBLE_DEVICES.",
                "用 `nvidia-smi` 找到该进程（常是上次启动遗留的 worker），若是你自己的就结束它；"
                "或用 CUDA_VISIBLE_DEVICES 选择空闲的 GPU。",
            ),
            fix(
                "Or ask only for what is free: --gpu-memory-utilization {free_share}.",
                "或者只申请空闲的部分：--gpu-memory-utilization {free_share}。",
                change={"--gpu-memory-utilization": "{free_share}"},
            ),
        ),
        source="vLLM's `v1/worker/utils.py`",
    ),
    Entry(
        Cause.HOST_OUT_OF_MEMORY,
        Text("The host, or the container's limit, ran out of RAM.", "主机内存（或容器的内存上限）不足。"),
        signs=(
            proof("Too large swap space", "Not enough host memory available"),
            proof(
                "unable to mmap * Cannot allocate memory",
                "[Errno 12] Cannot allocate memory",
                "Cannot allocate memory (os error 12)",
                "DefaultCPUAllocator",
                "OOMKilled",
                "Out of memory: Killed process",
                "oom-kill",
                "oom_kill",
                "killed by the OOM killer",
                "ray.exceptions.OutOfMemoryError",
                "node running low on memory",
                "killed due to memory pressure",
                "RayOutOfMemoryError",
                "Available memory on node * is less than",
                "paging file is too small",
                "Killed signal terminated program",
                unless=r"OOMKilled\W{1,4}false|oom_kill\w* 0",
            ),
            symptom("std::bad_alloc", "MemoryError", "_ArrayMemoryError", unless="OutOfMemoryError"),
            Sign(("Killed",), Weight.SYMPTOM, line=r"^Killed(?:$|  )|\d +Killed\b", secondary=True),
            symptom("Failed core proc", line=r": -9[,}]"),
            Sign(
                (
                    "Signals.SIGKILL",
                    "signal SIGKILL",
                    "exit code: -9",
                    "exit code -9",
                    "exit code 137",
                    "exited with code 137",
                    "Exited (137)",
                ),
                Weight.GUESS,
            ),
        ),
        explains=(Cause.NCCL_COMMUNICATION,),
        fixes=(
            fix(
                "A kill does not say who sent it: confirm with `dmesg | grep -i oom`, "
                "or the container's OOMKilled state.",
                "进程被杀并不能说明是谁杀的：请用 `dmesg | grep -i oom` 或容器的 OOMKilled 状态确认。",
                lambda v: not v.shows("(?i)memory|oom|alloc"),
            ),
            fix(
                "Raise the memory limit of the container, job or WSL, or free RAM (`free -h`).",
                "提高容器、作业或 WSL 的内存上限，或释放内存（`free -h`）。",
            ),
            fix(
                "Lower what is kept in RAM: --swap-space, --cpu-offload-gb, VLLM_CPU_KVCACHE_SPACE, "
                "and MAX_JOBS for compiles. Or use a smaller checkpoint.",
                "减少内存占用：--swap-space、--cpu-offload-gb、VLLM_CPU_KVCACHE_SPACE，以及编译时的 MAX_JOBS。"
                "或换用更小的模型。",
            ),
        ),
        source="Ray's guide to out-of-memory prevention; Linux's cgroup documentation",
    ),
    Entry(
        Cause.SHARED_MEMORY_TOO_SMALL,
        Text("/dev/shm is too small for the workers to talk through.", "/dev/shm 太小，worker 之间无法通信。"),
        signs=(
            proof(
                "Error while creating shared memory segment",
                "Insufficient space in /dev/shm",
                "failed to extend /dev/shm",
                "insufficient shared memory (shm)",
                "unable to write to file </torch_",
                "unable to allocate shared memory",
                "exceeds /dev/shm size",
                "posix_fallocate failed",
            ),
            proof("No space left on device", stack=r"/dev/shm|shared_memory|shm_|SemLock|synchronize\.py"),
            symptom("Bus error", "Signals.SIGBUS", "signal SIGBUS"),
        ),
        explains=(Cause.NCCL_COMMUNICATION,),
        fixes=(
            fix(
                "Start the container with `--ipc=host` or `--shm-size=16g`.",
                "启动容器时加上 `--ipc=host` 或 `--shm-size=16g`。",
                lambda v: v.shows("(docker|podman) run"),
                {"--ipc=host": ""},
            ),
            fix(
                "Check `df -h /dev/shm`. Docker gives 64 MB unless started with `--shm-size=16g` or `--ipc=host`. "
                "In Kubernetes, mount an emptyDir with `medium: Memory` there.",
                "检查 `df -h /dev/shm`。Docker 默认只有 64 MB，需用 `--shm-size=16g` 或 `--ipc=host` 启动。"
                "在 Kubernetes 中，请在该路径挂载 `medium: Memory` 的 emptyDir。",
            ),
        ),
        source="NCCL's troubleshooting guide; vLLM's Docker guide",
    ),
)
