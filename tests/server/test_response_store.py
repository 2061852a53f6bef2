"""Stored responses: chains, tenants and bounds."""

import random

import openai
import pytest

from firstlight.config import limits
from firstlight.errors import RequestError
from firstlight.server.responses.store import Record, Store
from support.agents import strict_openai, watched
from support.chats import HELLO, WEATHER, hermes

TOOLS = [{"type": "function", **WEATHER["function"]}]


@pytest.fixture(scope="module")
def server(tiny):
    with watched(tiny, api_key=["ann", "bob"]) as running:
        yield running


@pytest.fixture(scope="module")
def responses(server):
    return strict_openai(server, "ann").responses


@pytest.fixture
def create(server, responses):
    def made(text="hi", says="Yes.", **ask):
        server.say(says)
        return responses.create(model="m", input=text, **ask)

    return made


def test_a_chain_is_the_conversation_without_its_instructions(server, responses, create):
    first = create(says=f"<think>hm</think>Looking.{hermes()}", instructions="Old rule.", tools=TOOLS)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "rain"}
    *_, end = create([result], "It rains.", previous_response_id=first.id, tools=TOOLS, stream=True)
    chained, second = server.prompt, end.response
    create([*HELLO, *first.output, result], tools=TOOLS)
    assert chained == server.prompt
    create([*HELLO, *({"type": "item_reference", "id": item.id} for item in first.output), result], tools=TOOLS)
    assert chained == server.prompt
    assert (responses.retrieve(first.id), responses.retrieve(second.id)) == (first, second)
    assert (second.store, second.previous_response_id) == (True, first.id)

    third = create("And now?", previous_response_id=second.id)
    assert responses.input_tokens.count(input="And now?", previous_response_id=second.id).input_tokens == (
        third.usage.input_tokens
    )
    items = list(responses.input_items.list(third.id, order="asc", limit=2))
    kinds = ["message", "reasoning", "message", "function_call", "function_call_output", "message", "message"]
    assert ([item.type for item in items], items[-1].content[0].text) == (kinds, "And now?")
    assert list(responses.input_items.list(third.id)) == items[::-1]
    create("A branch.", previous_response_id=second.id)
    assert "And now?" not in server.prompt


def test_a_listing_has_the_fields_that_a_request_may_leave_out(responses, create):
    sent = [{"type": "tool_search_call", "arguments": {}}, {"type": "tool_search_output", "tools": []}]
    listed = responses.input_items.list(create([{"type": "reasoning"}, *sent, *HELLO]).id, order="asc").data
    assert (listed[0].summary, listed[1].execution, listed[2].execution) == ([], "server", "server")


def test_a_deleted_response_is_gone_from_its_chain_too(responses, create):
    first = create()
    second = create(previous_response_id=first.id)
    responses.delete(first.id)
    for use in (responses.retrieve, responses.delete, responses.input_items.list, responses.cancel):
        with pytest.raises(openai.NotFoundError, match=f"'{first.id}' not found"):
            use(first.id)
    with pytest.raises(openai.NotFoundError, match=f"builds on '{first.id}', which has been deleted"):
        create(previous_response_id=second.id)
    with pytest.raises(openai.NotFoundError, match="Item with id"):
        create([{"id": first.output[0].id}])
    assert responses.retrieve(second.id) == second


def test_nothing_is_kept_when_store_is_false(create):
    response = create(store=False)
    assert response.store is False
    with pytest.raises(openai.NotFoundError) as caught:
        create(previous_response_id=response.id)
    assert caught.value.param == "previous_response_id"


def test_a_response_belongs_to_its_key_and_its_salt(server, responses, create):
    named = {"extra_headers": {"X-Request-Id": "1"}, "extra_body": {"cache_salt": "a"}}
    mine, other = create(**named), strict_openai(server, "bob").responses
    salt, reference = server.request.prompt.cache_salt, [{"type": "item_reference", "id": mine.output[0].id}, *HELLO]
    assert other.create(model="m", input="hi", **named).id != mine.id
    for use in (
        lambda: other.retrieve(mine.id),
        lambda: other.delete(mine.id),
        lambda: other.input_items.list(mine.id),
        lambda: other.create(model="m", input="hi", previous_response_id=mine.id),
        lambda: other.create(model="m", input=reference),
        lambda: create(previous_response_id=mine.id, extra_body={"cache_salt": "b"}),
        lambda: create(reference, extra_body={"cache_salt": "b"}),
    ):
        with pytest.raises(openai.NotFoundError):
            use()
    create(previous_response_id=create(previous_response_id=mine.id).id)
    assert server.request.prompt.cache_salt == salt is not None


def test_what_a_store_cannot_do_is_refused(responses, create, monkeypatch):
    stored = create("~" * 600)
    for use, words in (
        (lambda: responses.cancel(stored.id), "Cannot cancel"),
        (lambda: responses.retrieve(stored.id, stream=True), "streamed again"),
        (lambda: responses.input_items.list(stored.id, limit=101), "from 1 to 100"),
        (lambda: responses.input_items.list(stored.id, after="x"), "none of"),
        (lambda: responses.compact(model="m", input="hi"), "Compaction"),
    ):
        with pytest.raises(openai.BadRequestError, match=words):
            use()
    monkeypatch.setattr(limits, "BODY_BYTES", 500)
    for ask in ({"previous_response_id": stored.id}, {"text": [{"id": stored.output[0].id}] * 5}):
        with pytest.raises(openai.BadRequestError, match="stored conversation is larger"):
            create(**ask)


def record(name, previous=None, size=100):
    return Record(str(name), b"", None, previous, [b"i" * size], {f"item{name}": b"o"}, b"r")


def test_a_long_chain_takes_the_memory_of_one_conversation():
    store = Store()
    for turn in range(300):
        assert store.put(record(turn, str(turn - 1) if turn else None))
    assert store.size == 300 * record(0).size
    assert [link.id for link in store.chain("299", b"", "id")] == list(map(str, range(300)))


@pytest.mark.parametrize(("most_bytes", "most_responses"), [(20_000, 1000), (10**9, 12)])
def test_the_store_keeps_its_bounds_and_never_breaks_a_chain(most_bytes, most_responses):
    store, made, draw, refused = Store(most_bytes, most_responses), {}, random.Random(0), 0

    def is_kept(name):
        try:
            return bool(store.get(name, b""))
        except RequestError:
            return False

    for name in map(str, range(250)):
        kept = list(filter(is_kept, made))
        previous = draw.choice([None, *kept[-1:] * 20, *kept[:2]])
        made[name] = record(name, previous, draw.randrange(2000))
        was_kept = store.put(made[name])
        refused += not was_kept
        kept = list(filter(is_kept, made))
        assert is_kept(name) == was_kept
        assert store.size == sum(made[own].size for own in kept) <= most_bytes
        assert len(kept) <= most_responses
        assert all(made[own].previous in (None, *kept) for own in kept)
    assert 0 < refused < 200
