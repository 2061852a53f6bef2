"""The scheduler against a stand-in model whose next token depends on everything that its cache blocks hold."""

from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from firstlight.ir.ops import BLOCK_TOKENS
from firstlight.scheduler.scheduler import Limits, Scheduler, blocks_for
from firstlight.scheduler.sequence import Sequence

LONGEST = 96


def next_token(history):
    return hash(tuple(history)) % 3


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens


class Simulation:
    def __init__(self, limits, depth):
        self.scheduler, self.depth = Scheduler(limits), depth
        self.cache, self.in_flight, self.goals, self.scored = {}, deque(), {}, {}

    def add(self, prompt, new, scores, order):
        sequence = Sequence(list(prompt), order, 0 if scores else len(prompt) - 1)
        self.goals[sequence] = continuation(prompt, new)
        self.scored[sequence] = sequence.wanted
        self.scheduler.add(sequence)

    def end(self, sequence):
        self.scheduler.remove(sequence)
        del self.goals[sequence]

    def run(self, chunks):
        limits = self.scheduler.limits
        assert sum(len(chunk.tokens) for chunk in chunks) <= limits.tokens
        assert sum(chunk.wanted for chunk in chunks) <= limits.logit_rows

        def slot(chunk, position):
            return chunk.sequence.blocks[position // BLOCK_TOKENS], position % BLOCK_TOKENS

        for chunk in chunks:
            history = chunk.sequence.tokens[: chunk.start] + chunk.tokens
            for position in range(chunk.start, len(history)):
                self.cache[slot(chunk, position)] = history[: position + 1]
        for chunk in chunks:
            history = chunk.sequence.tokens[: chunk.start] + chunk.tokens
            assert all(self.cache[slot(chunk, at)] == history[: at + 1] for at in range(len(history)))

    def update(self, chunk):
        sequence, end = chunk.sequence, chunk.start + len(chunk.tokens)
        known = len(sequence.tokens)
        for position in range(end - chunk.wanted, end):
            assert position == self.scored[sequence], "each position's logits come once, in order"
            self.scored[sequence] += 1
            if position + 1 >= known:
                sequence.tokens.append(next_token(sequence.tokens))
                if sequence.tokens == self.goals[sequence]:
                    return self.end(sequence)
                if chunk.tokens[position + 1 - chunk.start :][:1] != sequence.tokens[-1:]:
                    break
        if len(sequence.tokens) > known:
            sequence.settle()
            sequence.drafts = [1, 2, 0][: min(sequence.order[1] % 4, LONGEST - len(sequence.tokens))]
        return None

    def step(self):
        while len(self.in_flight) < self.depth and (chunks := self.scheduler.schedule()):
            self.run(chunks)
            self.in_flight.append(chunks)
        assert self.in_flight or not self.goals, "work is waiting, but nothing was scheduled"
        for chunk in self.in_flight.popleft() if self.in_flight else []:
            if chunk.sequence in self.goals:
                self.update(chunk)
        assert len(self.scheduler.running) <= self.scheduler.limits.sequences
        self.scheduler.audit()


prompts = st.builds(
    lambda shared, own: [1] * shared + own,
    st.sampled_from([0, 16, 40]),
    st.lists(st.integers(0, 2), min_size=1, max_size=16),
)
arrivals = st.tuples(st.just("add"), prompts, st.integers(1, 40), st.booleans(), st.integers(0, 1))
events = st.lists(
    arrivals | st.tuples(st.sampled_from(["step", "step", "abort"]), st.integers(1, 9)), min_size=6, max_size=30
)
limits = st.builds(
    Limits,
    tokens=st.integers(1, 100),
    sequences=st.integers(1, 8),
    logit_rows=st.integers(1, 20),
    blocks=st.integers(blocks_for(LONGEST), 12),
    prefix_caching=st.booleans(),
    chunked_prefill=st.booleans(),
)


def test_every_request_ends_and_no_block_leaks():
    seen = {"preemptions": 0, "prefix_hits": 0}

    @settings(max_examples=250)
    @given(limits, st.integers(1, 3), events)
    def simulate(limits, depth, events):
        simulation = Simulation(limits, depth)
        for arrival, (kind, *details) in enumerate(events):
            if kind == "add":
                simulation.add(*details[:3], (details[3], arrival))
            elif kind == "abort" and simulation.goals:
                simulation.end(list(simulation.goals)[details[0] % len(simulation.goals)])
            else:
                for _ in range(details[0]):
                    simulation.step()
        for _ in range(len(events) * LONGEST * 4):
            if simulation.goals:
                simulation.step()
        assert not simulation.goals
        assert simulation.scheduler.pool.free == limits.blocks
        for name in seen:
            seen[name] += getattr(simulation.scheduler, name)

    simulate()
    assert min(seen.values()) > 20, "the examples must exercise both"


def test_blocks_are_touched_only_as_they_are_needed():
    simulation = Simulation(Limits(64, 4, 4, 1000, prefix_caching=False), 1)
    for arrival in range(20):
        simulation.add([arrival] * 20, 10, False, (0, arrival * 4))
        while simulation.goals:
            simulation.step()
    assert {block for block, _ in simulation.cache} == {0, 1}


def test_without_chunking_a_prompt_waits_for_a_step_with_room():
    scheduler = Scheduler(Limits(50, 4, 4, 100, chunked_prefill=False))
    for arrival in range(2):
        scheduler.add(Sequence([arrival] * 30, (0, arrival), 29))
    assert [[len(chunk.tokens) for chunk in scheduler.schedule()] for _ in range(2)] == [[30], [30]]
