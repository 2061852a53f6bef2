"""Each cause in a log, and the traps that lead to a wrong one."""

import io
import string

import pytest

from firstlight.doctor.catalogue import ENTRIES
from firstlight.doctor.logs.diagnosis import diagnose
from firstlight.errors import Cause, StartError

START = "INFO 01-02 03:04:05 [api_server.py:1] vLLM API server version 0.9.1\n"
READY = "INFO:     Application startup complete.\n"
CLOSED = "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}\n"
NO_IMAGE = "RuntimeError: CUDA error: no kernel image is available for execution on the device"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"
NO_RUNTIME = "ImportError: libcudart.so.13: cannot open shared object file: No such file or directory\n"
NCCL = "RuntimeError: NCCL error: unhandled system error\n"
BIND = "OSError: [Errno 98] Address already in use\n"
OLD_GLIBC = 'WARNING Failed to import from vllm._C with ImportError("version `GLIBC_2.34\' not found")\n'
ARCH_WARNING = "GPU X with CUDA capability sm_120 is not compatible with the current PyTorch installation.\n"


def traceback(file, function, source, message):
    return f'Traceback (most recent call last):\n  File "/env/{file}", line 7, in {function}\n    {source}\n{message}\n'


def findings(log):
    return diagnose(io.BytesIO(log.encode()).read).findings


def causes(log):
    return [finding.cause.value for finding in findings(log)]


def fixes(log):
    return "\n".join(fix.en for fix in findings(log)[0].fixes)


EXAMPLES = {
    "torch-arch-unsupported": traceback("vllm/platforms/cuda.py", "set_device", "torch.zeros(1)", NO_IMAGE),
    "kernel-arch-unsupported": traceback("vllm/_custom_ops.py", "rms_norm", "torch.ops._C.rms_norm(x)", NO_IMAGE),
    "fp8-kernel-unsupported": traceback("vllm/fp8_utils.py", "apply", "scaled_mm(a)", "RuntimeError: Error Internal"),
    "ptxas-too-old": "ptxas fatal   : Value 'sm_110a' is not defined for option 'gpu-name'",
    "cpu-instruction-unsupported": "Illegal instruction (core dumped)",
    "driver-not-visible": "RuntimeError: Found no NVIDIA driver on your system.",
    "driver-too-old": "RuntimeError: The NVIDIA driver on your system is too old (found version 12020).",
    "driver-library-mismatch": "Failed to initialize NVML: Driver/library version mismatch",
    "libcuda-link-missing": "/usr/bin/ld: cannot find -lcuda",
    "cuda-runtime-missing": NO_RUNTIME,
    "cuda-library-conflict": "ImportError: /env/torch/lib/libtorch_cuda.so: undefined symbol: ncclCommRegister",
    "torch-abi-mismatch": "ImportError: /env/site-packages/vllm/_C.abi3.so: undefined symbol: _ZN2at4_ops5zeros4callE",
    "system-library-too-old": "ImportError: /lib64/libc.so.6: version `GLIBC_2.34' not found",
    "compiler-missing": "RuntimeError: Failed to find C compiler.",
    "package-version-conflict": "ImportError: cannot import name 'Thing' from 'transformers' (/env/transformers)",
    "kv-cache-too-small": "ValueError: No available memory for the cache blocks.",
    "gpu-out-of-memory": OOM,
    "gpu-memory-in-use": "ValueError: Free memory on device (10.0/20.0 GiB) on startup is less than desired",
    "host-out-of-memory": "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.",
    "shared-memory-too-small": NCCL + "Error while creating shared memory segment /dev/shm/nccl-x (size 1)",
    "model-not-found": "OSError: org/typo is not a local folder and is not a valid model identifier",
    "hub-access": "OSError: You are trying to access a gated repo.",
    "checkpoint-corrupt": "SafetensorError: Error while deserializing header: header too large",
    "architecture-unsupported": "ValueError: Model architectures ['NewForCausalLM'] are not supported for now.",
    "quantization-unsupported": "ValueError: Unknown quantization method: exl9.",
    "dtype-unsupported": "ValueError: Bfloat16 is only supported on GPUs with compute capability of at least 8.0.",
    "remote-code-required": "ValueError: org/m contains custom code which must be executed to load the model.",
    "max-model-len-too-large": "ValueError: User-specified max_model_len (9000) is greater than the derived "
    "max_model_len (max_position_embeddings=4096 or model_max_length=None)",
    "bad-argument": "vllm: error: unrecognized arguments: --colour red",
    "port-in-use": BIND,
    "not-enough-gpus": "ValueError: World size (4) is larger than the number of available GPUs (2) in this node.",
    "tensor-parallel-indivisible": "ValueError: Total number of attention heads (28) must be divisible by tensor "
    "parallel size (8).",
    "nccl-communication": NCCL,
    "cuda-fork": "RuntimeError: Cannot re-initialize CUDA in forked subprocess.",
    "unknown": CLOSED,
}


