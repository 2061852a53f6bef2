"""Trained models for retrieval, against sentence-transformers and through LangChain."""

import random

import numpy as np
import pytest

from support import checkpoints
from support.servers import serving

pytestmark = pytest.mark.slow
MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
DOCUMENTS = [
    "The ferry to Skerrow leaves from pier 14 every morning.",
    "Sourdough needs a starter, flour, water and salt, and a night in a cool place.",
    "The lighthouse on Skerrow is painted orange, and was built by Marta Quill.",
    "Herons nest in colonies, high in trees that stand near water.",
    "A bicycle's chain lasts longer when it is cleaned and oiled after rain.",
    "Grey herons feed on fish, frogs and small mammals.",
    "The tide turns about every six hours, pulled by the moon.",
    "Python's dictionaries keep their keys in the order of insertion.",
]
QUERIES = ["Where do herons nest?", "how to bake bread", "Who built the lighthouse?", "what causes tides"]
ODD = ["", " \r\n", "\ufeffÜBER naïve café", "鷺は木に巣を作る 😀", "a [SEP] b", "x" * 300, "def f(x):\n\treturn x**2"]


def mixed_texts():
    """Some are longer than either model."""
    dice = random.Random(0)
    return [*ODD, *QUERIES, *(" ".join(dice.choices(DOCUMENTS, k=count)) for count in (1, 1, 2, 3, 5, 9, 15, 25, 60))]


@pytest.mark.parametrize("name", [MINILM, E5])
def test_embeddings_match_sentence_transformers(name):
    from sentence_transformers import SentenceTransformer

    model, texts = SentenceTransformer(name, device="cpu"), mixed_texts()
    with serving(name, "--threads", 1) as server:
        reply = server.client().embeddings.create(model=name, input=texts, extra_body={"truncate_prompt_tokens": -1})
        cut = server.client().embeddings.create(model=name, input=QUERIES, dimensions=64)
        assert server.post("/v1/embeddings", {"input": texts}).status_code == 400
        assert "Matryoshka" in server.log
    found = np.array([entry.embedding for entry in reply.data])
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1, atol=1e-5)
    assert (found * model.encode(texts)).sum(axis=1).min() >= 0.999
    assert reply.usage.prompt_tokens == model.preprocess(texts)["attention_mask"].sum()
    expected = model.encode(QUERIES, truncate_dim=64, normalize_embeddings=True)
    assert (np.array([entry.embedding for entry in cut.data]) * expected).sum(axis=1).min() >= 0.999


def test_the_reranker_ranks_as_sentence_transformers_does():
    from sentence_transformers import CrossEncoder

    model, documents = CrossEncoder(RERANKER, device="cpu"), [*DOCUMENTS, *mixed_texts()]
    with serving(RERANKER, "--threads", 1) as server:
        for query in QUERIES:
            body = {"query": query, "documents": documents, "truncate_prompt_tokens": -1}
            results = server.post("/v2/rerank", body).json()["results"]
            expected = model.predict([(query, documents[result["index"]]) for result in results])
            np.testing.assert_allclose([result["relevance_score"] for result in results], expected, atol=0.1)
            assert expected.argmax() == 0
            # Only documents whose scores are all but tied may change places.
            assert (expected - np.minimum.accumulate(expected)).max() < 0.05


def test_langchain_answers_a_question_over_documents(monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    from langchain_core.output_parsers import StrOutputParser
    from langchain_core.prompts import ChatPromptTemplate
    from langchain_core.runnables import RunnablePassthrough
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    with serving(MINILM, "--threads", 1) as first, serving(checkpoints.GRANITE, "--max-model-len", 1024) as second:
        embeddings = OpenAIEmbeddings(
            model=MINILM,
            base_url=f"{first.url}/v1",
            api_key="none",
            check_embedding_ctx_length=False,
            model_kwargs={"extra_body": {"truncate_prompt_tokens": -1}},
        )
        assert len(embeddings.embed_query("tide " * 999)) == 384
        chat = ChatOpenAI(model=checkpoints.GRANITE, base_url=f"{second.url}/v1", api_key="none", temperature=0)
        retriever = InMemoryVectorStore.from_texts(DOCUMENTS, embeddings).as_retriever(search_kwargs={"k": 2})
        prompt = ChatPromptTemplate.from_template("Answer from these notes.\n\n{notes}\n\nQuestion: {question}")
        notes = retriever | (lambda found: "\n".join(document.page_content for document in found))
        chain = {"notes": notes, "question": RunnablePassthrough()} | prompt | chat | StrOutputParser()
        assert "Marta Quill" in chain.invoke("Who built the lighthouse on Skerrow?")
