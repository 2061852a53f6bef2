"""The routes for embeddings, scores, reranking and classification, on small random models."""

import base64
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firstlight.server.pooling import routes
from firstlight.server.posts import POSTS
from support import retrieval
from support.retrieval import CLS, LENGTH, SEP, WORDS
from support.scripted import scripted

EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
TEXTS = ["heron", "Where do herons nest?", "", "tide " * 40, "reed, marsh"]
LONG = "heron " + "tide " * 99 + "reed"
TEMPLATE = "{% for message in messages %}{{ message.content }}. {% endfor %}"
HELLO = [{"role": "user", "content": "heron"}]
LABELS = ["bird", "plant", "water"]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = retrieval.write_embedder(tmp_path_factory.mktemp("embedder"))
    with scripted(folder, dtype="float32", chat_template=TEMPLATE) as server:
        server.folder = folder
        yield server


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = retrieval.write_classifier(tmp_path_factory.mktemp("reranker"), "fit")
    with scripted(folder, dtype="float32") as server:
        server.folder = folder
        yield server


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = retrieval.write_classifier(tmp_path_factory.mktemp("classifier"), *LABELS)
    with scripted(folder, dtype="float32") as server:
        server.folder = folder
        yield server


def post(server, path, body):
    """A client's usual certificates take longer to load than these requests take."""
    return httpx.post(server.url + path, json=body, trust_env=False, verify=False, timeout=120)


def answer(server, path, **body):
    response = post(server, path, body)
    assert response.status_code == 200, response.text
    return response.json()


def column(server, path, key, **body):
    data = answer(server, path, **body)["data"]
    assert [entry["index"] for entry in data] == list(range(len(data)))
    return [entry[key] for entry in data]


def embedded(server, inputs, **body):
    return np.array(column(server, EMBED, "embedding", input=inputs, **body))


def refusal(server, path, body):
    response = post(server, path, body)
    assert response.status_code == 400, response.text
    return response.json()["error"]


def reference(folder, loader, *texts):
    import transformers

    model = getattr(transformers, loader).from_pretrained(folder, dtype="float32").requires_grad_(False)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(*texts, padding=True, return_tensors="pt")
    return model(**inputs)[0], inputs.attention_mask


def test_embeddings_through_the_strict_sdk_are_transformers_means(embedder):
    states, mask = reference(embedder.folder, "AutoModel", [text.lower() for text in TEXTS])
    means = ((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)).numpy()
    client = openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="none", _strict_response_validation=True)
    reply = client.embeddings.create(model="m", input=TEXTS, encoding_format="float")
    found = [entry.embedding for entry in reply.data]
    np.testing.assert_allclose(found, means / np.linalg.norm(means, axis=1, keepdims=True), atol=1e-4)
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("m", mask.sum(), mask.sum())
    assert [entry.embedding for entry in embedder.client().embeddings.create(model="m", input=TEXTS).data] == found
    for name in ("use_activation", "normalize", "normalized"):
        np.testing.assert_allclose(embedded(embedder, TEXTS, **{name: False}), means, atol=1e-3)
    cut = means[:, :9] / np.linalg.norm(means[:, :9], axis=1, keepdims=True)
    np.testing.assert_allclose(embedded(embedder, TEXTS, dimensions=9), cut, atol=1e-3)


def test_every_form_of_input(embedder):
    expected, tokens = embedded(embedder, "heron."), answer(embedder, "/tokenize", prompt="heron.")["tokens"]
    forms = [{"input": own} for own in (["heron."], tokens, [tokens], [{"text": "heron."}], HELLO, [HELLO])]
    for form in [*forms, {"messages": HELLO}, {"messages": [HELLO]}]:
        for path, key in [(EMBED, "embedding"), ("/pooling", "data"), ("/invocations", "embedding")]:
            assert column(embedder, path, key, add_special_tokens=True, **form) == expected.tolist()
    assert answer(embedder, EMBED, messages=HELLO)["usage"]["prompt_tokens"] == len(tokens) - 2
    np.testing.assert_allclose(embedded(embedder, ["reed", tokens, "heron."])[1:], [expected[0]] * 2, atol=1e-6)


