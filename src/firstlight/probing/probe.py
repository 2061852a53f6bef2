"""The child process in which kernels prove themselves. It takes one request a line, and answers each with a line."""

import json
import os
import resource
import sys
from collections.abc import Iterator

import numpy as np

from firstlight.backends.backend import Target
from firstlight.backends.chains import chain, slots_of
from firstlight.ir.ops import Activation, Heads
from firstlight.ir.weights import Encoding, Matrix
from firstlight.probing import cases
from firstlight.probing.compare import WrongResultError, check

ROWS = (1, 5, 70)  # a decode, a small batch and a prefill take different paths


def _product_cases(random: np.random.Generator, slot: str, target: Target) -> Iterator[cases.Case]:
    name, _, suffix = slot.partition("_")
    encoding = Encoding(suffix or "float")
    group = 128 if target.grouped_scales or encoding is not Encoding.FP8 else 0

    def matrix(outputs: int, inputs: int, zeros: bool = True) -> Matrix:
        return cases.random_matrix(random, outputs, inputs, encoding, group, zeros)

    if name == "experts":
        yield cases.experts_case(random, matrix, (144, 48, 4, 2), ROWS)
        return
    yield cases.linear_case(random, [matrix(80, 320, False)], ROWS)
    yield cases.linear_case(random, [matrix(80, 320), matrix(80, 320)], ROWS, bias=True, accumulate=True)
    yield cases.linear_case(random, [matrix(80, 320, False), matrix(80, 320, False)], ROWS, activation=Activation.GATE)
    if encoding is Encoding.FLOAT:
        for activation in (Activation.GELU, Activation.GELU_TANH):
            yield cases.linear_case(random, [matrix(80, 64)], ROWS[-1:], bias=True, activation=activation)
    if encoding is Encoding.FLOAT and target.backend == "cpu":  # enough steps for its screen to be built and used
        yield cases.head_case(random, matrix(300, 72), [1, 3] * 4)


def probe_cases(slot: str, target: Target) -> Iterator[cases.Case]:
    random = np.random.default_rng(0)
    match slot:
        case "embed":
            yield cases.embed_case(random, 100, 72, ROWS)
        case "norm" | "layer_norm":
            yield cases.norm_case(random, 200, ROWS, bias=slot == "layer_norm")
        case "select":
            yield from (cases.select_case(random, 72, ROWS, span=span) for span in (1, 4))
        case "reorder":
            yield cases.reorder_case(random, 72, ROWS)
        case "sample":
            yield cases.sample_case(random, 300, 16)
        case "rope" | "attention":
            yield cases.attention_case(random, Heads(4, 2, 128), [[70, 3], [1, 2], [1, 1]], norms=True)
        case "attention_full":
            yield cases.attention_case(random, Heads(2, 2, 72), [[70]], causal=False)
        case _:
            yield from _product_cases(random, slot, target)


def failure(slot: str, kernel: str, target: Target) -> str | None:
    """Why the kernel is unfit, or None. Any other op that its case needs comes from the same set, or the plainest."""
    try:
        for case in probe_cases(slot, target):
            chains = {other: chain(other, target) for other in slots_of(case.program, target)}
            kernels = {other: kernel if kernel in names else names[-1] for other, names in chains.items()}
            check(case, target, kernels)
    except WrongResultError as error:
        return f"wrong numbers: {error}"
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
    return None


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print what they like
    target = Target.from_json(sys.stdin.readline())
    if target.backend != "cpu":
        import firstlight.backends.torch.executable  # noqa: F401 - a slow import should not count as a slow kernel
    print("null", file=answers)
    for line in sys.stdin:
        slot, kernel = line.split()
        print(json.dumps(failure(slot, kernel, target)), file=answers)
