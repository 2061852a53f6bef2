"""Turns batches into samples with transformers' logits and firstlight's sampler."""

import dataclasses
import os
from collections.abc import Collection

import numpy as np
import torch

from firstlight.backends import dispatch
from firstlight.backends.backend import Advance, Capacity, Footprint, Resizable, Target
from firstlight.console import log
from firstlight.fallback.library import summary
from firstlight.fallback.loading import load_passes
from firstlight.fallback.model import LOGITS, FallbackModel
from firstlight.fallback.passes import History
from firstlight.ir.adapters import AdapterOrder
from firstlight.ir.batch import Batch, EncoderOrder, Result, Samples
from firstlight.ir.floats import Array
from firstlight.models.layers.sharding import Shard
from firstlight.runner.trials import trial_batch


class FallbackRunner:
    """Each sequence has its own cache. The scheduler's blocks and slots only account for that memory."""

    def __init__(
        self, model: FallbackModel, target: Target, kernels: dict[str, str], capacity: Capacity, advance: Advance
    ) -> None:
        if target.cpus:
            os.sched_setaffinity(0, target.cpus)
        self._target, self._vocabulary = target, model.network.vocabulary
        self._rows, self._context = capacity.selected, capacity.context
        (program,) = model.programs_of(Shard(), target)
        # Before the weights, so that a GPU's footprint counts them.
        self._sampler = dispatch.load(program, target, kernels, Capacity(self._rows, self._rows, {}))
        self._use_threads()
        self._passes = load_passes(model, target)
        advance(model.external(target).weights)
        self.histories: dict[int, History] = {}
        self._failures: dict[int, str] = {}

    def step(self, batch: Batch) -> Result:
        self._use_threads()
        logits = np.empty((len(batch.selected), self._vocabulary), np.float32)
        rows = np.searchsorted(batch.selected, batch.starts)
        for index, sequence in enumerate(batch.sequences):
            if batch.computed[index] == 0:  # new, or preempted
                self.histories[sequence] = History()
                self._failures.pop(sequence, None)
            tokens = batch.tokens[batch.starts[index] : batch.starts[index + 1]].tolist()
            self._extend(sequence, tokens, logits[rows[index] : rows[index + 1]])
        samples = self._sample(batch, logits)
        samples.failures = dict(self._failures)
        return Result(samples, {})

    def keep_only(self, sequences: Collection[int]) -> None:
        self.histories = {key: item for key, item in self.histories.items() if key in sequences}
        self._failures = {key: item for key, item in self._failures.items() if key in sequences}

    def load_adapter(self, order: AdapterOrder) -> None:
        raise NotImplementedError("the start refuses adapters for a model that runs through transformers")

    def encode(self, order: EncoderOrder) -> bool:
        return True

    def profile(self, with_pictures: bool) -> Footprint:
        if not isinstance(self._sampler, Resizable):
            raise TypeError("only a GPU's memory is measured")
        tokens = min(self._passes.piece, self._context)
        with torch.inference_mode():
            self._passes.extend(History(), [0] * tokens, tokens)
        self._sample(trial_batch([], [1] * self._rows), np.zeros((self._rows, self._vocabulary), np.float32))
        return self._sampler.footprint()

    def settle(self, capacity: Capacity) -> None:
        """The caches grow with their sequences."""

    def _use_threads(self) -> None:
        """The count is each calling thread's own."""
        if self._target.device == "cpu" and torch.get_num_threads() != self._target.threads:
            torch.set_num_threads(self._target.threads)

    def _extend(self, sequence: int, tokens: list[int], logits: Array) -> None:
        """Fills `logits`. Sequences share nothing, so one whose pass fails ends alone."""
        if sequence not in self._failures:
            try:
                with torch.inference_mode():
                    parts = self._passes.extend(self.histories[sequence], tokens, len(logits))
                    if len(logits):
                        logits[:] = torch.cat(parts)[:, : self._vocabulary].cpu().numpy()
                return
            except Exception as error:  # a model's code may raise anything
                self._failures[sequence] = f"transformers failed on this sequence. {summary(error)}"
                log.error("%s", self._failures[sequence])
        logits[:] = 0

    def _sample(self, batch: Batch, logits: Array) -> Samples:
        if not len(logits):
            return Samples.empty(0, 0)
        rows = trial_batch([], [len(logits)])
        selected = np.arange(len(logits), dtype=np.int32)
        own = dataclasses.replace(rows, selected=selected, sampling=batch.sampling, inputs={LOGITS: logits})
        return self._sampler.run(own).samples
