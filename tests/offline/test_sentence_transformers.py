"""Checkpoints that sentence-transformers itself saves give its numbers."""

import numpy as np
import pytest

from firstlight import LLM, PoolingParams, RequestError
from support import checkpoints, retrieval
from support.encoders import write_encoder

pytestmark = pytest.mark.slow
TEXTS = ["heron", "Where do herons nest?", "", "tide " * 400]
CUT = {"use_tqdm": False, "tokenization_kwargs": {"truncation": True}}
PROMPTS = {"prompts": {"query": "query: ", "document": "passage: "}, "default_prompt_name": "document"}
PARTS = "{% for message in messages %}{{ message.role }}({{ message.content[0].text }}){% endfor %}"


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return retrieval.write_wordpiece(write_encoder(tmp_path_factory.mktemp("bert"), "bert", pad_token_id=retrieval.PAD))


def write_chat_model(folder, template=checkpoints.TEMPLATE):
    write_encoder(folder, "qwen3", "AutoModelForCausalLM")
    checkpoints.edit_json(folder / "tokenizer_config.json", chat_template=template)
    return folder


def first_module(folder, **options):
    from sentence_transformers.sentence_transformer.modules import Transformer

    return Transformer(str(folder), model_kwargs={"dtype": "float32"}, **options)


def served(model, folder):
    model.save(str(folder), create_model_card=False)
    return LLM(folder, dtype="float32", log_level="error")


def check_embeddings(model, folder):
    llm = served(model, folder)
    for name in (None, "query"):
        outputs = llm.embed(TEXTS, pooling_params=PoolingParams(prompt_name=name), **CUT)
        expected = model.encode(TEXTS, prompt_name=name)
        np.testing.assert_allclose([own.outputs.embedding for own in outputs], expected, atol=2e-4)
    return llm


def check_scores(model, folder):
    llm = served(model, folder)
    expected = model.predict([("nest", text) for text in TEXTS])
    np.testing.assert_allclose([own.outputs.score for own in llm.score("nest", TEXTS, **CUT)], expected, atol=2e-4)
    return llm


def layers(outputs, **last):
    """The head of the Ettin rerankers."""
    import torch
    from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm

    torch.manual_seed(0)
    norm = LayerNorm(64)
    for values in norm.parameters():
        values.data.uniform_(0.5, 1.5)
    return [Dense(128, 64, False, torch.nn.ReLU()), norm, Dense(64, outputs, activation_function=None, **last)]


def test_an_embedder_with_layers_prompts_and_a_length(bert, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling

    first = first_module(bert, processing_kwargs={"text": {"max_length": 30}})
    modules = [first, Pooling(128, include_prompt=False), *layers(24), Normalize()]
    model = SentenceTransformer(modules=modules, **PROMPTS)
    llm = check_embeddings(model, tmp_path)
    outputs = llm.score("nest", TEXTS, pooling_params=PoolingParams(prompt_name="query"), **CUT)
    expected = model.encode_document(TEXTS) @ model.encode_query("nest")
    np.testing.assert_allclose([own.outputs.score for own in outputs], expected, atol=2e-4)


def test_a_reranker_whose_head_is_made_of_modules(bert, tmp_path):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.sentence_transformer.modules import Pooling

    modules = [first_module(bert), Pooling(128, "cls"), *layers(1, module_output_name="scores")]
    check_scores(CrossEncoder(modules=modules), tmp_path)


@pytest.mark.parametrize(
    ("template", "variables"),
    [(checkpoints.TEMPLATE, {}), (checkpoints.TEMPLATE, {"add_generation_prompt": True}), (PARTS, {})],
    ids=["plain", "generation prompt", "content parts"],
)
def test_an_embedder_made_of_a_chat_model_uses_its_template(tmp_path, template, variables):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling

    base = write_chat_model(tmp_path / "base", template)
    first = first_module(base, max_seq_length=100, processing_kwargs={"chat_template": variables})
    llm = check_embeddings(SentenceTransformer(modules=[first, Pooling(128, "lasttoken")], **PROMPTS), tmp_path / "new")
    with pytest.raises(RequestError, match=r"100 tokens, but prompts\[3\] has 20\d\d\."):
        llm.embed(TEXTS)


@pytest.mark.parametrize("no", [9, None])
def test_a_reranker_made_of_a_chat_model_needs_no_flag(tmp_path, no):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.cross_encoder.modules import LogitScore

    first = first_module(write_chat_model(tmp_path / "base"), transformer_task="text-generation")
    llm = check_scores(CrossEncoder(modules=[first, LogitScore(5, no)], **PROMPTS), tmp_path / "new")
    with pytest.raises(RequestError, match=r"is a reranker.*--runner generate"):
        llm.generate("x")
