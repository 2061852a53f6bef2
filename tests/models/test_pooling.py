"""Models that embed, score and classify, against transformers and sentence-transformers."""

import functools
import json

import numpy as np
import pytest

from firstlight.frontend.request import Prompt
from support import checkpoints
from support.accuracy import BOUND, random_prompts
from support.encoders import Pooled, write_encoder, write_modules
from support.gguf_files import with_tensors, write_gguf
from support.kernels import ALL, NATIVE, quick_only

PROMPTS = random_prompts([1, 5, 70, 600, *range(9, 60, 4)])
CLASSIFIER = "AutoModelForSequenceClassification"
EMBEDDERS = {
    "bert": ("bert", "mean", {}),
    "bert cls": ("bert", "cls", {}),
    "xlm-roberta": ("xlm-roberta", "cls", {}),
    "distilbert": ("distilbert", "mean", {}),
    "roberta": ("roberta", "mean", {}),
    "modernbert": ("modernbert", "mean", {}),
    "modernbert with biases": ("modernbert", "cls", dict.fromkeys(("norm_bias", "mlp_bias", "attention_bias"), True)),
    "qwen3": ("qwen3", "lasttoken", {}),
    "mistral": ("mistral", "mean", {"sliding_window": 40}),
    "qwen2 both ways": ("qwen2", "mean", {"is_causal": False}),
    "embeddinggemma": ("gemma3_text", "mean", {"use_bidirectional_attention": True}),
}
REDUCE = {"mean": lambda rows: rows.mean(0), "cls": lambda rows: rows[0], "lasttoken": lambda rows: rows[-1]}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    @functools.cache
    def written(name):
        kind, mode, config = EMBEDDERS[name]
        return write_modules(write_encoder(tmp_path_factory.mktemp("embedder"), kind, **config), {"pooling_mode": mode})

    return written


def references(folder, loader, prompts, read):
    """In float32, and in transformers' own bfloat16."""
    import torch
    import transformers

    def run(model, prompt):
        inputs = {"input_ids": torch.tensor([prompt.tokens])}
        if prompt.second_text:
            inputs["token_type_ids"] = (torch.arange(len(prompt.tokens)) >= prompt.second_text).long()[None]
        return read(model(**inputs)).numpy()

    prompts = [own if isinstance(own, Prompt) else Prompt(own) for own in prompts]
    models = [getattr(transformers, loader).from_pretrained(folder, dtype=kind) for kind in ("float32", "bfloat16")]
    with torch.inference_mode():
        return [np.array([run(model, prompt) for prompt in prompts]) for model in models]


def check(found, exact, rounded):
    assert found.shape == exact.shape
    assert np.abs(found - exact).mean() <= BOUND * np.abs(rounded - exact).mean()
    assert np.abs(found - exact).max() <= 2 * BOUND * np.abs(rounded - exact).max()  # no single prompt is far off


def check_embedder(folder, mode, reference=None, **settings):
    prompts = [*PROMPTS, [7, 1, 9, 1, 1, 30]]  # RoBERTa gives the padding token no position
    expected = references(reference or folder, "AutoModel", prompts, lambda out: REDUCE[mode](out[0][0].float()))
    check(Pooled(folder, **settings)(prompts), *expected)


