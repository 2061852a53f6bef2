"""What the prefix cache promises for windowed and recurrent models, and how little memory it touches for that."""

import random

import pytest

from firstlight.scheduler.groups import SLID_BLOCKS
from firstlight.scheduler.scheduler import Limits
from firstlight.scheduler.sizes import least_blocks
from firstlight.scheduler.states import SNAPSHOTS

from .simulation import Simulation, continuation

KINDS = {"window": ([64], 0), "full window": ([0, 64], 0), "state": ([], 200), "full state": ([0], 200)}
KINDS["full window state"] = ([0, 64], 200)
every_kind = pytest.mark.parametrize("kind", KINDS)


def roomy(kind, tokens=2048, **options):
    windows, slots = KINDS[kind]
    return Simulation(Limits(tokens, 16, 16, dict.fromkeys(windows, 5000), slots, **options))


def text(seed, length):
    return random.Random(seed).choices(range(1000), k=length)


@every_kind
@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize(("tokens", "tail"), [(2048, 3), (2048, 40), (45, 150), (512, 1500)])
def test_prompts_that_share_a_prefix_reuse_it(kind, together, tokens, tail):
    simulation = roomy(kind, tokens)
    first, second, third = (text(0, 300) + text(seed, tail) for seed in (1, 2, 3))
    for batch in [[first, second]] if together else [[first], [second]]:
        simulation.generate(batch)
    simulation.generate([text(4, 3000)])  # it uses up the allowance for blocks that left their window
    assert min(simulation.generate([first, second])) >= len(first) - 40
    assert simulation.generate([third]) == [288]


@every_kind
@pytest.mark.parametrize("tokens", [100, 2048])
@pytest.mark.parametrize("tail", [0, 200])
def test_choices_and_prompts_of_one_batch_compute_their_prefix_once(kind, tokens, tail):
    simulation = roomy(kind, tokens)
    assert simulation.generate([text(0, 1500) + text(seed, tail) for seed in range(1, 13)]) == [0] + [1488] * 11


@every_kind
def test_the_next_turn_reuses_a_prompt_whose_last_tokens_were_rewritten(kind):
    simulation, prompt = roomy(kind), text(0, 403)
    simulation.generate([prompt], new=50)
    simulation.generate([text(1, 3000)])
    assert simulation.generate([prompt[:-6] + text(2, 100)]) == [384]


@pytest.mark.parametrize("kind", ["window", "full window"])
def test_a_window_resumes_at_the_last_block_of_a_prompt_and_of_a_reply(kind):
    simulation, prompt = roomy(kind), text(0, 530)
    simulation.generate([prompt], new=200)
    simulation.generate([text(1, 3000)])
    assert simulation.generate([prompt, continuation(prompt, 200) + text(2, 20)]) == [528, 720]


@every_kind
def test_forgetting_empties_every_pool(kind):
    simulation = roomy(kind)
    simulation.generate([text(0, 300)])
    simulation.scheduler.forget_all()
    assert simulation.generate([text(0, 300)]) == [0]


@every_kind
def test_without_prefix_caching_only_what_runs_is_touched(kind):
    simulation = roomy(kind, prefix_caching=False)
    assert [simulation.generate([text(0, 50)], new=10) for _ in range(5)] == [[0]] * 5
    assert all(set(blocks) == {0, 1, 2, 3} for blocks in simulation.model.blocks.values())
    assert len(simulation.model.slots) <= 1


@pytest.mark.parametrize(("prompt", "new"), [(8000, 4), (20, 2000)])
def test_a_long_sequence_touches_a_bounded_part_of_a_large_windowed_pool(prompt, new):
    simulation = roomy("window", tokens=128)
    simulation.generate([text(0, prompt)], new)
    assert len(simulation.model.blocks[64]) <= least_blocks(64, prompt + new, 128) + SLID_BLOCKS + 6


def test_unrelated_prompts_touch_a_bounded_number_of_slots():
    simulation = roomy("full state")
    for seed in range(60):
        simulation.generate([text(seed, 100)])
    assert simulation.seen["snapshot saved"] == 60
    assert len(simulation.model.slots) <= SNAPSHOTS + 3
    assert simulation.generate([text(59, 100), text(0, 100)]) == [80, 0]


def test_a_snapshot_that_would_spare_little_is_not_saved():
    simulation = roomy("full state")
    simulation.generate([text(0, 30), text(1, 100)])
    simulation.generate([text(1, 100) + text(2, 16)])
    assert simulation.seen["snapshot saved"] == 1


def test_snapshots_keep_no_sequence_waiting():
    simulation = Simulation(Limits(2048, 4, 4, {0: 100}, state_slots=4))
    simulation.generate([text(0, 100), text(1, 100)])
    for seed in range(2, 6):
        simulation.add(text(seed, 100), 4)
    assert len(simulation.scheduler.schedule()) == 4
