"""Time and peak memory of `firstlight doctor` on large logs: python benchmarks/doctor_logs.py [MEGABYTES ...]"""

import json
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

FAILURE = "\nImportError: libcudart.so.12: cannot open shared object file: No such file or directory\n"
Writer = Callable[[random.Random], str]


def serving(rng: random.Random) -> str:
    return (
        f"(APIServer pid=7) INFO 07-04 13:{rng.randrange(60):02}:00 [loggers.py:118] Engine 000: Running: "
        f"{rng.randrange(256)} reqs, GPU KV cache usage: {rng.random():.1%}\n"
    )


def distinct(rng: random.Random) -> str:
    name = "".join(rng.choices(string.ascii_lowercase, k=32))
    return f"(APIServer pid=7) INFO 07-04 13:00:00 [logger.py:43] Added request chatcmpl-{name} to the vllm queue.\n"


def restarts(rng: random.Random) -> str:
    prefix = f"\x1b[1;36m(Worker pid={rng.randrange(99999)})\x1b[0;0m ERROR 07-04 13:00:00 [core.py:515] "
    frames = f'{prefix}  File "/env/vllm/worker.py", line 9, in load\n{prefix}    return load(model)\n' * 30
    return f"INFO vLLM API server version 0.11.0\n{prefix}Traceback (most recent call last):\n{frames}{FAILURE}"


KINDS: dict[str, Writer] = {
    "serving statistics": serving,
    "every line distinct": distinct,
    "restart loop": restarts,
    "one line: a flattened log": lambda rng: restarts(rng).replace("\n", " "),
    "one line: no spaces": lambda rng: "x" * 4096,
}


def measure(path: Path) -> tuple[float, float, list[str]]:
    started = time.perf_counter()
    command = [sys.executable, "-m", "firstlight", "doctor", str(path), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        findings = json.load(process.stdout)["findings"]
        usage = os.wait4(process.pid, 0)[2]
    return time.perf_counter() - started, usage.ru_maxrss / 1024, [finding["cause"] for finding in findings]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log")
        for megabytes in map(int, sys.argv[1:] or ["10", "100"]):
            for kind, write in KINDS.items():
                rng, size = random.Random(0), 0
                with path.open("w") as log:
                    while size < megabytes * 10**6:
                        size += log.write(write(rng))
                    log.write(FAILURE)
                seconds, peak, causes = measure(path)
                print(f"{megabytes:4} MB  {kind:27} {seconds:5.1f} s  {peak:4.0f} MiB  {', '.join(causes)}", flush=True)


if __name__ == "__main__":
    main()