@pytest.mark.parametrize("name", quick_only(EMBEDDERS, "bert", "xlm-roberta", "modernbert", "qwen3"))
def test_embeddings_meet_the_bound(embedder, name):
    check_embedder(embedder(name), EMBEDDERS[name][1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert cls", "modernbert", "qwen3"])
@pytest.mark.parametrize(
    "settings",
    [
        *({"kernels": kernel} for kernel in ALL if kernel != NATIVE[0]),
        {"kernels": "triton", "dtype": "float16", "device": "cpu"},
        {"tensor_parallel_size": 2},
        {"pipeline_parallel_size": 2},
    ],
    ids=str,
)
def test_on_other_kernels_and_several_ranks(embedder, name, settings):
    check_embedder(embedder(name), EMBEDDERS[name][1], **settings)


@pytest.mark.slow
@pytest.mark.parametrize("is_older", [False, True])
def test_modernbert_with_its_own_rope_bases_in_both_spellings(tmp_path, is_older):
    thetas = {"global_rope_theta": 900.0, "local_rope_theta": 50.0}
    folder = write_modules(write_encoder(tmp_path, "modernbert", **thetas), {"pooling_mode": "mean"})
    if is_older:
        checkpoints.edit_json(folder / "config.json", drop=["rope_parameters", "layer_types"], **thetas)
    check_embedder(folder, "mean")


@pytest.mark.parametrize("name", quick_only(["bert", "modernbert", "qwen3", "mistral"], "modernbert", "qwen3"))
def test_a_vector_has_the_same_bits_in_any_company(embedder, name):
    together, alone = Pooled(embedder(name), threads=2), Pooled(embedder(name), threads=1, max_num_batched_tokens=48)
    expected = np.concatenate([alone([prompt]) for prompt in PROMPTS])
    assert np.array_equal(together(PROMPTS), expected)
    assert np.array_equal(together(PROMPTS[::-1]), expected[::-1])
    assert any(delta.cached_tokens for delta in together.deltas) == (name == "qwen3")


def test_short_prompts_do_not_fill_a_step_that_a_long_one_may(embedder):
    pooled = Pooled(embedder("bert"), max_num_batched_tokens=100)
    sizes, submit = [], pooled.engine.workers.submit
    pooled.engine.workers.submit = lambda batch: (sizes.append(np.diff(batch.starts).tolist()), submit(batch))
    pooled(random_prompts([40, 40, 40, 600, 40]))
    assert sizes == [[40, 40], [40], [600], [40]]


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("bert", {}),
        pytest.param("xlm-roberta", {}, marks=pytest.mark.slow),
        pytest.param("distilbert", {}, marks=pytest.mark.slow),
        pytest.param("modernbert", {"classifier_pooling": "mean"}, marks=pytest.mark.slow),
        pytest.param("modernbert", {"classifier_bias": True, "norm_bias": True}, marks=pytest.mark.slow),
        pytest.param("qwen3", {}, marks=pytest.mark.slow),
        pytest.param("llama", {}, marks=pytest.mark.slow),
    ],
)
def test_classifiers_meet_the_bound(tmp_path, kind, config):
    folder = write_encoder(tmp_path, kind, CLASSIFIER, id2label=dict(enumerate("abcdefg")), **config)
    prompts = [Prompt(tokens, second_text=len(tokens) // 2 * (kind == "bert")) for tokens in PROMPTS]
    pooled = Pooled(folder)
    check(pooled(prompts), *references(folder, CLASSIFIER, prompts, lambda out: out.logits[0].float()))
    assert (pooled.pooling.labels, pooled.pooling.activation) == (tuple("abcdefg"), "softmax")


def answers_of(folder, no, yes):
    def difference(out):
        return (out.logits[0, -1, yes].float() - out.logits[0, -1, no].float())[None]

    return references(folder, "AutoModelForCausalLM", PROMPTS, difference)


@pytest.mark.parametrize("tied", quick_only([False, True], False))
def test_a_language_model_reranks_by_its_logits_for_no_and_yes(tmp_path, tied):
    folder = write_encoder(tmp_path, "qwen3", "AutoModelForCausalLM", tie_word_embeddings=tied)
    overrides = {"architectures": ["Qwen3ForSequenceClassification"], "is_original_qwen3_reranker": True}
    pooled = Pooled(folder, hf_overrides=overrides | {"classifier_from_token": ["n", "y"]})
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    check(pooled(PROMPTS), *answers_of(folder, vocabulary["n"], vocabulary["y"]))
    assert (pooled.pooling.title, pooled.pooling.activation) == ("a reranker", "sigmoid")


@pytest.mark.slow
@pytest.mark.parametrize("converted", [False, True])
def test_a_gguf_reranker(tiny, tmp_path, converted):
    """llama.cpp's converter keeps the two rows of the output layer apart, and drops the rest."""
    file, reference = write_gguf(tiny, tmp_path, "qwen3", metadata={"qwen3.pooling_type": 4})
    no, yes = (json.loads((tiny / "tokenizer.json").read_text())["model"]["vocab"][word] for word in "ny")
    if converted:
        rows = checkpoints.read_tensors(reference)["lm_head.weight"][[yes, no]].float().numpy()
        file = with_tensors(file, tmp_path / "converted.gguf", {"cls.output.weight": rows, "output.weight": None})
    pooled = Pooled(file, activation_dtype="bfloat16", hf_overrides={"classifier_from_token": ["n", "y"]})
    check(pooled(PROMPTS), *answers_of(reference, no, yes))


@pytest.mark.slow
def test_a_gguf_embedding_model(tiny, tmp_path):
    file, reference = write_gguf(tiny, tmp_path, "qwen3", metadata={"qwen3.pooling_type": 3})
    check_embedder(file, "lasttoken", reference, activation_dtype="bfloat16")


@pytest.mark.slow
@pytest.mark.parametrize("loader", ["AutoModelForMaskedLM", "AutoModelForPreTraining", CLASSIFIER])
def test_a_bert_with_another_head_and_the_first_names_embeds(tmp_path, loader):
    folder = write_encoder(tmp_path / "new", "bert", loader)
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in checkpoints.read_tensors(folder).items()
    }
    check_embedder(checkpoints.rewrite(folder, tmp_path / "old", old), "cls", folder, convert="embed")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pooling", "dense"),
    [
        ({"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, []),
        ({"pooling_mode_mean_sqrt_len_tokens": True, "include_prompt": False}, []),
        ({"pooling_mode": "cls", "include_prompt": False}, []),
        ({"pooling_mode": ["lasttoken", "weightedmean"], "include_prompt": False}, []),
        ({"pooling_mode": "mean"}, [(96, "Tanh"), (40, "Identity")]),
    ],
)
@pytest.mark.parametrize("resaved", [False, True])
def test_modules_act_as_in_sentence_transformers(tmp_path, pooling, dense, resaved):
    from sentence_transformers import SentenceTransformer

    folder = write_modules(write_encoder(tmp_path / "old", "bert"), pooling, dense)
    model = SentenceTransformer(str(folder), model_kwargs={"dtype": "float32"})
    if resaved:  # in the installed version's own layout
        model.save(str(folder := tmp_path / "new"), create_model_card=False)
    instruction, texts = "query: ", ["a", "Where do herons nest?", "tide " * 40]
    prompts = [Prompt(model.tokenizer.encode(instruction + text), unpooled=len(instruction)) for text in texts]
    found = Pooled(folder, dtype="float32")(prompts)
    np.testing.assert_allclose(found, model.encode(texts, prompt=instruction), atol=2e-4)
