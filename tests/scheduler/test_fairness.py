"""Who gets what of a step."""

import pytest

from firstlight.scheduler.budget import Allowance, Costs
from firstlight.scheduler.scheduler import Limits

from .simulation import Simulation


def simulate(allowance=(1000, 1000), tokens=200, sequences=8, blocks=500, rows=16, **options):
    return Simulation(Limits(tokens, sequences, rows, {0: blocks}, **options), allowance=Allowance(*allowance))


def shares(simulation):
    simulation.step()
    return {chunk.sequence: len(chunk.tokens) for chunk in simulation.last}


def started(simulation, *arguments, **options):
    sequence = simulation.add(*arguments, **options)
    while not sequence.is_decoding:
        simulation.step()
    return sequence


def test_a_prompt_is_read_in_small_chunks_only_beside_a_stream():
    simulation = simulate((30, 1000))
    stream, prompt = started(simulation, [2], 50), simulation.add([1] * 900, 1)
    assert shares(simulation) == {stream: 1, prompt: 30}
    simulation.end(stream)
    assert shares(simulation) == {prompt: 200}


def test_further_choices_get_half_the_allowance_beside_a_stream():
    simulation = simulate((30, 1000))
    stream, prompt = started(simulation, [2], 50), simulation.add([1] * 900, 1, tier=1)
    assert shares(simulation) == {stream: 1, prompt: 15}


def test_further_choices_go_on_beside_a_long_prompt():
    simulation = simulate((30, 1000))
    choices = [started(simulation, [2], 90, tier=min(place, 1)) for place in range(7)]
    prompt = simulation.add([1] * 900, 1)
    assert shares(simulation) == dict.fromkeys(choices[:6], 1) | {prompt: 20}


def test_chunks_shrink_as_attention_grows():
    simulation = simulate((100, 100), costs=Costs(attention=0.01))
    prompt = simulation.add([1] * 900, 1)
    while prompt.left > 20:
        start, size = prompt.computed, shares(simulation)[prompt]
        assert sum(1 + position / 100 for position in range(start, start + size)) == pytest.approx(105, abs=6)


def test_a_short_arrival_passes_long_prompts_and_its_stream_comes_before_them():
    simulation = simulate()
    first, second = simulation.add([1] * 900, 1), simulation.add([2] * 900, 1)
    simulation.step()
    short = simulation.add([0] * 10, 5)
    assert shares(simulation) == {first: 190, short: 10}
    assert shares(simulation) == {first: 199, short: 1}
    assert not second.running


def test_a_prompt_of_lower_priority_does_not_pass():
    simulation = simulate()
    first = simulation.add([1] * 900, 1)
    simulation.step()
    simulation.add([0] * 10, 5, priority=1)
    assert shares(simulation) == {first: 200}


def test_the_threshold_caps_each_prompt():
    simulation = simulate(prompt_tokens=64)
    prompts = [simulation.add([token] * 300, 1) for token in range(2)]
    assert shares(simulation) == dict.fromkeys(prompts, 64)


@pytest.mark.parametrize("limit", ["tokens", "rows"])
def test_drafts_starve_no_stream_and_no_arrival(limit):
    simulation = simulate(**{limit: 8})
    drafter, stream = started(simulation, [1], 900, drafts=30), started(simulation, [2], 900)
    assert shares(simulation) == {drafter: 7, stream: 1}
    arrival = simulation.add([0, 0], 1)
    assert shares(simulation) == {drafter: 4, stream: 1, arrival: 2}


@pytest.mark.parametrize("limit", [{"sequences": 6}, {"blocks": 6}])
def test_further_choices_make_way_for_a_newcomer(limit):
    simulation = simulate(**limit)
    choices = [simulation.add([place], 12, tier=place // 2) for place in range(6)]
    assert len(shares(simulation)) == 6
    newcomer = simulation.add([1, 2], 3)
    assert set(shares(simulation)) == {*choices[:5], newcomer}
    simulation.finish()


def test_a_sequence_that_waits_at_a_barrier_holds_up_no_other():
    simulation = simulate()
    at_once, later, free = (simulation.add([token] * 40, 2) for token in range(3))
    at_once.barrier, later.barrier = (lambda start: start), (lambda start: 25)
    assert shares(simulation) == {later: 25, free: 40}
    assert shares(simulation) == {free: 1}
    at_once.barrier = later.barrier = None
    simulation.finish()
