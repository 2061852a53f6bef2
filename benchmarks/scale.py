"""Measures a model at its usual size of work and at ten times that.

python benchmarks/scale.py MODEL
"""

import sys
import time

from launching import NAME, firstlight_command, launched

from firstlight.bench.workloads import Workload, measure

WORKLOADS = [
    *(Workload(f"a prompt of {length:,}", 1, length, 33) for length in (1_000, 10_000)),
    *(Workload(f"{users} users", users, 16, 32) for users in (16, 160)),
]
IDLE_SECONDS = 5


def main() -> None:
    print("| Work | Prompt tokens/s | Between tokens (ms) | Output tokens/s | MiB |\n|---|---|---|---|---|")
    flags = ["--max-model-len", "10100", "--allow-long-max-model-len", "--no-enable-prefix-caching"]
    for workload in WORKLOADS:
        with launched(firstlight_command(sys.argv[1], *flags)) as server:
            server.client.complete(NAME, 4, 10)
            found = measure(server.client, NAME, workload, 1)
            keys = "prompt_tokens_per_second", "time_between_tokens_ms", "output_tokens_per_second"
            cells = " | ".join(f"{value:,.0f}" for value in (*map(found.get, keys), server.memory_mib()))
            print(f"| {workload.name} | {cells} |", flush=True)
            if workload is WORKLOADS[-1]:
                before = sum(server.process.cpu_times()[:2])
                time.sleep(IDLE_SECONDS)
                print(f"Idle: {sum(server.process.cpu_times()[:2]) - before:.2f} CPU seconds in {IDLE_SECONDS}")


if __name__ == "__main__":
    main()
