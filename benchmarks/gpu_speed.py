"""The checks of gpu_check.py that measure: random weights in a published model's shape, against the GPU's limits."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from gpu_bench import Bench
from random_model import SHAPES, write_model

from firstlight import LLM, SamplingParams
from firstlight.bench.fractions import op_work

TOY = {"num_hidden_layers": 4, "hidden_size": 128, "intermediate_size": 128, "vocab_size": 512, "head_dim": 8}
TOY |= {"num_experts": 8, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
USERS, SHORT_PROMPT = 64, 128


def seconds(work: Callable[[], Any]) -> float:
    def once() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return statistics.median([once() for _ in range(4)][1:])


def limits(bench: Bench) -> tuple[float, float]:
    """Bytes a second that a sum reads, and operations a second of a large BF16 product."""
    size = 64 if bench.rehearsal else 8192
    memory, square = torch.rand(32 * size * size, device=bench.device), torch.randn(size, size, device=bench.device)
    square = square.bfloat16()
    bandwidth = 10 * memory.nbytes / seconds(lambda: [memory.sum() for _ in range(10)][-1].item())
    return bandwidth, 20 * size**3 / seconds(lambda: [(square @ square)[0, 0] for _ in range(10)][-1].item())


def generate(llm: LLM, count: int, users: int = 1, length: int = SHORT_PROMPT, **options: Any) -> None:
    params = SamplingParams(**{"temperature": 0} | options, max_tokens=count, ignore_eos=True)
    llm.generate([[(user + at * at) % 250 for at in range(length)] for user in range(users)], params, use_tqdm=False)


def profile(work: Callable[[], Any]) -> Counter[str]:
    """Each kernel's seconds on the GPU."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        work()
    return Counter({item.key: item.device_time_total / 1e6 for item in profiler.key_averages()})


def _show(title: str, kernels: Counter[str], steps: int = 1) -> None:
    parts = ", ".join(f"{name:.36} {total / steps * 1000:.2f}" for name, total in kernels.most_common(9))
    print(f"  {title}: kernels take {kernels.total() / steps * 1000:.2f} ms: {parts}", flush=True)


def speed(shape: str, form: str, bench: Bench, **settings: Any) -> None:
    (bandwidth, peak), (steps, prompt) = limits(bench), (4, 40) if bench.rehearsal else (64, 4096)
    torch.cuda.empty_cache()
    print(f"the GPU reads {bandwidth / 1e9:.0f} GB/s and multiplies BF16 at {peak / 1e12:.0f} TFLOP/s", flush=True)
    folder = write_model(SHAPES[shape] | (TOY if bench.rehearsal else {}), bench.scratch / "model", form)
    began, cache = time.perf_counter(), "1G" if bench.rehearsal else "24G"
    sizes = {"max_model_len": 8192, "max_num_seqs": USERS, "kv_cache_memory_bytes": cache}
    llm = bench.engine(folder, enable_prefix_caching=False, **sizes, **settings)
    print(f"start: {time.perf_counter() - began:.0f} s", flush=True)
    ops = llm._plan.programs[0].ops

    for users, options in ((1, {}), (USERS, {}), (USERS, {"temperature": 1, "top_k": 20, "top_p": 0.95})):
        whole, first = (partial(generate, llm, count, users, **options) for count in (1 + steps, 1))
        step = (seconds(whole) - seconds(first)) / steps
        read = sum(op_work(op, users, 1, SHORT_PROMPT + steps / 2)[0] for op in ops)
        title = f"decode, {users} at once{', sampled' * bool(options)}"
        print(f"{title}: {users / step:.0f} tokens/s, {step * 1000:.2f} ms, {read / step / bandwidth:.0%} of bandwidth")
        if not bench.rehearsal:
            _show("a step", profile(whole) - profile(first), steps)
    read_prompt = partial(generate, llm, 1, length=prompt)
    taken, flops = seconds(read_prompt), sum(op_work(op, 1, prompt, 0)[1] for op in ops)
    print(f"a prompt of {prompt}: {prompt / taken:.0f} tokens/s, {flops / taken / peak:.0%} of the BF16 peak")
    print(f"a prompt of {SHORT_PROMPT}: {seconds(partial(generate, llm, 1)) * 1000:.1f} ms")
    if not bench.rehearsal:
        _show("the long one", profile(read_prompt))


CHECKS = {form: partial(speed, "qwen3-8b", form) for form in ("bf16", "fp8", "int4")}
CHECKS |= {"hybrid": partial(speed, "qwen3.5-27b", "fp8"), "experts": partial(speed, "qwen3-30b-a3b", "int4")}
