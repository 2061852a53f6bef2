"""What the engine counts. Only its own thread writes these, so a reader needs no lock."""

import bisect
from collections import Counter
from dataclasses import dataclass, field

SECONDS = (
    0.001,
    0.005,
    0.01,
    0.02,
    0.04,
    0.06,
    0.08,
    0.1,
    0.25,
    0.5,
    0.75,
    1,
    2.5,
    5,
    7.5,
    10,
    20,
    40,
    80,
    160,
    640,
    2560,
)
TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))


class Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += 1
        self.total += value


@dataclass
class Timeline:
    """One choice's moments, on the monotonic clock. Zero means not yet."""

    arrived: float
    scheduled: float = 0
    first_token: float = 0
    last_token: float = 0


@dataclass
class Stats:
    prompt_tokens: int = 0
    generation_tokens: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    finished: Counter[str] = field(default_factory=lambda: Counter(stop=0, length=0, abort=0, error=0))
    histograms: dict[str, Histogram] = field(
        default_factory=lambda: {
            name: Histogram(SECONDS if name.endswith("seconds") else TOKENS)
            for name in (
                "time_to_first_token_seconds",
                "inter_token_latency_seconds",
                "e2e_request_latency_seconds",
                "request_time_per_output_token_seconds",
                *(f"request_{phase}_time_seconds" for phase in ("queue", "inference", "prefill", "decode")),
                "request_prompt_tokens",
                "request_generation_tokens",
                "iteration_tokens_total",
            )
        }
    )

    def count_tokens(self, timeline: Timeline, now: float, prompt: int, new: int) -> None:
        self.generation_tokens += new
        if timeline.first_token:
            self.histograms["inter_token_latency_seconds"].observe(now - timeline.last_token)
        else:
            timeline.first_token = now
            self.prompt_tokens += prompt
            self.histograms["time_to_first_token_seconds"].observe(now - timeline.arrived)
        timeline.last_token = now

    def count_end(self, timeline: Timeline, reason: str, prompt: int, generated: int) -> None:
        self.finished[reason] += 1
        if reason not in ("stop", "length"):
            return
        decoding = timeline.last_token - timeline.first_token
        for name, value in (
            ("e2e_request_latency_seconds", timeline.last_token - timeline.arrived),
            ("request_queue_time_seconds", timeline.scheduled - timeline.arrived),
            ("request_inference_time_seconds", timeline.last_token - timeline.scheduled),
            ("request_prefill_time_seconds", timeline.first_token - timeline.scheduled),
            ("request_decode_time_seconds", decoding),
            ("request_time_per_output_token_seconds", decoding / max(1, generated - 1)),
            ("request_prompt_tokens", prompt),
            ("request_generation_tokens", generated),
        ):
            self.histograms[name].observe(value)
