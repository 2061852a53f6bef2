"""Measures prompt look-up on editing and quoting tasks, and on one where it cannot help.

python benchmarks/speculation.py [MODEL]
"""

import statistics
import sys
import time

from firstlight import LLM, SamplingParams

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
ROUNDS = 5


def timed(llm: LLM, task: str) -> tuple[float, list[int]]:
    llm.reset_prefix_cache()
    began, params = time.perf_counter(), SamplingParams(temperature=0, max_tokens=200)
    tokens = llm.chat([{"role": "user", "content": task}], params, use_tqdm=False)[0].outputs[0].token_ids
    return time.perf_counter() - began, list(tokens)


def main() -> None:
    model = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
    plain = LLM(model, log_level="error")
    guessing = LLM(model, log_level="error", speculative_config={"method": "ngram", "num_speculative_tokens": 4})
    for name, task in TASKS.items():
        gains = []
        for _ in range(ROUNDS):
            (slow, expected), (fast, found) = timed(plain, task), timed(guessing, task)
            if found != expected:
                raise SystemExit(f"Speculation changed the output of the task {name!r}.")
            gains.append(slow / fast)
        print(f"{name:14}{statistics.median(gains):5.2f}x, prefill included, over {len(found)} tokens")


if __name__ == "__main__":
    main()
