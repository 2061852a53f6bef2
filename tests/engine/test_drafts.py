"""Speculation with a draft model, and with an MTP layer."""

import json
import math
import random

import pytest

from firstlight import LLM, SamplingParams, StartError
from firstlight.cli import plan as plan_command
from firstlight.engine.drafting import rounds
from firstlight.engine.drafting.drafter import Guess
from firstlight.engine.drafting.payoff import Payoff
from firstlight.scheduler.sequence import Chunk, Order, Sequence
from support import checkpoints, pictures
from support.prediction import predicted_logprobs, write_predicting
from support.same_bits import fingerprint

slow = pytest.mark.slow
MTP = {"method": "qwen3_5_mtp", "num_speculative_tokens": 3}
CRAMPED = {"max_num_batched_tokens": 23, "kv_cache_memory_bytes": "700K", "max_model_len": 128}
PROMPTS = ["a long shared opening, and then: " + end for end in ("deed fed", "feed", "a b c", "ddd")]
PARAMS = [
    SamplingParams(temperature=0, max_tokens=70, ignore_eos=True, logprobs=2),
    SamplingParams(seed=1, temperature=0.3, max_tokens=70, ignore_eos=True, n=2),
    SamplingParams(temperature=0, max_tokens=70, ignore_eos=True, repetition_penalty=1.1),
    SamplingParams(temperature=0, max_tokens=9, prompt_logprobs=0),
]


@pytest.fixture
def eager(monkeypatch):
    """Every draft is as long as it may be, whatever the clock says."""
    monkeypatch.setattr(Payoff, "is_measured", True)
    monkeypatch.setattr(Payoff, "is_worth_a_row", lambda *_: True)
    monkeypatch.setattr(Payoff, "is_worth_a_pass", lambda *_: True)


@pytest.fixture(scope="module")
def predicting(family, tmp_path_factory):
    return lambda name: write_predicting(family(name), tmp_path_factory.mktemp("mtp") / "model")


def drafted_by(folder, tokens=4):
    return {"model": str(folder), "num_speculative_tokens": tokens}


def answers(llm, prompts=PROMPTS, params=PARAMS):
    return [fingerprint(item) for item in llm.generate(prompts, params, use_tqdm=False)]


def planned(capsys, folder, config, *flags):
    plan_command.run([str(folder), "--json", *flags, *(["-sc", json.dumps(config)] if config else [])])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("name", [None, *(pytest.param(name, marks=slow) for name in ("qwen3.5 text", "gemma3 text"))])
def test_a_model_that_drafts_for_itself_changes_no_bit(tiny, family, eager, name):
    folder = family(name) if name else tiny
    expected = answers(LLM(folder))
    for flags in ({}, CRAMPED):
        llm = LLM(folder, speculative_config=drafted_by(folder), **flags)
        assert answers(llm) == expected
        assert answers(llm) == expected  # from the prefix caches
        engine = llm._engines[0]
        assert 0.1 * engine.stats.draft_tokens < engine.stats.accepted_tokens < engine.stats.draft_tokens
        own = engine._rounds.drafter._scheduler
        own.audit()
        assert not own.running + own.waiting
    assert engine.scheduler.preemptions


@slow
@pytest.mark.parametrize("name", ["qwen3.5 text", "gemma3 text"])
def test_a_draft_models_guesses_are_its_own_greedy_tokens(family, eager, monkeypatch, name):
    """Rejected drafts must leave nothing behind in its state or its windows."""
    draft, seen = family(name), []
    keep = rounds.Rounds.note_tokens

    def noted(self, sequence, known, room):
        seen.append((sequence.tokens[:known], [guess.token for guess in self._guesses.get(sequence, ())]))
        keep(self, sequence, known, room)

    monkeypatch.setattr(rounds.Rounds, "note_tokens", noted)
    answers(LLM(family("granite3"), speculative_config=drafted_by(draft)), PROMPTS[:1], PARAMS[0])
    monkeypatch.setattr(rounds.Rounds, "note_tokens", keep)
    cases = [(tokens, guesses) for tokens, guesses in seen if len(guesses) == 4]
    fresh = LLM(family("granite3"), speculative_config=drafted_by(draft), enable_prefix_caching=False)
    drafter = fresh._engines[0]._rounds.drafter
    assert len(cases) > 30
    for tokens, guesses in cases:
        for count, guess in enumerate(guesses):
            sequence = Sequence(tokens + guesses[:count], Order(0, 0, 0), 0)
            assert drafter.begin([], None, {sequence: 1})[sequence].token == guess
            drafter.forget(sequence)


