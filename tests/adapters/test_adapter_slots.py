"""In any order of arrivals, ends and aborts, a request runs with its own adapter whole, and none is left waiting."""

from dataclasses import dataclass
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from firstlight.engine.adapters import AdapterSlots
from firstlight.ir.adapters import Adapter

# Each module's factors are just the adapter's name.
ADAPTERS = [Adapter(name, name.encode(), {f"layers.{layer}.{name}": name for layer in range(2)}) for name in "abcd"]
NUMBERS = st.integers(0, 11)


@dataclass(eq=False)
class Request:
    prompt: SimpleNamespace
    params: SimpleNamespace
    priority: int


class Workers:
    def __init__(self):
        self.slots = {}

    def load_adapter(self, order):
        self.slots[order.slot] = ({} if order.is_first else self.slots[order.slot]) | order.factors


@settings(max_examples=60)
@given(
    count=st.integers(1, 3),
    preloaded=st.integers(0, 4),
    events=st.lists(st.tuples(st.sampled_from(["add", "add", "load", "load", "end", "abort"]), NUMBERS), min_size=30),
)
def test_any_order_of_events(count, preloaded, events):
    workers, running, waiting = Workers(), [], []
    slots = AdapterSlots(workers, count)
    slots.preload(ADAPTERS[:preloaded])

    def happen(event, number):
        if event == "add":
            request = Request(SimpleNamespace(adapter=ADAPTERS[number % 4]), SimpleNamespace(n=2), number % 3)
            (running if slots.admits(request) else waiting).append(request)
        elif event == "load":
            for request in slots.load(-1):  # one layer
                waiting.remove(request)
                running.append(request)
        elif event == "end" and running:
            slots.release(running.pop(number % len(running)), 2)
        elif event == "abort" and waiting:
            assert slots.withdraw(waiting.pop(number % len(waiting)))
        assert slots.waiting == 2 * len(waiting)
        assert set(workers.slots) <= set(range(1, count + 1))
        assert all(workers.slots[slots.slot_of(own)] == own.prompt.adapter.factors for own in running)

    for event in events:
        happen(*event)
    for _ in range(len(events) + 3 * len(ADAPTERS)):
        happen("end", 0)
        happen("load", 0)
    assert not waiting
