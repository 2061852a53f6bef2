import asyncio
import gc
import itertools
import threading
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from firstlight import AsyncEngineArgs, AsyncLLM, EngineError, RequestError, RequestOutputKind, SamplingParams
from support.servers import wait_until

CONTEXT = 100_000  # so that no request ends before a test has aborted it
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)


def make(folder, **settings):
    context = {"max_model_len": CONTEXT, "allow_long_max_model_len": True}
    return AsyncLLM.from_engine_args(AsyncEngineArgs(model=folder, **context, **settings))


@pytest.fixture(scope="module")
def engine(tiny):
    engine = make(tiny, max_num_queued_reqs=4)
    yield engine
    engine.shutdown()


async def collect(engine, params, prompt="Once", request_id="r"):
    return [output async for output in engine.generate(prompt, params, request_id)]


def count(engine, reason):
    return next(item.value for item in engine.get_metrics() if item.labels.get("finished_reason") == reason)


def is_idle(engine):
    return not engine.get_num_unfinished_requests() and not engine._started.engines[0].busy


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_each_output_kind_adds_up_to_what_llm_returns(engine, llm, kind, monkeypatch):
    def step_or_wait():
        """Otherwise a busy machine could merge all the outputs into one."""
        if next(steps) == 10 and kind is not RequestOutputKind.FINAL_ONLY:
            wait_until(lambda: outputs)
        return step()

    async def read():
        async for output in engine.generate("Once upon", SamplingParams(**params, output_kind=kind), "r"):
            outputs.append(output)

    core, steps, outputs = engine._started.engines[0], itertools.count(), []
    step = core.step
    monkeypatch.setattr(core, "step", step_or_wait)
    params = {"n": 2, "seed": 3, "max_tokens": 40, "ignore_eos": True, "logprobs": 1, "prompt_logprobs": 1}
    (whole,) = llm.generate("Once upon", SamplingParams(**params), use_tqdm=False)
    asyncio.run(read())
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    assert (len(outputs) == 1) == (kind is RequestOutputKind.FINAL_ONLY)
    assert outputs[0].prompt_logprobs == whole.prompt_logprobs
    for expected in whole.outputs:
        parts = [part for output in outputs for part in output.outputs if part.index == expected.index]
        if kind is RequestOutputKind.DELTA:
            assert "".join(part.text for part in parts) == expected.text
            assert [token for part in parts for token in part.token_ids] == expected.token_ids
            assert [entry for part in parts for entry in part.logprobs] == expected.logprobs
            assert parts[-1].cumulative_logprob == pytest.approx(expected.cumulative_logprob)
        else:
            assert (parts[-1].text, parts[-1].logprobs) == (expected.text, expected.logprobs)
            assert all(part.token_ids == expected.token_ids[: len(part.token_ids)] for part in parts)
    sizes = [sum(len(part.token_ids) for part in output.outputs) for output in outputs]
    assert kind is RequestOutputKind.DELTA or sizes == sorted(set(sizes))  # later tokens changed no earlier output


def test_loops_on_several_threads_share_it_and_no_queue_is_full(engine, llm):
    prompts, params = [f"Number {index}" for index in range(20)], SamplingParams(temperature=0, max_tokens=5)

    async def gather():
        streams = await asyncio.gather(*(collect(engine, params, prompt, "one id for all") for prompt in prompts))
        return [outputs[-1].outputs for outputs in streams]

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: asyncio.run(gather()), range(3)))
    assert results == [[output.outputs for output in llm.generate(prompts, params, use_tqdm=False)]] * 3


@pytest.mark.parametrize(("own", "aborted"), [("a", ["a", "unknown"]), (uuid.UUID(int=1),) * 2])
def test_abort_gives_a_last_output_and_spares_the_others(engine, own, aborted):
    async def main():
        other = asyncio.create_task(collect(engine, SamplingParams(max_tokens=50, ignore_eos=True), request_id="b"))
        await anext(stream := engine.generate("Once", ENDLESS, own))
        await engine.abort(aborted)
        return [output async for output in stream][-1], (await other)[-1]

    last, other = asyncio.run(main())
    assert (last.finished, last.outputs[0].finish_reason) == (True, "abort")
    assert last.outputs[0].token_ids
    assert len(other.outputs[0].token_ids) == 50
    wait_until(lambda: is_idle(engine))