@pytest.mark.parametrize("endianness", ["native", "big", "little"])
def test_base64_in_each_type(embedder, endianness):
    import torch

    exact = torch.tensor(embedded(embedder, "heron")[0], dtype=torch.float32)
    kinds = {"fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}
    for name in ["float32", "float16", "bfloat16", *kinds]:
        (text,) = embedded(embedder, "heron", encoding_format="base64", embed_dtype=name, endianness=endianness)
        expected = exact.to(getattr(torch, kinds.get(name, name))).view(torch.uint8).reshape(len(exact), -1)
        assert base64.b64decode(text) == (expected.flip(1) if endianness == "big" else expected).numpy().tobytes()


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 4}, "heron tide"),
        ({"truncate_prompt_tokens": 4, "truncation_side": "left"}, "tide reed"),
        *(
            (own, "heron " + "tide " * (LENGTH - 3))
            for own in ({"truncate_prompt_tokens": -1}, {"truncate": True}, {"truncation": True}, {"truncate": "END"})
        ),
        *(
            (own, "tide " * (LENGTH - 3) + "reed")
            for own in ({"truncate": "START"}, {"truncate": True, "truncation_direction": "Left"})
        ),
    ],
    ids=lambda value: str(value)[:60],
)
def test_each_way_to_ask_for_a_cut(embedder, fields, kept):
    assert np.array_equal(embedded(embedder, LONG, **fields), embedded(embedder, kept))


def test_each_way_to_name_a_prompt(embedder):
    asked = embedded(embedder, "reed", prompt_name="query")
    assert not np.allclose(asked, embedded(embedder, "reed"), atol=1e-2)
    assert np.array_equal(embedded(embedder, "reed", input_type="query"), asked)
    assert np.array_equal(embedded(embedder, "reed", task="retrieval.query"), asked)
    kinds = ["float", "base64", "binary", "ubinary"]
    found = answer(embedder, "/v2/embed", texts=["reed"], input_type="search_query", embedding_types=kinds)[
        "embeddings"
    ]
    assert found["float"] == [np.frombuffer(base64.b64decode(found["base64"][0]), "<f4").tolist()] == asked.tolist()
    assert np.array_equal(np.unpackbits(np.uint8(found["ubinary"])), asked[0] >= 0)
    assert np.array_equal(np.array(found["binary"]) + 128, found["ubinary"])


def test_an_embedding_model_scores_by_cosine(embedder):
    vectors = embedded(embedder, TEXTS)
    scores = column(embedder, "/score", "score", queries=TEXTS[0], documents=TEXTS, use_activation=False)
    np.testing.assert_allclose(scores, vectors @ vectors[0], atol=1e-6)
    scores = column(embedder, "/score", "score", queries=TEXTS, documents=TEXTS[::-1])
    np.testing.assert_allclose(scores, (vectors * vectors[::-1]).sum(1), atol=1e-6)


def test_scores_and_ranks_are_transformers_logits(reranker):
    logits = reference(reranker.folder, retrieval.CLASSIFIER, ["nest?"] * len(TEXTS), TEXTS)[0][:, 0]
    for first, second in [("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2")]:
        for path, queries in [("/score", "nest?"), ("/v1/score", ["nest?"] * len(TEXTS)), ("/invocations", ["nest?"])]:
            scores = column(reranker, path, "score", **{first: queries, second: TEXTS})
            np.testing.assert_allclose(scores, logits.sigmoid(), atol=1e-4)
    for path in (RERANK, "/v2/rerank", "/rerank", "/invocations"):
        results = answer(reranker, path, query="nest?", documents=TEXTS, use_activation=False)["results"]
        order = logits.argsort(descending=True).tolist()
        assert [(own["index"], own["document"]["text"]) for own in results] == [(at, TEXTS[at]) for at in order]
        np.testing.assert_allclose([own["relevance_score"] for own in results], logits[order], atol=1e-3)


