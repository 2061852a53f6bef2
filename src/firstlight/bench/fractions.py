"""The least work that a workload needs, against what this machine can do."""

from firstlight.backends.cpu.limits import MachineLimits
from firstlight.backends.cpu.screen import SCREENED_ROWS, screened_layer
from firstlight.bench.workloads import Workload
from firstlight.ir import ops


def screened(program: ops.Program, kernel: str | None, sequences: int) -> ops.Op | None:
    """The output layer, if greedy steps of this size read only its int8 copy."""
    return screened_layer(program) if sequences <= SCREENED_ROWS and "avx" in (kernel or "") else None


def op_work(op: ops.Op, sequences: int, new: int, cached: float, halved: ops.Op | None = None) -> tuple[float, float]:
    """The bytes that an op must read from memory in one step, and its floating-point operations."""
    if isinstance(op, ops.Linear):
        rows = sequences * (1 if op.x.selected else new)
        weights = sum(matrix.outputs * matrix.inputs for matrix in op.matrices)
        return sum(matrix.size(1 if op is halved else 2) for matrix in op.matrices), 2 * rows * weights
    if isinstance(op, ops.Experts):
        rows, count, one = (
            sequences * (1 if op.x.selected else new),
            len(op.gates),
            (op.gates[0], op.ups[0], op.downs[0]),
        )
        in_use = count * (1 - (1 - op.chosen / count) ** rows)  # if the rows choose at random
        return in_use * sum(matrix.size(2) for matrix in one), 6 * rows * op.chosen * one[0].outputs * one[0].inputs
    if isinstance(op, ops.Attention):
        limit = op.window or cached + new
        held, seen = min(limit, cached + new), new * min(limit, cached + (new + 1) / 2)
        return (
            sequences * held * op.heads.keys * op.heads.dim * 4,
            sequences * seen * op.heads.queries * op.heads.dim * 4,
        )
    return 0, 0


def fractions(
    program: ops.Program, workload: Workload, figures: dict[str, float], limits: MachineLimits, kernel: str | None
) -> dict[str, float]:
    """Prefill against peak arithmetic, and decode against memory bandwidth."""
    users, prompt = workload.users, workload.prompt_tokens
    flops = sum(op_work(op, 1, prompt, 0)[1] for op in program.ops) / prompt
    reached = {"prefill_fraction_of_peak": flops * figures["prompt_tokens_per_second"] / limits.flops_per_second}
    if between := figures.get("time_between_tokens_ms"):
        halved = screened(program, kernel, users)
        read = sum(op_work(op, users, 1, prompt + workload.new_tokens / 2, halved)[0] for op in program.ops)
        reached["decode_fraction_of_bandwidth"] = read / (between / 1000) / limits.bytes_per_second
    return reached
