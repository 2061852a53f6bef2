"""The whole GPU check, offline: probes, accuracy, graphs against eager, and speed on Qwen3-8B's shape.

    python benchmarks/gpu_check.py [--rehearse]

It runs from a checkout, with only PyTorch, Triton, transformers and ml-dtypes installed, and needs a GPU of 24 GB and
26 GB of temporary files. --rehearse runs the same steps on the CPU with a toy model, to test this script.
"""

import gc
import math
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path[1:1] = [str(Path(__file__).parents[1] / folder) for folder in ("src", "tests")]
os.environ["HF_HUB_OFFLINE"] = "1"

import torch
from random_model import SHAPES, write_model
from transformers import AutoModelForCausalLM

from firstlight import LLM, SamplingParams
from firstlight.cli import selftest
from firstlight.ir.ops import Linear
from support import checkpoints
from support.accuracy import BOUND, Judge, random_prompts

REHEARSAL = "--rehearse" in sys.argv
DEVICE = "cpu" if REHEARSAL else "cuda"
SETTINGS = {"device": DEVICE, "max_model_len": 2048, "kv_cache_memory_bytes": "1G", "max_num_seqs": 16}
SETTINGS |= {"kernels": "torch"} if REHEARSAL else {}
TOY = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128, "vocab_size": 512, "head_dim": 8}
NEW_TOKENS, PROMPT_TOKENS = (4, 40) if REHEARSAL else (128, 1024)


def engine(folder: Path, **settings: Any) -> LLM:
    gc.collect()
    torch.cuda.empty_cache()
    return LLM(folder, **SETTINGS | settings)


def seconds(work: Callable[[], Any]) -> float:
    def once() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return statistics.median([once() for _ in range(4)][1:])


def probes(_: Path) -> bool:
    flags = ["--device", DEVICE, *["--kernels", "torch"] * REHEARSAL]
    return selftest.run(flags) == 0


def accuracy(scratch: Path) -> bool:
    """Rounding inputs or the cache to FP8 is outside the bound: the probes judge it, and this only reports it."""
    plain = checkpoints.write_random(scratch / "small", "qwen3")
    block, exact = checkpoints.write_fp8(plain, scratch / "block", "block")
    w8a16 = {} if REHEARSAL else {"kernels": "triton.w8a16"}
    for name, folder, reference, settings, bound in (
        ("BF16", plain, plain, {}, BOUND),
        ("FP8 as W8A16", block, exact, w8a16, BOUND),
        ("FP8 as chosen, with an FP8 cache", block, exact, {"kv_cache_dtype": "fp8"}, math.inf),
    ):
        ratios = Judge(reference).check(
            engine(folder, log_level="error", **settings),
            random_prompts([5, PROMPT_TOKENS]),
            max(40, NEW_TOKENS),
            bound,
        )
        print(f"{name}: error over that of transformers' BF16: {ratios}")
    return True


def graphs_against_eager(scratch: Path) -> bool:
    """Four sequences of one length, so that no padding changes which product cuBLAS picks."""
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0)
    replayed, eager = (
        [
            item.outputs[0]
            for item in engine(scratch / "small", enforce_eager=flag, log_level="error").generate(
                random_prompts([3, 17, 40, 90]), params, use_tqdm=False
            )
        ]
        for flag in (False, True)
    )
    gap = max(abs(a.cumulative_logprob - b.cumulative_logprob) for a, b in zip(replayed, eager, strict=True))
    print(f"largest difference in a sequence's logprob: {gap:.2g}")
    return gap < 1e-2


def decode_speed(generate: Callable[[int], Any]) -> float:
    """Tokens a second, without the prompt's time."""
    return NEW_TOKENS / max(1e-9, seconds(lambda: generate(1 + NEW_TOKENS)) - seconds(lambda: generate(1)))


def our_speed(folder: Path, bandwidth: float) -> tuple[float, float]:
    llm = engine(folder, enable_prefix_caching=False)

    def generate(count: int, prompts: int = 1, length: int = 16) -> None:
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        llm.generate([[7] * length] * prompts, params, use_tqdm=False)

    program = llm._engines[0].workers.runner.executable._program
    read = sum(matrix.size(2) for op in program.ops if isinstance(op, Linear) for matrix in op.projection.matrices)
    speed, prefill = decode_speed(generate), PROMPT_TOKENS / seconds(lambda: generate(1, length=PROMPT_TOKENS))
    many = 16 * decode_speed(lambda count: generate(count, prompts=16))
    share = speed * read / bandwidth
    print(f"{folder.name}: decode {speed:.1f} ({share:.0%} of bandwidth), prefill {prefill:.0f}, 16 users {many:.0f}")
    return speed, share


def speed(scratch: Path) -> bool:
    memory = torch.ones(1 << (20 if REHEARSAL else 30), device=DEVICE)
    bandwidth = memory.nbytes / seconds(lambda: memory.sum().item())  # noqa: F821
    del memory
    print(f"memory bandwidth: {bandwidth / 1e9:.0f} GB/s")
    config = SHAPES["qwen3-8b"] | (TOY if REHEARSAL else {})
    (bf16, share), (fp8, _) = (
        our_speed(write_model(config, scratch / form, form), bandwidth) for form in ("bf16", "fp8")
    )
    gc.collect()
    torch.cuda.empty_cache()
    model = AutoModelForCausalLM.from_pretrained(scratch / "bf16").to(DEVICE, torch.bfloat16)
    prompt = torch.full((1, 16), 7, device=DEVICE)
    theirs = decode_speed(lambda count: model.generate(prompt, min_new_tokens=count, max_new_tokens=count).tolist())
    print(f"transformers: decode {theirs:.1f} tokens/s; firstlight is {bf16 / theirs:.2f} times that")
    print(f"targets: 75% of bandwidth ({share:.0%}); FP8 at 1.5 times BF16 ({fp8 / bf16:.2f})")
    return REHEARSAL or (share >= 0.75 and fp8 >= 1.5 * bf16)


def main() -> int:
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for stage in (probes, accuracy, graphs_against_eager, speed):
            print(f"\n== {stage.__name__}", flush=True)
            began = time.perf_counter()
            try:
                results[stage.__name__] = stage(Path(scratch))
            except Exception:  # the later stages still have something to say
                traceback.print_exc()
                results[stage.__name__] = False
            print(
                f"{'passed' if results[stage.__name__] else 'FAILED'} in {time.perf_counter() - began:.0f} s",
                flush=True,
            )
    return int(not all(results.values()))


if __name__ == "__main__":
    sys.exit(main())