@slow
@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5 moe"])
def test_the_mtp_layer_agrees_with_transformers_decoder_layer(predicting, eager, monkeypatch, name):
    (folder, layer), seen = predicting(name), []
    keep = rounds.Rounds.note_tokens

    def noted(self, sequence, known, room):
        seen.append((sequence.tokens[:known], self._guesses.get(sequence, ())))
        keep(self, sequence, known, room)

    monkeypatch.setattr(rounds.Rounds, "note_tokens", noted)
    llm = LLM(folder, speculative_config=MTP, max_num_batched_tokens=23)
    for _ in range(2):  # the second time from the prefix cache
        answers(llm, PROMPTS[:2], SamplingParams(temperature=0, max_tokens=14, ignore_eos=True))
    errors = []
    for tokens, guesses in [item for item in seen if len(item[1]) == 3][::3]:
        expected = predicted_logprobs(folder, layer, tokens, [guess.token for guess in guesses])
        for guess, logprobs in zip(guesses, expected, strict=True):
            errors.append(
                max(abs(math.log(guess.confidence) - logprobs[guess.token]), logprobs.max() - logprobs[guess.token])
            )
    assert len(errors) > 30
    assert sum(errors) / len(errors) < 0.08  # the output layer is rounded to FP8


@slow
def test_mtp_changes_no_bit_with_pictures_preemption_and_the_prefix_cache(predicting, eager):
    folder, _ = predicting("qwen3.5")
    prompts = [pictures.prompt_with(pictures.noise(96, 64)), *PROMPTS[1:]]
    expected = answers(LLM(folder), prompts)
    for flags in ({}, CRAMPED | {"kv_cache_memory_bytes": "600K"}):
        llm = LLM(folder, speculative_config=MTP, **flags)
        assert answers(llm, prompts) == answers(llm, prompts) == expected
        assert llm._engines[0].stats.draft_tokens > 100
        llm._engines[0].scheduler.audit()
    assert llm._engines[0].scheduler.preemptions


@slow
def test_a_gguf_file_drafts_for_a_model_that_sees(seeing, tmp_path, eager):
    from support.gguf_files import write_gguf

    small = checkpoints.write_random(tmp_path / "small", "qwen3", head_dim=64, hidden_size=256, intermediate_size=256)
    pictures.write_tokenizer_and_processor(small)
    file, _ = write_gguf(small, tmp_path / "gguf", "qwen3")
    prompts = [pictures.prompt_with(pictures.noise(96, 64)), *PROMPTS[1:]]
    llm = LLM(seeing, speculative_config=drafted_by(file))
    assert answers(llm, prompts) == answers(LLM(seeing), prompts)
    assert llm._engines[0].stats.draft_tokens > 100


@slow
def test_an_interrupted_draft_leaves_nothing_behind(tiny, eager, monkeypatch):
    llm = LLM(tiny, speculative_config=drafted_by(tiny))
    expected = answers(llm)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr("firstlight.engine.drafting.model.ModelDrafter.extend", interrupt)
        answers(llm)
    assert answers(llm) == expected


@slow
@pytest.mark.parametrize("flags", [{}, {"dtype": "float32"}])
@pytest.mark.parametrize("method", ["draft_model", "mtp"])
def test_an_abort_between_a_step_and_its_drafts_harms_nobody(predicting, eager, monkeypatch, method, flags):
    folder, _ = predicting("qwen3.5 text")
    llm = LLM(folder, speculative_config=MTP if method == "mtp" else drafted_by(folder), **flags)
    engine, requests = llm._engines[0], []
    add = engine.add
    monkeypatch.setattr(engine, "add", lambda request: requests.append(request) or add(request))
    expected = answers(llm, PROMPTS, SamplingParams(temperature=0, max_tokens=20, ignore_eos=True))[-1][1][0][0]
    for request in requests:
        add(request)
    deltas = []
    for step in range(100):
        deltas += engine.step()
        if step in (2, 3, 4):
            engine.abort(requests[step - 2])
    assert [delta.tokens for delta in deltas] == [list(expected)]
    assert engine.stats.draft_tokens > 50
    assert engine.scheduler.usage == 0


@slow
@pytest.mark.parametrize("layout", ["block", "broken"])
def test_an_mtp_layer_may_be_quantized_and_a_broken_one_is_left_out(predicting, tmp_path, capsys, layout):
    folder, _ = predicting("qwen3.5 moe" if layout == "broken" else "qwen3.5")
    if layout == "broken":
        tensors = {name: item for name, item in checkpoints.read_tensors(folder).items() if name != "mtp.norm.weight"}
        plan = planned(capsys, checkpoints.rewrite(folder, tmp_path / "broken", tensors), MTP)
        assert "no tensor mtp.norm.weight" in plan["notices"][0]
    else:
        assert planned(capsys, checkpoints.write_fp8(folder, tmp_path, layout)[0], MTP)["draft"]["weight_bytes"]


