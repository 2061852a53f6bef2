"""The child process in which kernels prove themselves. It takes one request a line, and answers each with a line."""

import json
import os
import resource
import sys

from firstlight.backends.backend import Target
from firstlight.backends.chains import chain, slots_of
from firstlight.probing.cases import Example, probe_case
from firstlight.probing.compare import WrongResultError, check


def failure(kernel: str, examples: list[Example], target: Target) -> str | None:
    """Why the kernel is unfit, or None. Any other op that an example needs comes from the same set, or the plainest."""
    try:
        for case in map(probe_case, examples):
            chains = {slot: chain(slot, target) for op in case.program.ops for slot in slots_of(op, target)}
            check(case, target, {slot: kernel if kernel in names else names[-1] for slot, names in chains.items()})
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
        kernel, examples = json.loads(line)
        print(json.dumps(failure(kernel, [Example(*item) for item in examples], target)), file=answers)
