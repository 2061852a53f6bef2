"""Beam search, against transformers and against trying every sequence."""

import itertools
import queue

import pytest

from firstlight import StructuredOutputsParams
from firstlight.config.sampling import BeamSearchParams, SamplingParams
from firstlight.engine.beams import BeamSearch, beam_request
from firstlight.engine.loop import EngineLoop
from support import checkpoints
from support.scripted import scripted_engine
from support.servers import wait_until

PROMPT = [40, 90, 17, 200, 33, 64, 7, 150] * 3


@pytest.fixture(scope="module")
def started(tiny):
    with scripted_engine(tiny) as server:
        yield server.started


def run(engine, requests):
    for request in requests:
        engine.add(request)
    return [delta for _ in iter(lambda: engine.busy, False) for delta in engine.step()]


def search(started, prompt=PROMPT, **params):
    request = beam_request(started.intake, "b", started.intake.prompt(prompt), BeamSearchParams(**params))
    beams = BeamSearch(request)
    while requests := beams.next_requests():
        beams.absorb(run(started.engines[0], requests))
    return beams.results()


def logprob_of(started, tokens):
    intake = started.intake
    pattern = intake.pattern(SamplingParams(max_tokens=0, prompt_logprobs=0))
    (delta,) = run(started.engines[0], [intake.request("s", intake.prompt(PROMPT + list(tokens)), pattern)])
    return sum(scored.logprob for scored in delta.prompt_logprobs[-len(tokens) :])


def test_a_beam_wide_enough_finds_the_likeliest_sequences(started):
    letters = [70, 71, 72]
    every = {tokens: logprob_of(started, tokens) for tokens in itertools.product(letters, repeat=3)}
    found = search(started, beam_width=9, max_tokens=3, allowed_token_ids=letters)
    assert [tuple(delta.tokens) for delta in found] == sorted(every, key=every.get, reverse=True)[:9]
    for delta in found:
        assert sum(scored.logprob for scored in delta.logprobs) == pytest.approx(every[tuple(delta.tokens)], abs=1e-4)
        assert (delta.text, delta.finish_reason) == (started.intake.tokenizer.decode(delta.tokens), "length")


def test_a_grammar_holds_and_may_leave_fewer_beams(started):
    choices = StructuredOutputsParams(choice=["yes", "yet", "no"])
    found = search(started, beam_width=5, max_tokens=9, structured_outputs=choices)
    assert sorted((delta.text, delta.finish_reason) for delta in found) == [
        (text, "stop") for text in ("no", "yes", "yet")
    ]
    assert [delta.unfound for delta in found] == [0, 0, 2]


@pytest.fixture(scope="module")
def ending(tiny, tmp_path_factory):
    """The same model, for which a tenth of all tokens end a reply; and transformers' copy of it."""
    import torch
    from transformers import AutoModelForCausalLM

    folder = checkpoints.copy(tiny, tmp_path_factory.mktemp("ending") / "model")
    checkpoints.edit_json(folder / "generation_config.json", eos_token_id=list(range(2, 331, 10)))
    with scripted_engine(folder, dtype="float32") as server:
        yield server.started, AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("length_penalty", [1.0, 0.0, 2.0, -1.0])
@pytest.mark.parametrize("width", [2, 5])
def test_beams_are_those_of_transformers(ending, width, length_penalty):
    import torch

    (started, model), reasons = ending, set()
    for prompt in (PROMPT, PROMPT[3:9], [99], [5, 6, 7]):
        options = {"num_beams": width, "num_return_sequences": width, "length_penalty": length_penalty}
        expected = model.generate(
            torch.tensor([prompt]), max_new_tokens=12, return_dict_in_generate=True, output_scores=True, **options
        )
        found = search(started, prompt, beam_width=width, max_tokens=12, length_penalty=length_penalty)
        lengths = (expected.beam_indices >= 0).sum(1).tolist()
        assert [delta.tokens for delta in found] == [
            row[len(prompt) :][:length] for row, length in zip(expected.sequences.tolist(), lengths, strict=True)
        ]
        scores = [sum(item.logprob for item in delta.logprobs) / len(delta.tokens) ** length_penalty for delta in found]
        assert scores == pytest.approx(expected.sequences_scores.tolist(), rel=1e-3)
        reasons |= {delta.finish_reason for delta in found}
    assert "stop" in reasons


def test_the_loop_runs_a_search_and_an_abort_leaves_nothing(started):
    intake, (engine,), published = started.intake, started.engines, queue.SimpleQueue()
    expected = search(started, beam_width=3, max_tokens=5)
    endless, short = (
        beam_request(intake, "b", intake.prompt(PROMPT), BeamSearchParams(3, most, ignore_eos=most > 5))
        for most in (2000, 5)
    )
    loop = EngineLoop(engine, published.put, published.put)
    loop.add(endless)
    loop.add(short)
    assert [(delta.request, delta.tokens) for delta in published.get(timeout=60)] == [
        (short, delta.tokens) for delta in expected
    ]
    loop.abort(endless)
    wait_until(lambda: not (loop._searches or engine.busy))
    loop.stop(10)
    assert (published.empty(), engine.scheduler.usage) == (True, 0)
