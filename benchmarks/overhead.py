"""Measures the share of a step that is not the model: top-p sampling, scheduling, detokenizing and streaming HTTP.

python benchmarks/overhead.py MODEL
"""

import json
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from firstlight.config.resolve import resolve
from firstlight.server.address import listen, url_of
from firstlight.server.serve import serving_in_background
from firstlight.startup.start import start

BODY = {"prompt": [1000], "max_tokens": 32, "ignore_eos": True, "temperature": 1, "top_p": 0.9, "stream": True}


def main() -> None:
    started = start(resolve({"model": sys.argv[1], "kernels": "cpu", "log_level": "error"}))
    tape, program = started.engines[0].workers.runner.executable, started.plan.programs[0]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with listen("127.0.0.1", 0) as listener, serving_in_background(started, listener):

        def ask(_: int) -> None:
            opener.open(f"{url_of(listener)}/v1/completions", json.dumps(BODY).encode()).read()

        ask(0)
        for users in (1, 16):
            seconds, began = np.zeros(sum(op.has_kernel for op in program.ops)), time.perf_counter()
            tape.seconds = seconds
            with ThreadPoolExecutor(users) as clients:
                list(clients.map(ask, range(users)))
            wall = time.perf_counter() - began
            print(f"{users:2} at once: sampling {seconds[-1] / wall:.1%}, the server {1 - seconds.sum() / wall:.1%}")


if __name__ == "__main__":
    main()