@pytest.mark.parametrize("cause", [cause.value for cause in Cause])
def test_each_cause_is_found_with_evidence_and_fixes_in_both_languages(cause):
    (finding,) = findings(f"{START}{EXAMPLES[cause]}\n{CLOSED}")
    assert finding.cause.value == cause
    assert finding.evidence[0].line >= 2
    assert finding.fixes
    assert all(text.en and not text.zh.isascii() for text in (finding.summary, *finding.fixes))


def test_fixes_name_the_same_values_in_both_languages():
    for entry in ENTRIES.values():
        for fix in (*entry.fixes, *entry.details):
            en, zh = (
                {part[1] for part in string.Formatter().parse(text) if part[1]} for text in vars(fix.text).values()
            )
            assert en == zh, fix.text.en


TRAPS = {
    "PyTorch's warning decides": (ARCH_WARNING + NO_IMAGE, ["torch-arch-unsupported"]),
    "a failed import explains a missing op": (
        OLD_GLIBC + START + "AttributeError: '_OpNamespace' '_C' object has no attribute 'rms_norm'",
        ["system-library-too-old"],
    ),
    "a failed import does not explain everything": (OLD_GLIBC + "KeyError: 'lm_head'", ["unknown"]),
    "-lcuda in a command is not the error": (
        "CalledProcessError: Command '['gcc', '-lcuda']' failed\nmain.c:5:10: fatal error: Python.h: No such file",
        ["compiler-missing"],
    ),
    "a bind fails after the ready line": (START + READY + "ERROR: address already in use", ["port-in-use"]),
    "a server fails after its engine is up": (
        START
        + "INFO init engine (profile, create kv cache, warmup model) took 9 s\nKeyError: 'invalid tool call parser'",
        ["bad-argument"],
    ),
    "echoed source": (traceback("a.py", "f", 'raise ValueError("CUDA out of memory")', "KeyError: 1"), ["unknown"]),
    "echoed notebook source": (
        "File ~/a.py:3, in f()\n      2 hint = 'gated repo'\n----> 3 load('CUDA out of memory')\nKeyError: 1",
        ["unknown"],
    ),
    "one worker's death breaks the others": (f"(W pid=1) {NCCL}(W pid=2) {OOM}", ["gpu-out-of-memory"]),
    "the engine kills itself": ("KeyError: 1\nReceived sigquit from a child process.\nKilled", ["unknown"]),
    "a kill out of the blue": (START + "Killed", ["host-out-of-memory"]),
    "a GPU's illegal instruction": ("RuntimeError: CUDA error: an illegal instruction was encountered", ["unknown"]),
    "a person quotes another error": ("Last week I got CUDA out of memory.\n" + START + BIND, ["port-in-use"]),
    "two starts": (START + NO_RUNTIME + START + OOM, ["cuda-runtime-missing", "gpu-out-of-memory"]),
    "a restart loop": ((START + OOM + CLOSED) * 300 + START + BIND, ["gpu-out-of-memory", "port-in-use"]),
    "a healthy start follows": (START + OOM + CLOSED + START + READY, ["gpu-out-of-memory"]),
    "warnings that the start survived": (ARCH_WARNING + OLD_GLIBC + START + READY, []),
    "an error that the start survived": ("ERROR Failed to load plugin\nERROR KeyError: 1\n" + START + READY, []),
    "a bad request": (START + READY + traceback("a.py", "f", "check()", "ValueError: prompt too long"), []),
    "a wrapped message": ("ValueError: No available memory for the ca\nche blocks.", ["kv-cache-too-small"]),
    "frames alone": ('  File "/env/vllm/a.py", line 1, in f\n    g()', ["unknown"]),
    "a probe of another platform": (
        "CUDA platform is not available because: NVML Shared Library Not Found\nAutomatically detected platform cpu.",
        [],
    ),
    "a kernel that firstlight survived": ("linear  avx512: Illegal instruction\n" + READY, []),
    "an empty log": ("", []),
}