@pytest.mark.parametrize("way", ["cancel", "break", "close the loop"])
def test_a_reader_that_leaves_frees_its_work(engine, way):
    async def read(stream):
        await anext(stream)
        if way == "cancel":
            asyncio.current_task().cancel()
            async for _ in stream:
                pass

    before, stream = count(engine, "abort"), engine.generate("Once", ENDLESS, "r")
    if way == "cancel":
        with pytest.raises(asyncio.CancelledError):
            asyncio.run(read(stream))
    elif way == "break":
        asyncio.run(read(stream))
    else:
        loop = asyncio.new_event_loop()
        loop.run_until_complete(read(stream))
        loop.close()
    wait_until(lambda: is_idle(engine))
    assert count(engine, "abort") == before + 1


def test_a_wrong_request_fails_alone(engine):
    impossible = SamplingParams(allowed_token_ids=[2], min_tokens=3)

    async def main():
        calls = collect(engine, ENDLESS, [5] * CONTEXT), collect(engine, impossible), collect(engine, SamplingParams())
        return await asyncio.gather(*calls, return_exceptions=True)

    too_long, stuck, fine = asyncio.run(main())
    assert (type(too_long), type(stuck), fine[-1].finished) == (RequestError, RequestError, True)
    assert "No token is allowed" in str(stuck)


@pytest.mark.parametrize(("mode", "ending"), [("keep", "length"), ("wait", "length"), ("abort", "abort")])
def test_a_pause_stops_the_steps_and_holds_newcomers(engine, mode, ending):
    def generated():
        return next(item.value for item in engine.get_metrics() if item.name == "vllm:generation_tokens")

    async def main():
        stream = engine.generate(
            "Once", ENDLESS if mode == "abort" else SamplingParams(max_tokens=300, ignore_eos=True), "old"
        )
        await anext(stream)
        await engine.pause_generation(mode=mode)
        before, newcomer = generated(), asyncio.create_task(collect(engine, SamplingParams()))
        await asyncio.sleep(0.05)
        assert (generated(), newcomer.done(), await engine.is_paused()) == (before, False, True)
        await engine.resume_generation()
        return [output async for output in stream][-1], (await newcomer)[-1]

    old, new = asyncio.run(main())
    assert old.outputs[0].finish_reason == ending
    assert new.outputs[0].finish_reason in ("stop", "length")


def test_a_pause_that_waits_ends_what_an_earlier_one_kept(engine):
    async def main():
        await anext(stream := engine.generate("Once", SamplingParams(max_tokens=300, ignore_eos=True), "r"))
        await engine.pause_generation(mode="keep")
        await asyncio.wait_for(engine.pause_generation(mode="wait"), 120)
        outputs = [output async for output in stream]
        await engine.resume_generation()
        return outputs[-1]

    assert len(asyncio.run(main()).outputs[0].token_ids) == 300


def test_a_forked_child_gets_an_error_and_does_not_wait(engine, monkeypatch):
    monkeypatch.setattr(engine._relay, "_pid", -1)
    with pytest.raises(EngineError, match="after the fork"):
        asyncio.run(collect(engine, SamplingParams()))


def test_older_scripts_await_the_tokenizer_and_the_config(engine):
    async def main():
        return await engine.get_tokenizer(), await engine.get_model_config()

    tokenizer, config = asyncio.run(main())
    assert (tokenizer, config.max_model_len) == (engine.get_tokenizer(), CONTEXT)


def test_shutdown_ends_open_requests_and_frees_the_model(tiny):
    engine = make(tiny)
    core = weakref.ref(engine._started.engines[0])

    async def main():
        async for _ in engine.generate("Once", ENDLESS, "r"):
            engine.shutdown()

    for _ in range(2):
        with pytest.raises(EngineError, match="shut down"):
            asyncio.run(main())
    gc.collect()
    assert (engine.is_running, core()) == (False, None)


def test_a_forgotten_engine_stops_its_thread(tiny):
    before = set(threading.enumerate())
    engine = make(tiny)
    (thread,) = (item for item in set(threading.enumerate()) - before if item.name == "firstlight-engine")
    asyncio.run(collect(engine, SamplingParams()))
    del engine
    wait_until(lambda: not thread.is_alive(), 20)


def test_a_dead_engine_tells_every_caller_why(tiny, monkeypatch):
    engine = make(tiny)
    monkeypatch.setattr(engine._started.engines[0], "step", lambda: 1 / 0)
    for call in (lambda: collect(engine, ENDLESS), engine.check_health, engine.reset_prefix_cache):
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            asyncio.run(call())
    assert engine.errored
