"""Measures what splitting a model costs in speed, and each rank's peak memory against its share of the weights.

python benchmarks/sharding.py MODEL
"""

import json
import re
import subprocess
import sys
from pathlib import Path

from launching import NAME, firstlight_command, launched

from firstlight.bench.workloads import Workload, measure

SPLITS = {"One rank": [], "TP 2": ["-tp", "2"], "PP 2": ["-pp", "2"]}
DECODE, PREFILL = Workload("decode", 1, 16, 64), Workload("prefill", 1, 512, 1)
ROUNDS = 3


def peak_mib(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def main() -> None:
    model = sys.argv[1]
    print("| Split | Decode | Prefill | Weights a rank (MiB) | Each rank's peak (MiB) |\n|---|---|---|---|---|")
    for name, flags in SPLITS.items():
        planning = [sys.executable, "-m", "firstlight", "plan", model, "--json", *flags]
        weights = json.loads(subprocess.check_output(planning))["weight_bytes_per_device"] / 2**20
        with launched(firstlight_command(model, *flags)) as server:
            decode = measure(server.client, NAME, DECODE, ROUNDS)["output_tokens_per_second"]
            prefill = measure(server.client, NAME, PREFILL, ROUNDS)["prompt_tokens_per_second"]
            peaks = ", ".join(f"{peak_mib(rank.pid):,.0f}" for rank in server.process.children() or [server.process])
        print(f"| {name} | {decode:.1f} | {prefill:.0f} | {weights:,.0f} | {peaks} |", flush=True)


if __name__ == "__main__":
    main()
