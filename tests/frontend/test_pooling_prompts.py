"""Inputs of models that pool become the tokens that transformers and sentence-transformers give them."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, normalizers

from firstlight.checkpoint.hub import Hub
from firstlight.config.pooling import Pooling
from firstlight.config.resolve import resolve
from firstlight.errors import EngineError, RequestError
from firstlight.frontend.pooling.call import Scoring
from firstlight.frontend.pooling.options import InputOptions
from firstlight.frontend.pooling.prompts import PromptMaker
from firstlight.frontend.pooling.results import Postprocessor
from firstlight.startup.start import start
from support import retrieval
from support.encoders import write_encoder
from support.retrieval import CLS, LENGTH, SEP, WORDS

PIECES = [*WORDS, "Heron", "xyz", "[SEP]", "ΟΔΟΣ", "?", "\r\n", "  ", "\ufeff", "😀", "a" * 120]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=40).map(" ".join)
SIDES = st.sampled_from(["left", "right"])
SYSTEM = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
ENDING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
DEFAULT = "Given a web search query, retrieve relevant passages that answer the query"
DOCUMENT_FIRST = (
    "{{ instruction }}[{{ (messages | selectattr('role', 'eq', 'document') | first).content }}]"
    "({{ (messages | selectattr('role', 'eq', 'query') | first).content }})"
)


def started(**own):
    return start(resolve({"log_level": "error"} | own))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = retrieval.write_embedder(tmp_path_factory.mktemp("bert"))
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    reference.normalizer = normalizers.Sequence([normalizers.Lowercase(), reference.normalizer])
    reference.no_padding()
    return started(model=folder).intake, reference


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return started(**retrieval.write_language_reranker(tmp_path_factory.mktemp("qwen")))


def maker(intake, **options):
    return PromptMaker(intake, intake.pooling, InputOptions(**options), "input")


def laid_out(model, query, document, **options):
    scoring = Scoring([query], [document], Postprocessor(model.intake.pooling))
    (prompt,) = scoring.prompts(model.intake, model.plan.settings, InputOptions(**options))
    return model.intake.tokenizer.decode(prompt.tokens)


@given(st.lists(TEXTS, min_size=1, max_size=3), st.integers(3, LENGTH), SIDES)
def test_texts_are_cut_as_the_library_cuts_them(bert, texts, most, side):
    intake, reference = bert
    reference.enable_truncation(most, direction=side)
    prompts = maker(intake, truncate_prompt_tokens=most, truncation_side=side).texts(texts)
    assert [prompt.tokens for prompt in prompts] == [reference.encode(text).ids for text in texts]


@settings(max_examples=200)
@given(TEXTS, TEXTS, st.integers(5, LENGTH), SIDES)
def test_pairs_are_cut_longest_first_and_have_their_types(bert, query, document, most, side):
    intake, reference = bert
    reference.no_truncation()
    parts = [reference.encode(text, add_special_tokens=False) for text in (query, document)]
    reference.enable_truncation(most, direction=side)
    expected = reference.post_process(*parts)
    (prompt,) = maker(intake, truncate_prompt_tokens=most, truncation_side=side).pairs([query], [document])
    assert (prompt.tokens, prompt.second_text) == (expected.ids, expected.type_ids.index(1))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("gap", "size"), [(1, 150_000), (90, 150_000), (1500, 120_000)])
def test_a_long_text_is_cut_as_if_all_of_it_were_tokenized(bert, side, gap, size):
    intake, reference = bert
    text = (" " * gap).join(WORDS[number**2 % 7] for number in range(size // (gap + 5)))
    reference.enable_truncation(LENGTH, direction=side)
    (prompt,) = maker(intake, truncate_prompt_tokens=-1, truncation_side=side).texts([text])
    assert prompt.tokens == reference.encode(text).ids


def test_an_input_may_fill_the_model_and_one_more_token_is_refused_with_its_count(bert):
    fitting = "tide " * (LENGTH - 2)
    assert len(next(maker(bert[0]).texts([fitting])).tokens) == LENGTH
    for words, count in [(LENGTH - 1, "49"), (5000, "5002"), (10**6, r"at least \d+")]:
        with pytest.raises(RequestError, match=rf"is 48 tokens, but input\[1\] has {count}\..*truncate_prompt_tokens"):
            list(maker(bert[0]).texts([fitting, "tide " * words]))
    with pytest.raises(RequestError, match=r"input\[1\], with its query, has 49\."):
        list(maker(bert[0]).pairs(["reed"], ["tide " * 44, "tide " * 45]))


def test_megabytes_of_blanks_are_not_read_to_the_end(bert):
    with pytest.raises(RequestError, match="only 0 tokens in 262,144 characters"):
        list(maker(bert[0], truncate_prompt_tokens=-1).texts([" " * 10**7 + "tide"]))


def test_limits_on_the_query_and_the_document(bert):
    def lengths(**options):
        (prompt,) = maker(bert[0], **options).pairs(["reed " * 10], ["tide " * 900])
        return prompt.second_text - 2, len(prompt.tokens) - prompt.second_text - 1

    assert lengths(max_tokens_per_doc=7) == (10, 7)
    assert lengths(max_tokens_per_doc=7, max_tokens_per_query=4) == (4, 7)
    assert lengths(max_tokens_per_doc=4096) == (10, 35)  # Cohere's clients send it, whatever the model
    with pytest.raises(RequestError, match="maximum context length"):
        lengths(max_tokens_per_query=4)


def test_token_ids_keep_their_special_tokens_when_cut(bert):
    own = maker(bert[0], truncate_prompt_tokens=4)
    assert own.token_ids([CLS, 7, 8, 9, SEP], 0).tokens == [CLS, 7, 8, SEP]
    assert own.token_ids([5, 6, 7, 8, 9], 0).tokens == [5, 6, 7, 8]


def test_a_named_prompt_goes_first_and_is_counted(bert):
    intake, reference = bert
    reference.no_truncation()
    for name, start_text in [("query", "query: "), ("search_document", "passage: "), ("clustering", ""), (None, "")]:
        (prompt,) = maker(intake, prompt_name=name).texts(["reed"])
        assert (prompt.tokens, prompt.unpooled) == (reference.encode(start_text + "reed").ids, 3 * bool(start_text))
    default = dataclasses.replace(intake.pooling, default_prompt="nest ", padding=SEP)
    (prompt,) = PromptMaker(intake, default, InputOptions(), "input").texts(["reed"])
    assert prompt.tokens == reference.encode("nest reed").ids[:-1]


def test_a_language_model_gets_qwens_format_once(qwen):
    query, document = f"{SYSTEM}<Instruct>: {DEFAULT}\n<Query>: {{why}}\n", f"<Document>: so{ENDING}"
    assert laid_out(qwen, "{why}", "so") == laid_out(qwen, query, document) == query + document
    assert "<Instruct>: Sort\n" in laid_out(qwen, "a", "b", chat_template_kwargs={"instruction": "Sort"})


def test_its_format_survives_truncation(qwen):
    head = f"{SYSTEM}<Instruct>: {DEFAULT}\n<Query>: "
    assert laid_out(qwen, "why", "abcdefgh", max_tokens_per_doc=3) == f"{head}why\n<Document>: abc{ENDING}"
    cut = laid_out(qwen, "why", "abcdefgh", max_tokens_per_doc=3, max_tokens_per_query=2, truncation_side="left")
    assert cut == f"{head}hy\n<Document>: fgh{ENDING}"
    for query, document in [("why", "x" * 10**6), (f"{head}why\n", f"<Document>: {'x' * 900}{ENDING}")]:
        text = laid_out(qwen, query, document, truncate_prompt_tokens=-1)
        assert text == f"{head}why\n<Document>: {'x' * text.count('x')}{ENDING}"
        assert len(qwen.intake.tokenizer.encode(text)) == qwen.intake.context
    with pytest.raises(RequestError, match="leaves none for the text"):
        laid_out(qwen, "why", "so", truncate_prompt_tokens=20)
    with pytest.raises(RequestError, match="leaves none for the text"):
        laid_out(qwen, "why", "so", chat_template_kwargs={"instruction": "x" * 10**7})
    count = len(qwen.intake.tokenizer.encode(f"{head}why\n<Document>: {'x' * 50_000}{ENDING}"))
    with pytest.raises(RequestError, match=rf"documents\[0\], with its query, has {count}\."):
        laid_out(qwen, "why", "x" * 50_000)


def test_a_template_for_pairs(qwen, tmp_path):
    options = {"chat_template_kwargs": {"instruction": "Sort"}, "max_tokens_per_doc": 2, "max_tokens_per_query": 1}
    assert laid_out(qwen, "why", "thus", chat_template=DOCUMENT_FIRST, **options) == "Sort[th](w)"
    own = retrieval.write_language_reranker(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(DOCUMENT_FIRST)
    assert laid_out(started(**own), "why", "thus") == "[thus](why)"
    with pytest.raises(RequestError, match="leaves out the query or the document"):
        laid_out(qwen, "why", "thus", chat_template="{{ messages[0].content }}")


def test_a_template_that_is_passed_gets_the_tokenizers_special_tokens(tmp_path):
    template = "query: {{ messages[0].content }} passage: {{ messages[1].content }}"
    model = started(model=retrieval.write_classifier(tmp_path, "fit"), chat_template=template)
    for document, options in [("tide tide", {}), ("tide " * 99, {"truncate_prompt_tokens": 9})]:
        scoring = Scoring(["reed"], [document], Postprocessor(model.intake.pooling))
        (prompt,) = scoring.prompts(model.intake, model.plan.settings, InputOptions(**options))
        assert prompt.tokens == model.intake.tokenizer.encode("query: reed passage: tide tide")


def test_vectors_are_cut_before_they_are_normalized():
    model = Pooling("embed", 4, normalizes=True, dimensions=(2,), default_dimensions=2)
    vectors = np.array([[3, 4, 0, 12], [0, 0, 0, 0]], np.float32)
    np.testing.assert_allclose(Postprocessor(model)(vectors), [[0.6, 0.8], [0, 0]])
    np.testing.assert_allclose(Postprocessor(model, 4)(vectors), vectors / 13)
    np.testing.assert_array_equal(Postprocessor(model, 2, False)(vectors), vectors[:, :2])
    with pytest.raises(RequestError, match="trained for 2"):
        Postprocessor(model, 3)
    with pytest.raises(EngineError, match="not finite"):
        Postprocessor(model)(vectors * np.nan)


def test_sure_matches_keep_their_order():
    scores = Postprocessor(Pooling("classify", 1, activation="sigmoid"))(
        np.array([[-900], [0], [18], [19]], np.float32)
    )
    assert scores[0] == 0 < scores[1] == 0.5 < scores[2] < scores[3] < 1


@pytest.mark.slow
def test_a_cut_document_has_the_tokens_of_qwens_own_recipe(tmp_path, smol):
    """With a trained vocabulary, whose tokens span the joints between the format and the texts."""
    own = retrieval.write_language_reranker(tmp_path, vocab_size=49152)
    model, document = started(**own, tokenizer=smol), "Herons nest in trees.\n" * 4000
    encode = model.intake.tokenizer.encode
    whole, ending = encode(f"{SYSTEM}<Instruct>: {DEFAULT}\n<Query>: Why?\n<Document>: {document}"), encode(ENDING)
    scoring = Scoring(["Why?"], [document], Postprocessor(model.intake.pooling))
    (prompt,) = scoring.prompts(model.intake, model.plan.settings, InputOptions(truncate_prompt_tokens=200))
    assert prompt.tokens == whole[: 200 - len(ending)] + ending


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "answerdotai/ModernBERT-base"]
)
def test_the_tokenizers_of_xlm_roberta_and_modernbert(tmp_path, name):
    from transformers import AutoTokenizer

    source = str(Hub(name, None, None, None).fetch(["config.json", "tokenizer*.json", "special_tokens_map.json"]))
    reference = AutoTokenizer.from_pretrained(source)
    folder = write_encoder(tmp_path, "bert", vocab_size=len(reference), hidden_size=32, num_attention_heads=1)
    intake = started(model=folder, tokenizer=source, max_model_len=64).intake
    texts = ["", " Herons  nest. ", "a\r\nb\n", "\ufeffÜber 鷺 😀 ﬁn", "x </s> [SEP] y", "The tide is out. " * 900]
    own, cut = maker(intake, truncate_prompt_tokens=-1), {"truncation": True, "max_length": 64}
    assert [prompt.tokens for prompt in own.texts(texts)] == reference(texts, **cut).input_ids
    assert [prompt.tokens for prompt in own.pairs(texts, texts[::-1])] == reference(texts, texts[::-1], **cut).input_ids
