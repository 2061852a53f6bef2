"""Attributes a native step's time to its ops, against the limits measured between the steps.

    python benchmarks/profile_step.py MODEL [--kernels cpu.avx2] [--cases 1x1@128 16x1@192 1x512@256]

A case is SEQUENCES x NEW TOKENS @ TOKENS ALREADY CACHED.
"""

import argparse
import re
import statistics
import time
from array import array

import numpy as np

from firstlight.backends.cpu.limits import LimitMeter
from firstlight.bench.fractions import op_work, screens
from firstlight.config.resolve import resolve
from firstlight.ir import ops
from firstlight.ir.batch import StateSlots
from firstlight.ir.state import BLOCK_TOKENS, blocks_for
from firstlight.runner.batching import BatchBuilder, Draw
from firstlight.startup.start import Started, start


def label(op: ops.Op) -> str:
    if isinstance(op, ops.Linear):
        return f"{op.slot} {op.x.width}>{sum(matrix.outputs for matrix in op.projection.matrices)}"
    return op.slot


def profile(started: Started, case: str, seconds: float, draw: Draw, meter: LimitMeter) -> None:
    sequences, new, cached = map(int, re.split("[x@]", case))
    runner, program = started.engines[0].workers.runner, started.plan.programs[0]
    builder, filler, blocks = BatchBuilder(), BatchBuilder(), blocks_for(cached + new)
    random = np.random.default_rng(0)
    for sequence in range(sequences):
        table = array("i", range(sequence * blocks, (sequence + 1) * blocks))
        state = StateSlots(sequence, sequence)
        for first in range(0, cached, BLOCK_TOKENS):  # a token in each block puts real pages under the cache
            filler.add([1], 0, dict.fromkeys(program.windows, table[first // BLOCK_TOKENS :]), [], state=state)
        builder.add(
            random.integers(1000, 40000, new).tolist(),
            cached,
            dict.fromkeys(program.windows, table),
            [draw],
            state=state,
        )
    if cached:
        runner.step(filler.build())
    batch = builder.build()
    for _ in range(9 if sequences == new == 1 else 1):  # the output layer's int8 copy takes eight steps to make
        runner.step(batch)
    walls, rounds, began = [], [], time.perf_counter()
    screened = not draw.temperature and screens(started.plan.kernels.get("linear"), sequences)
    in_int8 = started.plan.devices.target.int8_inputs
    played = runner.executable.native_ops
    works = np.array([op_work(op, sequences, new, cached, screened) for op in played])
    labels = np.array([label(op) for op in played])
    groups = {"all ops": labels != ""} | {name: labels == name for name in labels}
    while len(rounds) < 5 or time.perf_counter() - began < seconds:
        spent = runner.executable.seconds = np.zeros(len(played))
        before = time.perf_counter()
        runner.step(batch)
        walls.append(time.perf_counter() - before)
        read = meter.read()
        limits = read.bytes_per_second, read.int8_ops_per_second if in_int8 else read.flops_per_second
        rounds.append([[spent[own].sum(), *works[own].sum(0) / spent[own].sum() / limits] for own in groups.values()])
    wall = statistics.median(walls)
    print(
        f"{case}: {wall * 1e3:.2f} ms a step, {sequences * new / wall:.1f} tokens/s{'of bandwidth':>16}{'of peak':>9}"
    )
    for name, (spent, *shares) in sorted(zip(groups, np.median(rounds, 0), strict=True), key=lambda row: -row[1][0]):
        if spent > wall / 200:
            print(
                f"  {name:26}{spent * 1e3:9.3f} ms{spent / wall:7.1%}", *(f"{share:9.0%}" for share in shares if share)
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--kernels", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--cases", nargs="+", default=["1x1@128", "16x1@192", "1x512@256"])
    parser.add_argument("--seconds", type=float, default=1.5, help="for each case")
    parser.add_argument("--top-p", type=float, help="sample, instead of taking the best token")
    given = parser.parse_args()
    settings = {
        "kernels": given.kernels,
        "threads": given.threads,
        "max_num_batched_tokens": 2048,
        "language_model_only": True,
        "log_level": "error",
    }
    started = start(resolve({"model": given.model, **settings}))
    draw = Draw(temperature=1, top_p=given.top_p) if given.top_p else Draw()
    meter = LimitMeter(started.plan.devices.target.threads, None if given.kernels == "cpu" else given.kernels)
    for case in given.cases:
        profile(started, case, given.seconds, draw, meter)


if __name__ == "__main__":
    main()
