"""Collectives through shared memory, between bare processes."""

import multiprocessing
import os

import numpy as np
import pytest

from firstlight.backends.cpu import shared_group
from firstlight.errors import LinkError
from firstlight.ir import ops
from firstlight.ir.values import Value

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def exit_codes(rank_main, size, stages, monkeypatch):
    monkeypatch.setattr(shared_group, "MAILBOX_BYTES", 4096 + 4 * 256)  # so that rounds end in mid-row
    rendezvous, context = shared_group.open_memory(), multiprocessing.get_context("fork")

    def main(rank):
        rank_main(shared_group.SharedGroup(rendezvous, rank, size, stages), rank)

    ranks = [context.Process(target=main, args=(rank,)) for rank in range(size * stages)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(60)
        rank.kill()
    os.close(int(os.path.basename(rendezvous.path)))
    return [rank.exitcode for rank in ranks]


def test_sums_gathers_and_sends_of_many_rounds(monkeypatch):
    parts, widths = np.random.default_rng(0).normal(size=(3, 9, 50)).astype(np.float32), (50, 7, 33)

    def rank_main(group, rank):
        own, x, whole = rank % 3, Value(50), Value(sum(widths))
        narrow = Value(widths[own])
        rows = {x: parts[own].copy() * (rank < 3), narrow: parts[own, :, : widths[own]]}
        rows[whole] = np.zeros((9, whole.width), np.float32)
        group.exchange(ops.Send(x) if rank < 3 else ops.Receive(x), rows.get)
        group.exchange(ops.AllReduce(x, x), rows.get)
        np.testing.assert_array_equal(rows[x], parts[0] + parts[1] + parts[2])
        group.exchange(ops.Gather(narrow, None if own else whole, widths), rows.get)
        expected = np.hstack([part[:, :width] for part, width in zip(parts, widths, strict=True)])
        np.testing.assert_array_equal(rows[whole], expected * (own == 0))

    assert exit_codes(rank_main, 3, 2, monkeypatch) == [0] * 6


@pytest.mark.parametrize(("size", "stages"), [(2, 1), (1, 2)])
def test_a_rank_stops_waiting_for_a_dead_one(size, stages, monkeypatch):
    def rank_main(group, rank):
        if rank == 0:
            os._exit(7)
        x = Value(4)
        with pytest.raises(LinkError, match="has ended"):
            group.exchange(ops.AllReduce(x, x) if size > 1 else ops.Receive(x), {x: np.ones((1, 4), np.float32)}.get)

    assert exit_codes(rank_main, size, stages, monkeypatch) == [7, 0]
