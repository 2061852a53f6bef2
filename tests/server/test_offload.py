"""Checks take turns, and end when nobody waits for them."""

import asyncio
import threading

import pytest

from firstlight.errors import RequestError
from firstlight.frontend.jinja import compile_template
from firstlight.frontend.turns import checkpoint
from firstlight.server.offload import Offload

SILENT_LOOP = compile_template("{% for a in rows %}{% for b in rows %}{% set c = b.role %}{% endfor %}{% endfor %}")


class Endless:
    def __init__(self):
        self.began, self.ended = threading.Event(), threading.Event()

    def __call__(self):
        self.began.set()
        try:
            SILENT_LOOP.render(rows=[{"role": "user"}] * 100_000)
        finally:
            self.ended.set()


def test_a_newcomer_passes_endless_checks_which_end_when_their_clients_leave():
    async def main():
        offload, jobs = Offload(), [Endless() for _ in range(60)]
        tasks = [asyncio.create_task(offload.run(job, 30 << 20)) for job in jobs]
        await asyncio.to_thread(jobs[0].began.wait)
        assert await offload.run(lambda: checkpoint() or "answer", 100) == "answer"
        assert sum(job.began.is_set() for job in jobs) == 1, "large ones hold their memory one at a time"
        assert await offload.run(lambda: "a photo", 2 << 20) == "a photo"
        for task in reversed(tasks):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        assert all(job.ended.wait(60) for job in jobs if job.began.is_set())
        assert await offload.run(lambda: 7, 30 << 20) == 7

    asyncio.run(main())


@pytest.mark.parametrize(("in_order", "expected"), [(False, "abc"), (True, "acb")])
def test_a_batchs_jobs_keep_their_order(in_order, expected):
    async def main():
        offload, queued, ran = Offload(in_order), threading.Event(), []
        jobs = [
            (lambda: queued.wait() and ran.append("a"), 0),
            (lambda: ran.append("c"), 9999),
            (lambda: ran.append("b"), 1),
        ]
        tasks = [asyncio.create_task(offload.run(*job)) for job in jobs]
        await asyncio.sleep(0)
        queued.set()
        await asyncio.gather(*tasks)
        return "".join(ran)

    assert asyncio.run(main()) == expected


def test_a_check_has_a_limit_on_its_time():
    with pytest.raises(RequestError, match=r"limit of 0\.05 seconds"):
        asyncio.run(Offload().run(Endless(), 0, 0.05))


def test_a_panic_in_a_library_is_one_requests_error():
    class PanicException(BaseException):
        pass

    def panic():
        raise PanicException

    with pytest.raises(RuntimeError, match="PanicException"):
        asyncio.run(Offload().run(panic, 0))
