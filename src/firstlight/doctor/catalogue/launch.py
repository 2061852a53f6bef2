"""Flags, ports and processes."""

from firstlight.doctor.catalogue.entry import Entry, Sign, Weight, fix, proof, symptom
from firstlight.doctor.finding import Text
from firstlight.errors import Cause

ENTRIES = (
    Entry(
        Cause.BAD_ARGUMENT,
        Text("A flag or its value was not accepted.", "某个参数或其取值不被接受。"),
        details=(fix("The flag is {flag}.", "有问题的参数是 {flag}。"),),
        signs=(
            Sign(
                (
                    "is only supported",
                    "is not supported with",
                    "cannot be used",
                    "must be",
                    "requires",
                    "is not compatible with",
                    "invalid",
                ),
                Weight.GUESS,
                line=r"(?:Value error,|(?:Value|NotImplemented|Assertion|Type)Error:) "
                r".{0,40}(?:--[a-z]|VLLM_|`[a-z]+_\w+`)",
            ),
            proof(
                "error: unrecognized arguments",
                "error: argument ",
                "error: the following arguments are required",
                "error: ambiguous option",
                "EngineArgs * unexpected keyword argument",
                "ServerArgs * unexpected keyword argument",
                "--enable-auto-tool-choice requires",
                "invalid tool call parser",
                "invalid reasoning parser",
                "max_num_batched_tokens * is smaller than max_model_len",
                "max_num_batched_tokens * must be greater than or equal to",
                "GPU memory utilization must be less than",
                "supplied chat template * appears path-like",
                "Reasoning parser * not found",
            ),
            symptom("With `vllm serve`, you should provide the model", line="^ValueError"),
            symptom("command not found", line=r": (?:--|[–—])[a-z-]+[^:]{0,80}: command"),
            symptom(
                'exec: "-- * executable file not found',
                "Invalid value * for VLLM_",
                "Unknown attention backend",
                "Invalid attention backend",
            ),
        ),
        captures=(
            r"unrecognized arguments: (?P<surplus>--[\w-]+)",
            r"(?:arguments?:? |keyword argument ')(?P<flag>[-–—]*\w[\w-]*)",
            r"limit-mm-per-prompt: Value (?P<kind>\w+)=(?P<count>\d+) ",
        ),
        fixes=(
            fix(
                "Retype the long dashes as `--`: pasting from a web page changed them.",
                "把长破折号改回 `--`：它们是从网页粘贴时被替换的。",
                lambda v: v.shows(r" [–—]\w"),
            ),
            fix(
                "Remove {surplus}, or correct its spelling: this version does not have it.",
                "去掉 {surplus} 或改正拼写：当前版本没有这个参数。",
                change={"{surplus}": None},
            ),
            fix(
                """This flag now takes JSON: --limit-mm-per-prompt '{{"{kind}": {count}}}'.""",
                """该参数现在要求 JSON：--limit-mm-per-prompt '{{"{kind}": {count}}}'。""",
                change={"--limit-mm-per-prompt": '{{"{kind}": {count}}}'},
            ),
            fix(
                "Check the flag against the installed version's `--help`. Put JSON in single quotes, "
                "and nothing after a line's closing backslash.",
                "对照已安装版本的 `--help` 检查参数。JSON 要用单引号括起，行尾的反斜杠后不要有任何字符。",
            ),
        ),
        source="vLLM's `engine/arg_utils.py`",
    ),
    Entry(
        Cause.PORT_IN_USE,
        Text("Another process is listening on the port.", "端口已被其他进程占用。"),
        signs=(
            proof(
                "address already in use",
                "EADDRINUSE",
                "port is already allocated",
                "only one usage of each socket address",
                "[Errno 98]",
                "port * is used by a process",
                "port is used by",
                "rpc_port * is not available",
            ),
        ),
        captures=(r"(?:', |port:? |\d:)(?P<port>\d{4,5})\b",),
        explains=(Cause.NCCL_COMMUNICATION,),
        fixes=(
            fix(
                "Use another port: --port {next_port}.",
                "换一个端口：--port {next_port}。",
                lambda v: not v.shows("Dist|TCPStore|server socket|ZMQ|docker"),
                {"--port": "{next_port}"},
            ),
            fix(
                "This is a port between the workers: give each instance its own VLLM_PORT or MASTER_PORT (SGLang: "
                "--nccl-port).",
                "这是 worker 之间使用的端口：请为每个实例设置不同的 VLLM_PORT 或 MASTER_PORT（SGLang 为 --nccl-port）。"
                "",
                lambda v: v.shows("Dist|TCPStore|server socket|ZMQ"),
            ),
            fix(
                "Find the listener with `ss -ltnp`. Stop it if it is an earlier start of yours, or choose a free port.",
                "用 `ss -ltnp` 找到占用者。若是你之前启动的实例就结束它，否则换一个空闲端口。",
            ),
        ),
        source="bind(2); vLLM's `envs.py`",
    ),
    Entry(
        Cause.NOT_ENOUGH_GPUS,
        Text(
            "The parallel sizes need more GPUs than the process can see.",
            "并行配置所需的 GPU 数量超过了进程可见的数量。",
        ),
        signs=(
            proof(
                "number of required * exceeds the total number of available",
                "is larger than the number of available GPUs",
                "is greater than the number of available GPUs",
                "local rank * is out of bounds",
                "local_rank * is out of bounds",
                "must be less than or equal to the number of visible devices",
                "please set tensor_parallel_size * less than max local gpu count",
                "Cannot provide a placement group",
                "Current node has no GPU available",
                "Not enough resources to allocate",
                "Duplicate GPU detected",
            ),
            symptom(
                "invalid device ordinal",
                "device >= 0 && device < num_gpus",
                "Invalid device id",
                "No available node types can fulfill resource request",
            ),
            Sign(("number of required * exceeds the total number of available",), Weight.SYMPTOM, warning=True),
        ),
        captures=(
            r"(?:available GPUs \(|Total number of devices: |gpu count \(|visible devices \()(?P<visible>[1-9]\d*)",
        ),
        explains=(Cause.NCCL_COMMUNICATION,),
        fixes=(
            fix(
                "Set --tensor-parallel-size {visible}, the number of visible GPUs.",
                "设置 --tensor-parallel-size {visible}，即可见的 GPU 数量。",
                change={"--tensor-parallel-size": "{visible}"},
            ),
            fix(
                "Tensor, pipeline and data parallel sizes multiply. Lower them, "
                "or expose more GPUs (CUDA_VISIBLE_DEVICES, `--gpus`). Across machines, check `ray status`.",
                "张量、流水线和数据并行的规模是相乘的。请调低它们，或暴露更多 GPU（CUDA_VISIBLE_DEVICES、`--gpus`）。"
                "多机部署请检查 `ray status`。",
            ),
        ),
        source="vLLM's `config/parallel.py` and `ray_utils.py`",
    ),
    Entry(
        Cause.TENSOR_PARALLEL_INDIVISIBLE,
        Text(
            "The model's heads or weight blocks do not divide evenly among the GPUs.",
            "模型的注意力头或权重块无法在各 GPU 间均分。",
        ),
        signs=(
            symptom(
                "divisible by", line=r"Error.{0,200}divisible by.{0,30}(?:tensor.parallel|[te]p.size|world.size|TP\b)"
            ),
            proof(
                "must be divisible by tensor parallel size",
                "not aligned with the quantized weight shape",
                "is not divisible by weight quantization block",
                "size_per_partition * is not divisible by",
                "must be divisible by tp_size",
                "not divisible by tensor parallel",
            ),
            symptom("is not divisible by", line=r"Error: \d+ is not divisible by \d+"),
            symptom("AssertionError", tip=r"assert .{0,60}% .{0,20}(?:tp_size|tensor_model_parallel|world_size)"),
        ),
        captures=(r"(?P<heads>\d{1,9})\)? (?:must be|is not) divisible by (?:tensor parallel size \()?(?P<ways>\d+)",),
        fixes=(
            fix(
                "Set --tensor-parallel-size {fitting_ways}, which divides {heads}.",
                "设置 --tensor-parallel-size {fitting_ways}，它能整除 {heads}。",
                change={"--tensor-parallel-size": "{fitting_ways}"},
            ),
            fix(
                "Use a smaller --tensor-parallel-size, and --pipeline-parallel-size for the other GPUs. "
                "A mixture of experts can use expert parallelism instead.",
                "调小 --tensor-parallel-size，其余 GPU 用 --pipeline-parallel-size。MoE 模型也可改用专家并行。",
            ),
        ),
        source="vLLM's `config/model.py` and `fp8_utils.py`",
    ),
    Entry(
        Cause.NCCL_COMMUNICATION,
        Text("The workers could not talk to each other.", "各 worker 之间无法通信。"),
        signs=(
            proof(
                "peer access is not supported between",
                "Gloo connectFullMesh failed",
                "Unable to find address for",
                "no socket interface found",
            ),
            Sign(
                (
                    "NCCL error",
                    "ncclSystemError",
                    "ncclInternalError",
                    "ncclUnhandledCudaError",
                    "ncclRemoteError",
                    "ncclInvalidUsage",
                    "Watchdog caught collective operation timeout",
                    "client socket has timed out",
                    "client socket has failed to connect",
                    "Timed out * waiting for clients",
                    "DistNetworkError",
                    "DistStoreError",
                    "DistBackendError",
                    "gloo * Connection closed by peer",
                    "gloo * Timed out",
                    "gloo * Connection reset",
                    "Connect timeout * gloo",
                    "NCCL WARN * Connection refused",
                    "NCCL communicator was aborted",
                    "Every node should have a unique IP address",
                    "gloo * Connection refused",
                    "Cuda error * custom_all_reduce",
                ),
                Weight.SYMPTOM,
                secondary=True,
            ),
        ),
        fixes=(
            fix(
                "The GPUs have no direct path: pass --disable-custom-all-reduce and set NCCL_P2P_DISABLE=1.",
                "GPU 之间没有直连通路：加上 --disable-custom-all-reduce 并设置 NCCL_P2P_DISABLE=1。",
                lambda v: v.shows("peer access|custom_all_reduce"),
                {"--disable-custom-all-reduce": "", "NCCL_P2P_DISABLE": "1"},
            ),
            fix(
                "Across machines, set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to an interface that all nodes share, "
                "set VLLM_HOST_IP on each, and open the firewall between them.",
                "多机部署时，把 GLOO_SOCKET_IFNAME 和 NCCL_SOCKET_IFNAME 设为各节点互通的网卡，"
                "在每个节点设置 VLLM_HOST_IP，并放通节点间的防火墙。",
                lambda v: not v.shows("peer access"),
            ),
            fix(
                "Start again with NCCL_DEBUG=INFO and pass that log to the doctor: "
                "its `NCCL WARN` lines give the reason. On one machine, check /dev/shm and try NCCL_P2P_DISABLE=1.",
                "设置 NCCL_DEBUG=INFO 重新启动，再把日志交给 doctor：其中的 `NCCL WARN` 行会给出原因。"
                "单机时请检查 /dev/shm，并尝试 NCCL_P2P_DISABLE=1。",
                change={"NCCL_DEBUG": "INFO"},
            ),
        ),
        source="vLLM's and NCCL's troubleshooting guides",
    ),
    Entry(
        Cause.CUDA_FORK,
        Text(
            "A worker process could not start: CUDA was in use before the fork, or the script has no main guard.",
            "worker 进程无法启动：fork 之前已使用 CUDA，或脚本缺少 main 保护。",
        ),
        signs=(
            proof(
                "Cannot re-initialize CUDA in forked subprocess",
                "Cannot re-initialize XPU in forked",
                "An attempt has been made to start a new process",
                "has finished its bootstrapping phase",
            ),
            symptom("CUDA error: initialization error", "daemonic processes are not allowed to have children"),
        ),
        fixes=(
            fix(
                "Set VLLM_WORKER_MULTIPROC_METHOD=spawn, and make no CUDA call before the engine is created.",
                "设置 VLLM_WORKER_MULTIPROC_METHOD=spawn，并且在创建引擎之前不要调用 CUDA。",
                lambda v: not v.shows("bootstrapping|start a new process"),
                {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"},
            ),
            fix(
                'In a script, create the engine under `if __name__ == "__main__":`.',
                '在脚本中，把创建引擎的代码放到 `if __name__ == "__main__":` 之下。',
            ),
        ),
        source="vLLM's troubleshooting guide; Python's multiprocessing documentation",
    ),
)
