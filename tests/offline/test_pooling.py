"""LLM's embed, score, classify and encode, on small random models."""

import asyncio
import json

import numpy as np
import pytest

from firstlight import LLM, AsyncEngineArgs, AsyncLLM, PoolingParams, RequestError
from firstlight.cli.main import main
from support import retrieval
from support.retrieval import CLS, LENGTH, SEP

TEXTS = ["heron", "where do herons nest?", "tide " * 30]
QUIET = {"use_tqdm": False}


def loaded(folder):
    llm = LLM(folder, dtype="float32", log_level="error")
    llm.folder = folder
    return llm


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return loaded(retrieval.write_embedder(tmp_path_factory.mktemp("embedder")))


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return loaded(retrieval.write_classifier(tmp_path_factory.mktemp("reranker"), "fit"))


def vectors(outputs):
    return np.array([output.outputs.embedding for output in outputs])


def test_embed_takes_each_form_of_prompt(embedder):
    (first,) = embedder.embed("heron", **QUIET)
    tokens = first.prompt_token_ids
    assert (tokens[::2], first.outputs.hidden_size, first.finished) == ([CLS, SEP], 128, True)
    for form in (tokens, [tokens], np.array([tokens]), {"prompt": "heron"}, [{"prompt_token_ids": tokens}]):
        assert [output.outputs for output in embedder.embed(form, **QUIET)] == [first.outputs]
    (encoded,) = embedder.encode("heron", pooling_task="embed", **QUIET)
    assert encoded.outputs.data.tolist() == first.outputs.embedding
    assert embedder.embed([], **QUIET) == []


def test_each_prompt_may_have_its_own_params(embedder):
    each = [PoolingParams(use_activation=False), PoolingParams(dimensions=8), PoolingParams(normalize=False)]
    raw, cut, older = (np.array(own.outputs.embedding) for own in embedder.embed(["reed"] * 3, pooling_params=each))
    np.testing.assert_allclose(cut, raw[:8] / np.linalg.norm(raw[:8]), atol=1e-5)
    np.testing.assert_allclose(older, raw, atol=1e-5)
    assert np.linalg.norm(raw) > 2


@pytest.mark.parametrize(
    ("arguments", "length"),
    [
        ({"tokenization_kwargs": {"truncate_prompt_tokens": 9}}, 9),
        ({"tokenization_kwargs": {"truncation": True}}, LENGTH),
        ({"tokenization_kwargs": {"truncation": True, "max_length": 7}}, 7),
        ({"pooling_params": PoolingParams(truncate_prompt_tokens=-1)}, LENGTH),
        ({"truncate_prompt_tokens": 5}, 5),
    ],
)
def test_each_way_to_ask_for_a_cut(embedder, arguments, length):
    assert len(embedder.embed("tide " * 99, **arguments, **QUIET)[0].prompt_token_ids) == length


def test_scores(embedder, reranker):
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(reranker.folder, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(reranker.folder)
    expected = model(**tokenizer(["nest"] * 3, TEXTS, padding=True, return_tensors="pt")).logits.sigmoid().detach()
    outputs = reranker.score("nest", TEXTS, **QUIET)
    np.testing.assert_allclose([own.outputs.score for own in outputs], expected[:, 0], atol=1e-4)
    assert [own.prompt_token_ids for own in outputs] == tokenizer(["nest"] * 3, TEXTS).input_ids
    (classified,) = reranker.classify("nest", **QUIET)
    expected = model(**tokenizer("nest", return_tensors="pt")).logits.sigmoid().detach()
    np.testing.assert_allclose(classified.outputs.probs, expected[0], atol=1e-4)
    short = PoolingParams(extra_kwargs={"max_tokens_per_doc": 2})
    assert len(reranker.score("nest", TEXTS[2], pooling_params=short, **QUIET)[0].prompt_token_ids) == 6
    units = vectors(embedder.embed(TEXTS, **QUIET))
    cosines = [own.outputs.score for own in embedder.score(TEXTS[0], TEXTS, **QUIET)]
    np.testing.assert_allclose(cosines, units @ units[0], atol=1e-5)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda llm: llm.embed(["x", "tide " * 99]), r"48 tokens, but prompts\[1\] has 101"),
        (lambda llm: llm.embed([None]), "must be text"),
        (lambda llm: llm.embed("\udc00"), "not valid Unicode"),
        (lambda llm: llm.embed({"prompt": "x", "multi_modal_data": {"image": 1}}), "multi_modal_data"),
        (lambda llm: llm.embed("x", tokenization_kwargs={"stride": 2}), "stride"),
        (lambda llm: llm.embed("x", pooling_params=[PoolingParams()] * 2), "1 prompts but 2"),
        (lambda llm: llm.embed("x", pooling_params={"dimensions": 2}), "PoolingParams"),
        (lambda llm: llm.encode("x", pooling_task="token_embed"), "not supported"),
        (lambda llm: llm.classify("x"), "is an embedding model, and does not classify"),
        (lambda llm: llm.generate("x"), "is an embedding model, and generates no text"),
        (lambda llm: llm.chat([{"role": "user", "content": "x"}]), "is an embedding model, and generates no text"),
    ],
)
def test_a_mistake_is_named(embedder, call, words):
    with pytest.raises(RequestError, match=words):
        call(embedder)


def test_the_engines_and_run_batch_give_the_same_numbers(embedder, tmp_path):
    (expected,), (score,) = vectors(embedder.embed("heron", **QUIET)), embedder.score("heron", "reed", **QUIET)
    embedder.llm_engine.add_request("stepped", "heron", PoolingParams())
    (stepped,) = embedder.llm_engine.step()

    async def encoded():
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=embedder.folder, dtype="float32"))
        try:
            return [output async for output in engine.encode("heron", PoolingParams(task="embed"), "awaited")]
        finally:
            engine.shutdown()

    (awaited,) = asyncio.run(encoded())
    assert (stepped.request_id, awaited.request_id) == ("stepped", "awaited")
    assert stepped.outputs.data.tolist() == awaited.outputs.data.tolist() == expected.tolist()
    bodies = {
        "/v1/embeddings": {"input": "heron"},
        "/v1/score": {"queries": "heron", "documents": "reed"},
        "/v1/rerank": {"query": "heron", "documents": ["reed"]},
    }
    lines = [json.dumps({"custom_id": url, "method": "POST", "url": url, "body": own}) for url, own in bodies.items()]
    (tmp_path / "in").write_text("\n".join(lines))
    files = "-i", str(tmp_path / "in"), "-o", str(tmp_path / "out")
    assert main(["run-batch", *files, "--model", str(embedder.folder), "--dtype", "float32"]) == 0
    first, second, third = (json.loads(own)["response"]["body"] for own in (tmp_path / "out").read_text().splitlines())
    found = second["data"][0]["score"], third["results"][0]["relevance_score"]
    np.testing.assert_allclose(first["data"][0]["embedding"], expected, atol=1e-5)
    np.testing.assert_allclose(found, score.outputs.score, atol=1e-5)


@pytest.mark.slow
def test_prompts_and_lower_case_act_as_in_sentence_transformers(embedder):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(embedder.folder), model_kwargs={"dtype": "float32"})
    texts = [*TEXTS, "HERON [SEP] ΟΔΟΣ", " reed\r\n", "nest " * 99]
    for name in (None, "query", "passage"):
        params = PoolingParams(prompt_name=name, truncate_prompt_tokens=-1)
        found = vectors(embedder.embed(texts, pooling_params=params, **QUIET))
        np.testing.assert_allclose(found, model.encode(texts, prompt_name=name), atol=1e-4)
