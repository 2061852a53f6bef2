"""Measures what speculation gains, and what it costs where it cannot help. It checks that the tokens stay the same.

python benchmarks/speculation.py ngram|chat|users|useless [--model MODEL] [--draft DRAFT] [--tokens N] [--rounds N]

Two engines, with and without speculation, take turns.
"""

import argparse
import json
import shutil
import tempfile
import time
from pathlib import Path

from firstlight import LLM, SamplingParams
from firstlight.checkpoint.hub import SMALL_FILES, WEIGHT_FILES, Hub

CODE = '''def summarize(orders):
    """Total each customer's orders, largest first."""
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        customer = order["customer"]
        totals[customer] = totals.get(customer, 0) + order["price"] * order["quantity"]
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    return [{"customer": customer, "total": round(total, 2)} for customer, total in ranked]
'''
NOTICE = (
    "The libary will be closed on Monday for repairs to the heating system. Books that are due on that day may be "
    "returned on Tuesday without a fine. The reading room on the second floor stays closed until the end of the month, "
    "and the evening lectures move to the town hall. We are sorry for the inconvenence, and thank you for your "
    "patience."
)
TASKS = {
    "edit code": f"Rename the function to customer_totals, and change nothing else.\n\n```python\n{CODE}```",
    "fix spelling": f"Correct the spelling mistakes in this notice, and repeat it in full.\n\n{NOTICE}",
    "write freely": "Write a short story about a lighthouse keeper.",
}
QUESTIONS = [
    "Why is the sky blue?",
    "How do I make a good cup of coffee at home?",
    "Write a Python function that checks whether a number is prime.",
    "What should I see on a weekend in Rome?",
    "Explain the difference between a virus and a bacterium.",
    "Write a polite email asking my manager for a day off.",
    "What caused the First World War?",
    "Give me some tips for sleeping better.",
]
SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def spoiled(draft: str, folder: Path) -> Path:
    """A copy that costs as much and guesses nonsense, because its norms are given a huge epsilon."""
    source = draft if Path(draft).is_dir() else Hub(draft, None, None, None).fetch(SMALL_FILES + WEIGHT_FILES)
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 1e4}))
    return folder


def timed(llm: LLM, tasks: list[str], tokens: int) -> tuple[float, list[list[int]]]:
    llm.reset_prefix_cache()
    began, params = time.perf_counter(), SamplingParams(temperature=0, max_tokens=tokens)
    outputs = llm.chat([[{"role": "user", "content": task}] for task in tasks], params, use_tqdm=False)
    return time.perf_counter() - began, [list(output.outputs[0].token_ids) for output in outputs]


def compare(plain: LLM, guessing: LLM, batches: dict[str, list[str]], tokens: int, rounds: int) -> None:
    """Each engine's best time counts, prompts included."""
    totals = [0.0, 0.0]
    for name, tasks in batches.items():
        runs = [(timed(plain, tasks, tokens), timed(guessing, tasks, tokens)) for _ in range(rounds)]
        if any(expected != found for (_, expected), (_, found) in runs):
            raise SystemExit(f"Speculation changed the output of {name!r}.")
        slow, fast = (min(run[side][0] for run in runs) for side in (0, 1))
        count, totals = sum(map(len, runs[0][0][1])), [totals[0] + slow, totals[1] + fast]
        print(f"{name:64.62}{count / slow:7.1f} ->{count / fast:7.1f} tokens/s {slow / fast:5.2f}x", flush=True)
    stats = guessing._engines[0].stats
    print(f"In all {totals[0] / totals[1]:.2f}x; {stats.accepted_tokens} of {stats.draft_tokens} draft tokens stood.")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("case", choices=["ngram", "chat", "users", "useless"])
    parser.add_argument("--model")
    parser.add_argument("--draft", default=SMALL, help="or mtp")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--questions", type=int, nargs="+", default=range(len(QUESTIONS)), help="their numbers")
    given = parser.parse_args()
    model, batches = given.model or LARGE, {QUESTIONS[number]: [QUESTIONS[number]] for number in given.questions}
    config = {"method": "mtp"} if given.draft == "mtp" else {"model": given.draft}
    with tempfile.TemporaryDirectory() as folder:
        if given.case == "ngram":
            model, batches = given.model or SMALL, {name: [task] for name, task in TASKS.items()}
            config = {"method": "ngram"}
        elif given.case == "users":
            batches = {"16 users": QUESTIONS + [f"{question} Answer in detail." for question in QUESTIONS]}
        elif given.case == "useless":
            config = {"model": str(spoiled(given.draft, Path(folder)))}
        most = {"num_speculative_tokens": 4 if given.case == "ngram" else 6}
        engines = [LLM(model, log_level="error", speculative_config=item) for item in (None, config | most)]
    for llm in engines:
        timed(llm, ["Count to ten."], 10)  # the first steps also build the output screen
    compare(engines[0], engines[1], batches, given.tokens, given.rounds)


if __name__ == "__main__":
    main()
