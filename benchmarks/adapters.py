"""What LoRA adapters cost a batch: each step's time with them, over the time of the same step without.

    python benchmarks/adapters.py MODEL [--adapters 4] [--rank 16] [--cases 16x1@192 4x128@0]

The adapters are random, and cover every linear layer but the output layer. A case is SEQUENCES x NEW TOKENS @ TOKENS
ALREADY CACHED, and its sequences are shared equally among the adapters. The steps take turns with those of an engine
that was started without --enable-lora. A last row generates through LLM, as users with 128 tokens in and 128 out.
"""

import argparse
import json
import re
import statistics
import tempfile
import time
from array import array
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from firstlight import LLM, SamplingParams
from firstlight.config.lora import LoRARequest
from firstlight.config.resolve import resolve
from firstlight.ir.adapters import SLOTS, Adapters
from firstlight.ir.batch import Batch, StateSlots
from firstlight.ir.state import BLOCK_TOKENS, blocks_for
from firstlight.runner.batching import BatchBuilder, Draw
from firstlight.startup.plan import draft_plan
from firstlight.startup.source import Finder
from firstlight.startup.start import Started, start


def layer_shapes(settings: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    own = resolve(settings | {"enable_lora": True})
    program = draft_plan(own, Finder(own).with_weights(), []).programs[0]
    parts = (part for room in program.parts(Adapters) for part in room.parts)
    return {part.module: part.shape for part in parts if part.module.startswith("layers.")}


def write_adapter(folder: Path, shapes: dict[str, tuple[int, ...]], rank: int, seed: int) -> Path:
    from safetensors.numpy import save_file

    random, tensors = np.random.default_rng(seed), {}
    for module, (outputs, inputs) in shapes.items():
        for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            name = f"base_model.model.model.{module}.lora_{factor}.weight"
            tensors[name] = random.standard_normal(shape, np.float32) / 100
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return folder


def batch_of(started: Started, case: str, adapters: int) -> Batch:
    sequences, new, cached = map(int, re.split("[x@]", case))
    windows, builder, filler = started.plan.programs[0].windows, BatchBuilder(), BatchBuilder()
    blocks, random = blocks_for(cached + new), np.random.default_rng(0)
    for sequence in range(sequences):
        table, state = array("i", range(sequence * blocks, (sequence + 1) * blocks)), StateSlots(sequence, sequence)
        for first in range(0, cached, BLOCK_TOKENS):  # a token in each block puts real pages under the cache
            filler.add([1], 0, dict.fromkeys(windows, table[first // BLOCK_TOKENS :]), [], state=state)
        tokens = random.integers(1000, 40000, new).tolist()
        builder.add(tokens, cached, dict.fromkeys(windows, table), [Draw()], state=state)
    if cached:
        started.engines[0].workers.runner.step(filler.build())
    batch = builder.build()
    if adapters:
        batch.inputs[SLOTS] = np.float32(1 + np.arange(sequences) * adapters // sequences).repeat(new)[:, None]
    return batch


def compare(title: str, runs: list[Callable[[], object]], clock: Callable[[], float], seconds: float) -> None:
    """The first run is the base. Each figure is the median of its ratios, round by round."""
    rounds, began = list[list[float]](), time.perf_counter()
    while len(rounds) < 3 or time.perf_counter() - began < seconds:
        rounds.append([])
        for run in runs:
            before = clock()
            run()
            rounds[-1].append(clock() - before)
    costs = (statistics.median(own[at] / own[0] - 1 for own in rounds) for at in range(1, len(runs)))
    base = statistics.median(own[0] for own in rounds)
    print(f"{title:12}{base * 1e3:12.1f}{len(rounds):8}", *(f"{cost:+13.1%}" for cost in costs), flush=True)


def compare_steps(settings: dict[str, Any], modules: list[str], given: argparse.Namespace) -> None:
    base, adapted = start(resolve(settings)), start(resolve(settings | {"lora_modules": modules}))
    for case in given.cases:
        sides = (base, 0), (adapted, 0), (adapted, len(modules))
        runs = [partial(own.engines[0].workers.runner.step, batch_of(own, case, count)) for own, count in sides]
        for run in runs * (9 if "x1@" in case else 1):  # the output layer's int8 copy takes eight steps to make
            run()
        compare(case, [*runs], given.clock, given.seconds)


def compare_users(settings: dict[str, Any], modules: list[str], given: argparse.Namespace) -> None:
    requests = [LoRARequest(name, 1 + at, path) for at, (name, path) in enumerate(own.split("=") for own in modules)]
    base, adapted = (LLM(**settings, enable_prefix_caching=False, lora_modules=own) for own in ([], modules))
    prompts = np.random.default_rng(0).integers(1000, 40000, (given.users, 128)).tolist()
    params = SamplingParams(temperature=0, max_tokens=128, ignore_eos=True)
    sides = (base, None), (adapted, None), (adapted, [requests[at % len(requests)] for at in range(given.users)])
    runs = [partial(llm.generate, prompts, params, use_tqdm=False, lora_request=own) for llm, own in sides]
    compare(f"{given.users} users", [*runs], given.clock, given.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--adapters", type=int, default=4)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--kernels", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--cases", nargs="*", default=["4x1@128", "16x1@192", "4x128@0"])
    parser.add_argument("--users", type=int, default=16, help="0 leaves the last row out")
    parser.add_argument("--seconds", type=float, default=8, help="for each row")
    parser.add_argument(
        "--cpu-time", dest="clock", action="store_const", const=time.process_time, default=time.perf_counter
    )
    given = parser.parse_args()
    settings = {"model": given.model, "kernels": given.kernels, "threads": given.threads, "log_level": "error"}
    settings |= {"max_loras": given.adapters, "max_model_len": 2048, "language_model_only": True}
    with tempfile.TemporaryDirectory(prefix="firstlight-") as folder:
        shapes = layer_shapes(settings)
        modules = [
            f"{at}={write_adapter(Path(folder, str(at)), shapes, given.rank, at)}" for at in range(given.adapters)
        ]
        print(f"{'':12}{'base (ms)':>12}{'rounds':>8}{'none in use':>14}{f'{given.adapters} adapters':>14}")
        compare_steps(settings, modules, given)
        if given.users:
            compare_users(settings, modules, given)


if __name__ == "__main__":
    main()
