"""Races firstlight against other servers, taking turns, so that a machine's drift falls on all alike.

    python benchmarks/race.py --ours BF16=MODEL --peers 'llama.cpp=llama-server -m MODEL.gguf -a m --port {port}'

A peer's command must serve a model named m on 127.0.0.1:{port}. Figures are medians over the rounds.
"""

import argparse
import json
import statistics
from pathlib import Path

from launching import NAME, firstlight_command, launched

from firstlight.bench.workloads import USUAL, Workload, measure

COLUMNS = {"decode": "Decode", "prefill": "Prefill", "batch": "16 users", "launch": "Launch (s)", "memory": "MiB"}
LONG = Workload("long", 1, 10_000, 65)
Figures = dict[str, dict[str, float]]


def one_round(command: str, is_long: bool) -> dict[str, float]:
    with launched(command) as server:
        server.client.complete(NAME, 64, 8)
        figures = {"launch": server.seconds}
        if is_long:
            found = measure(server.client, NAME, LONG, 1)
            figures |= {"decode": 1000 / found["time_between_tokens_ms"], "prefill": found["prompt_tokens_per_second"]}
        for workload in () if is_long else USUAL:
            found = measure(server.client, NAME, workload, 1)
            if found["output_tokens"] != workload.users * workload.new_tokens:
                raise SystemExit(f"{command} wrote {found['output_tokens']} tokens in the {workload.name} workload.")
            figures[workload.name] = found[f"{'prompt' if workload.new_tokens == 1 else 'output'}_tokens_per_second"]
        return figures | {"memory": server.memory_mib()}


def markdown(figures: Figures) -> str:
    keys = [key for key in COLUMNS if key in next(iter(figures.values()))]
    rows = [["Server", *(COLUMNS[key] for key in keys)], ["---"] * (1 + len(keys))]
    for name, own in figures.items():
        rows.append([name, *(f"{own[key]:,.{int(own[key] < 100)}f}" for key in keys)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def chart(figures: Figures) -> str:
    """An SVG with a panel of bars for each workload."""
    left, panel, line = 160, 230, 24
    marks = [
        f'<text x="{left - 8}" y="{52 + row * line}" text-anchor="end">{name}</text>'
        for row, name in enumerate(figures)
    ]
    for column, workload in enumerate(USUAL):
        x, best = left + column * panel, max(own[workload.name] for own in figures.values())
        marks.append(f'<text x="{x}" y="24" font-weight="bold">{COLUMNS[workload.name]}, tokens/s</text>')
        for row, (name, own) in enumerate(figures.items()):
            width, y = own[workload.name] / best * (panel - 60), 38 + row * line
            colour = "#d9730d" if name.startswith("firstlight") else "#8a94a0"
            marks.append(f'<rect x="{x}" y="{y}" width="{width:.0f}" height="18" fill="{colour}"/>')
            marks.append(f'<text x="{x + width + 5:.0f}" y="{y + 14}">{own[workload.name]:,.0f}</text>')
    size = f'width="{left + len(USUAL) * panel}" height="{48 + len(figures) * line}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *marks, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ours", nargs="+", required=True, metavar="LABEL=MODEL")
    parser.add_argument("--peers", nargs="*", default=[], metavar="LABEL=COMMAND")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="write every round's figures here")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--chart", type=Path, help="write an SVG here")
    either.add_argument("--long", action="store_true", help="one prompt of 10,000 tokens, and the decode after it")
    given = parser.parse_args()
    commands = {
        f"firstlight {label}": firstlight_command(model, "--max-model-len", "10240" if given.long else "4096")
        for label, model in (entry.split("=", 1) for entry in given.ours)
    } | dict(entry.split("=", 1) for entry in given.peers)
    rounds = [{name: one_round(command, given.long) for name, command in commands.items()} for _ in range(given.rounds)]
    figures = {
        name: {key: statistics.median(run[name][key] for run in rounds) for key in own}
        for name, own in rounds[0].items()
    }
    print(markdown(figures))
    if given.json:
        given.json.write_text(json.dumps(rounds, indent=2))
    if given.chart:
        given.chart.write_text(chart(figures))


if __name__ == "__main__":
    main()