def test_a_draft_with_another_tokenizer_is_refused(tiny, tiny_copy):
    checkpoints.write_tokenizer(tiny_copy, [*checkpoints.SPECIAL, "<|extra|>"])
    with pytest.raises(StartError, match=r"(?s)another tokenizer.*token 4 is.*fix: choose a smaller model"):
        LLM(tiny, speculative_config=drafted_by(tiny_copy))


def test_the_plan_counts_the_draft(tiny, capsys):
    flags = "--kv-cache-memory-bytes", "64M"
    plain = planned(capsys, tiny, None, *flags)
    plan = planned(capsys, tiny, drafted_by(tiny) | {"max_model_len": "512", "enforce_eager": True}, *flags)
    assert plan["weight_bytes_per_device"] - plain["weight_bytes_per_device"] == plan["draft"]["weight_bytes"]
    assert plan["draft"]["weight_bytes"] < 0.6 * plain["weight_bytes_per_device"]
    assert plan["kv_cache_bytes_per_device"] + plan["draft"]["cache_bytes"] == pytest.approx(64e6, rel=0.05)
    assert "--speculative-config.enforce_eager" in plan["notices"][0]
    assert "context is 512 tokens" in plan["notices"][1]


@pytest.mark.parametrize(
    ("config", "flags", "reason"),
    [
        ({"method": "eagle3", "model": "no/download", "attention_backend": "FLASH_ATTN"}, [], "has no eagle3"),
        (drafted_by("no/Llama-EAGLE3"), [], "has no eagle3"),
        (drafted_by("no/download") | {"parallel_drafting": True}, [], "has no parallel_drafting"),
        ({"method": "deepseek_mtp"}, [], "no MTP layer for Qwen3ForCausalLM"),
        (drafted_by("no/download"), ["-dp", "2"], "only in one process"),
    ],
)
def test_a_kind_that_cannot_run_gets_one_notice(tiny, capsys, config, flags, reason):
    plan = planned(capsys, tiny, config, *flags)
    (notice,) = [notice for notice in plan["notices"] if "speculat" in notice]
    assert reason in notice
    assert plan["draft"] is None


@slow
def test_a_checkpoint_without_its_mtp_layer_is_served(family, capsys):
    assert "has no MTP layer" in planned(capsys, family("qwen3.5 text"), MTP)["notices"][0]
    assert answers(LLM(family("qwen3.5 text"), speculative_config=MTP))[0][1][0][0]


class Simulation:
    """A drafter and a clock. A step takes a second for its weights, or a twelfth for each row if that is longer."""

    def __init__(self, monkeypatch):
        self.now, self.rows, self.acceptance, self._random = 0.0, 0, 0.0, random.Random(0)
        monkeypatch.setattr(rounds, "time", self)
        self._rounds = rounds.Rounds(rounds.Drafting(lambda: self, 6, 32, 2), None)

    def monotonic(self):
        return self.now

    def begin(self, ran, scheduler, wanted):
        return self.extend(wanted)

    def extend(self, drafts):
        self.rows = len(drafts)
        self.now += 0.06 * max(1, self.rows / 8) * bool(drafts)
        return {sequence: Guess(int(self._random.random() < self.acceptance), 0.7) for sequence in drafts}

    def speedup(self, users, acceptance, steps=300):
        sequences = [Sequence([1], Order(0, 0, user), 0, is_decoding=True) for user in range(users)]
        began, self.acceptance = self.now, acceptance
        for _ in range(steps):
            ran = [(Chunk(item, 0, [1, *item.drafts], 1, {}, None), ()) for item in sequences]
            seconds = max(1, sum(len(chunk.tokens) for chunk, _ in ran) / 12)
            self.now += seconds
            self._rounds.note_step(ran, seconds)
            for item in sequences:
                known = len(item.tokens)
                item.tokens, item.drafts = item.tokens + [1] * ([*item.drafts, 0].index(0) + 1), []
                self._rounds.note_tokens(item, known, 99)
            self._rounds.draft()
        return sum(len(item.tokens) - 1 for item in sequences) / users * max(1, users / 12) / (self.now - began)


def test_drafts_follow_the_acceptance_and_the_load_down_to_none_and_back(monkeypatch):
    simulation = Simulation(monkeypatch)
    assert simulation.speedup(1, 0.8) > 2.2
    assert simulation.speedup(1, 0) > 0.96
    assert simulation.speedup(1, 0.8) > 2
    assert simulation.speedup(16, 0.8) > 0.96
    assert simulation.speedup(1, 0.8) > 2.2