def test_documents_as_coheres_and_jinas_clients_send_them(reranker):
    def ranked(documents, **body):
        return answer(reranker, RERANK, query="nest?", documents=documents, **body)["results"]

    plain = ranked(TEXTS, return_documents=False, top_n=99)
    assert [list(own) for own in plain] == [["index", "relevance_score"]] * len(TEXTS)
    objects = [{"text": text, "id": number} for number, text in enumerate(TEXTS)]
    assert ranked(objects, top_n=2) == [own | {"document": objects[own["index"]]} for own in plain[:2]]
    assert ranked(TEXTS, return_documents=False, top_k=2) == plain[:2]
    assert ranked([{"content": [{"type": "text", "text": text}]} for text in TEXTS], return_documents=False) == plain
    fields = ranked([{"b": "reed", "a": 7, "c": "tide"}], rank_fields=["a", "b"], return_documents=False)
    assert fields == ranked("a: 7\nb: reed", return_documents=False)
    assert [own["index"] for own in ranked(["reed"] * 1000)] == list(range(1000))


def test_classes_are_transformers_probabilities(classifier):
    logits = reference(classifier.folder, retrieval.CLASSIFIER, TEXTS)[0]
    data = answer(classifier, "/classify", input=TEXTS)["data"]
    np.testing.assert_allclose([own["probs"] for own in data], logits.softmax(1), atol=1e-4)
    assert [(own["label"], own["num_classes"]) for own in data] == [(LABELS[at], 3) for at in logits.argmax(1)]
    found = column(classifier, "/pooling", "data", input=TEXTS, task="classify", use_activation=False)
    np.testing.assert_allclose(found, logits, atol=1e-3)


