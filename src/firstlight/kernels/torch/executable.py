"""Runs a program op by op on PyTorch tensors."""

import importlib

import torch

from firstlight.kernels.backend import Advance, Capacity, Target
from firstlight.kernels.batch import Batch, Result, Samples
from firstlight.kernels.ops import Op, Program
from firstlight.kernels.torch.state import Kernel, State, Step, from_numpy, step_indices


def _kernel(name: str, op: Op) -> Kernel:
    kernels: dict[str, Kernel] = importlib.import_module(f"firstlight.kernels.{name}").KERNELS
    return kernels[op.name]


class TorchExecutable:
    @torch.inference_mode()
    def __init__(
        self, program: Program, target: Target, kernels: dict[str, str], capacity: Capacity, advance: Advance
    ) -> None:
        if target.device == "cpu":
            torch.set_num_threads(target.threads)
        self._program = program
        self._state = State(program, target, capacity, advance)
        self._launches = [_kernel(kernels[op.slot], op)(op, self._state) for op in program.ops]

    def run(self, batch: Batch) -> Result:
        state = self._state
        with torch.inference_mode():
            tokens, slots, selected, starts, computed, tables = map(state.upload, step_indices(batch))
            step = Step(batch, tokens, slots, selected, starts, computed, tables)
            for name, buffer in self._program.inputs.items():
                state.rows(buffer, step).copy_(from_numpy(batch.inputs[name]), non_blocking=True)
            for launch in self._launches:
                launch(step)
            outputs = {
                name: state.rows(buffer, step).to("cpu", torch.float32, copy=True).numpy()
                for name, buffer in self._program.outputs.items()
            }
        return Result(step.samples or Samples.empty(0, 0), outputs)