@pytest.mark.parametrize(("log", "expected"), TRAPS.values(), ids=TRAPS)
def test_traps(log, expected):
    assert causes(log) == expected


def test_interleaved_workers_keep_their_own_frames():
    first = EXAMPLES["fp8-kernel-unsupported"].splitlines()
    second = traceback("vllm/other.py", "wait", "sleep()", "KeyboardInterrupt").splitlines()
    log = "".join(f"(W pid=2) {b}\n(W pid=1) {a}\n" for a, b in zip(first, second, strict=True))
    (finding,) = findings(log)
    assert finding.cause is Cause.FP8_KERNEL_UNSUPPORTED
    assert [evidence.line for evidence in finding.evidence] == [8, 4]


def test_firstlight_errors_keep_their_fixes():
    error = StartError(Cause.KV_CACHE_TOO_SMALL, "It would be CUDA out of memory.", "do this", "or that")
    (finding,) = findings(f"loading\n{error}\n")
    assert (finding.cause, finding.evidence[0].line) == (error.cause, 2)
    assert [fix.en for fix in finding.fixes] == ["do this", "or that"]


@pytest.mark.parametrize(
    ("before", "cause", "expected"),
    [
        ("$ vllm serve m \\\n  -tp 8", "tensor-parallel-indivisible", "vllm serve m --tensor-parallel-size 7"),
        ("vllm serve m\n–max-model-len=9000", "max-model-len-too-large", "vllm serve m --max-model-len 4096"),
        ("vllm serve m --colour red --port 9", "bad-argument", "vllm serve m --port 9"),
        ("python -m sglang.launch_server --tp 4", "not-enough-gpus", "launch_server --tp-size 2"),
        ("docker run vllm/vllm-openai", "shared-memory-too-small", "docker run --ipc=host vllm/vllm-openai"),
        ("vllm serve m", "gpu-memory-in-use", "--gpu-memory-utilization 0.49"),
        ("vllm 0.9.1 on an RTX 5090", "fp8-kernel-unsupported", "0.10.1 or later"),
        ("vllm 0.5.3, CUDA 11.8, H100", "fp8-kernel-unsupported", "built for CUDA 12"),
        ("vllm 0.11.0", "torch-abi-mismatch", "torch==2.8.0"),
        ("NVIDIA Thor", "torch-arch-unsupported", "2.9 or later built for cu130"),
    ],
)
def test_fixes_follow_the_log(before, cause, expected):
    assert expected in fixes(f"{before}\n{EXAMPLES[cause]}")


@pytest.mark.parametrize(("code", "word"), [(802, "Fabric"), (803, "LD_LIBRARY_PATH"), (804, "forward compat")])
def test_driver_errors_that_share_a_sentence_get_their_own_fix(code, word):
    advice = fixes(f"RuntimeError: Unexpected error from cudaGetDeviceCount(). Error {code}: ...")
    assert word in advice
    assert advice.count("Error 80") == 1


def test_a_command_that_would_run_something_else_is_not_offered():
    assert "Command:" not in fixes(f"vllm serve $(cat name) --port 8000\n{BIND}")