def test_a_model_says_what_it_is_when_asked_for_another_task(actor, embedder, reranker, classifier):
    body = {"messages": HELLO, "max_tokens": 1, "prompt": "x"}
    for path in ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/invocations"):
        assert "is an embedding model, and generates no text" in refusal(embedder, path, body)["message"]
    assert "is a reranker" in refusal(reranker, EMBED, {"input": "x"})["message"]
    assert "Use /classify" in refusal(classifier, RERANK, {"query": "x", "documents": ["x"]})["message"]
    assert "Use /v1/embeddings" in refusal(embedder, "/classify", {"input": "x"})["message"]
    for path in routes.POSTS:
        body = {"query": "x", "documents": ["x"]} if "rerank" in path else {}
        assert "This model generates text" in refusal(actor, path, body)["message"]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": ["x", LONG]}, "input", "48 tokens, but input[1] has 103"),
        ({"input": [[CLS, *[9] * 50, SEP]]}, "input", "input[0] has 52"),
        ({"input": LONG, "truncate": "NONE", "truncation_side": "left"}, "input", "truncate_prompt_tokens"),
        ({"input": []}, "input", "empty"),
        ({"input": [[]]}, "input", "empty"),
        ({"input": None}, "input", "input or messages"),
        ({"input": [5, "x"]}, "input", "token ids"),
        ({"input": [[9906, 1917]]}, "input", "check_embedding_ctx_length=False"),
        ({"input": [-1]}, "input", "out of vocabulary"),
        ({"input": [{"image": "a.png"}]}, "input", "no pictures"),
        ({"input": ["x"] * 20_000}, "input", "above the limit of 16,384"),
        ({"dimensions": 0}, "dimensions", "from 1 to this model's 128"),
        ({"dimensions": 129}, "dimensions", "from 1 to this model's 128"),
        ({"truncate_prompt_tokens": LENGTH + 1}, "truncate_prompt_tokens", "48"),
        ({"truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "leaves none"),
        ({"prompt_name": "poem"}, "prompt_name", "query, passage"),
        ({"encoding_format": "bytes"}, "encoding_format", "bytes"),
        ({"padding": "max_length"}, "padding", "not supported"),
        ({"task": "token_embed"}, "task", "not supported"),
        ({"instruction": "Find"}, "instruction", "prompt_name"),
        ({"embd_normalize": -1}, "embd_normalize", "use_activation"),
        ({"input": [{"content": [{"type": "image_url"}]}]}, "input", "no pictures"),
        ({"late_chunking": True}, "late_chunking", "not supported"),
        ({"priority": 1}, "priority", "--scheduling-policy"),
        ({"chat_template": "{{ 1 }}"}, "chat_template", "--chat-template"),
        ({"mm_processor_kwargs": {"a": 1}}, "mm_processor_kwargs", "not supported"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_embedding_request(embedder, fields, param, words):
    error = refusal(embedder, EMBED, {"input": "x"} | fields)
    assert error["param"] == param
    assert words in error["message"]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (RERANK, {"query": "x", "documents": []}, "documents is empty"),
        (RERANK, {"query": "x", "documents": ["x", {"title": "x"}]}, "documents[1]"),
        (RERANK, {"query": "x", "documents": ["x", LONG]}, "documents[1], with its query, has 105"),
        (RERANK, {"query": "x", "documents": ["x"], "top_n": -1}, "top_n"),
        (RERANK, {"query": "x", "documents": ["x"], "max_tokens_per_doc": -5}, "non-negative"),
        (RERANK, {"query": "x", "documents": ["x"], "instruction": "Sort"}, "no place for instruction"),
        (RERANK, {"query": "x", "documents": ["x"], "instruct": "Sort"}, "no place for instruction"),
        ("/score", {"queries": ["x", "y"], "documents": ["x"] * 3}, "2 queries and 3 documents"),
        ("/score", {"text_1": "x", "documents": "x"}, "text_1 and text_2"),
        ("/classify", {"messages": HELLO}, "no chat template"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_to_a_reranker(reranker, path, body, words):
    assert words in refusal(reranker, path, body)["message"]


def test_each_of_vllms_fields_is_declared_or_has_a_verdict():
    common = "model user truncate_prompt_tokens padding truncation_side request_id priority mm_processor_kwargs "
    common += "cache_salt use_activation chat_template_kwargs "
    inputs = "input messages add_special_tokens add_generation_prompt continue_final_message chat_template "
    inputs += "media_io_kwargs "
    vectors, pairs = "encoding_format embed_dtype endianness dimensions ", "max_tokens_per_query max_tokens_per_doc "
    for path, names in {
        EMBED: inputs + vectors,
        "/pooling": inputs + vectors + "task",
        "/classify": inputs,
        "/score": pairs + "instruction queries documents items text_1 text_2 data_1 data_2",
        RERANK: pairs + "instruction query documents top_n",
        "/v2/embed": "input_type texts images inputs output_dimension embedding_types truncate max_tokens",
    }.items():
        body = POSTS[path].body
        assert set((common + names).split()) <= {*body.__struct_fields__, *body.verdicts}


@pytest.mark.slow
def test_several_clients_may_each_send_openais_most_inputs(embedder):
    texts = [" ".join(WORDS[int(digit) % 7] for digit in str(number)) for number in range(2048)]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: embedded(embedder, texts), range(4)))
    for vectors in replies:
        np.testing.assert_allclose(vectors[::97], embedded(embedder, texts[::97]), atol=1e-5)


def test_an_unknown_model_and_the_callers_id(embedder):
    assert embedder.post(EMBED, {"input": "x", "model": "text-embedding-3-small"}).status_code == 404
    assert answer(embedder, EMBED, input="x", request_id="mine")["id"] == "embd-mine"


VALUES = st.recursive(
    st.sampled_from([None, True, -1, 0, 1, 5, 0.5, 2**64, "", "a", "\0", "left", "query", "base64", "score", LONG]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["text", "role", "content", "messages"]), inner)
    ),
    max_leaves=4,
)
PAIR = {"query": "x", "documents": ["x"]}
BASES = {"rerank": PAIR, "score": {"queries": "x", "documents": "x"}, "v2/embed": {"texts": ["x"]}, "": {"input": "x"}}


@pytest.mark.slow
@settings(max_examples=1500)
@given(path=st.sampled_from(list(routes.POSTS)), data=st.data())
def test_no_field_gives_a_5xx(embedder, reranker, path, data):
    fields = data.draw(st.dictionaries(st.sampled_from(POSTS[path].body.__struct_fields__), VALUES, max_size=2))
    body = next(base for part, base in BASES.items() if part in path) | fields
    response = post(data.draw(st.sampled_from([embedder, reranker])), path, body)
    assert response.status_code < 500, response.text
