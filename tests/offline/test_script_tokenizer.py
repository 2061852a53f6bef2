import copy
import pickle

import numpy as np
import pytest

from firstlight.tokenizers import get_tokenizer

TEXTS = ["Hello , world ! It 's here", "", "naïve café 你好 🙂\n\n  indented", "one two three four five six seven " * 3]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
PLAIN_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}. {% endfor %}"
CALLS = [
    {},
    {"add_special_tokens": False},
    {"padding": True},
    {"padding": "max_length", "max_length": 12, "truncation": True},
    {"padding": "longest", "pad_to_multiple_of": 8, "padding_side": "left"},
    {"max_length": 6},
    {"truncation": True},
    {"padding": True, "return_offsets_mapping": True, "return_special_tokens_mask": True, "return_length": True},
    {"return_token_type_ids": True, "return_attention_mask": False},
    {"padding": True, "padding_side": "left", "return_offsets_mapping": True, "return_token_type_ids": True},
    {"truncation": True, "max_length": 9, "padding": True, "return_overflowing_tokens": True},
    {"truncation": True, "max_length": 9, "stride": 2, "return_overflowing_tokens": True},
]


@pytest.fixture(
    scope="module",
    params=[
        "smol",
        pytest.param("ibm-granite/granite-4.0-350m", marks=pytest.mark.slow),
        pytest.param("sentence-transformers/all-MiniLM-L6-v2", marks=pytest.mark.slow),
    ],
)
def pair(request):
    from transformers import AutoTokenizer

    name = request.getfixturevalue("smol") if request.param == "smol" else request.param
    return get_tokenizer(name), AutoTokenizer.from_pretrained(name)


@pytest.mark.parametrize("options", CALLS)
def test_a_call_gives_what_transformers_gives(pair, options):
    ours, theirs = pair
    for texts in ([TEXTS[0]], [TEXTS], [tuple(TEXTS)], [TEXTS[0], "Why"], [TEXTS, ["Why"] * 4]):
        assert ours(*texts, **options) == dict(theirs(*texts, **options))


@pytest.mark.parametrize("kind", ["np", "pt"])
def test_tensors(pair, kind):
    for text in (TEXTS, TEXTS[0]):
        ours, theirs = (tokenizer(text, padding=True, return_tensors=kind) for tokenizer in pair)
        assert (ours.keys(), type(ours.input_ids)) == (theirs.keys(), type(theirs.input_ids))
        assert ours.input_ids.dtype == theirs.input_ids.dtype
        ours = ours.to("cpu")
        assert all(ours[key].tolist() == theirs[key].tolist() for key in theirs)
        assert pair[0].batch_decode(ours.input_ids, True) == pair[1].batch_decode(theirs.input_ids, True)


USES = [
    len,
    lambda tok: (tok.get_vocab(), tok.get_added_vocab(), tok.vocab_size, tok.model_max_length),
    lambda tok: (tok.special_tokens_map, tok.padding_side, tok.truncation_side, tok.chat_template),
    lambda tok: (tok.bos_token_id, tok.eos_token_id, tok.pad_token_id, tok.unk_token_id, tok.sep_token_id),
    lambda tok: (sorted(tok.all_special_ids), sorted(tok.all_special_tokens)),
    lambda tok: [tok.decode(tok.encode(text), skip) for text in TEXTS for skip in (False, True)],
    lambda tok: (tok.decode(500), tok.decode(np.array([500, 600])), tok.decode([[500], [600]]), tok.decode([])),
    lambda tok: tok.decode(tok.encode(TEXTS[0]), clean_up_tokenization_spaces=True),
    lambda tok: (tok.encode("a", "b"), tok.encode(TEXTS[3], truncation=True, max_length=5)),
    lambda tok: [tok.convert_tokens_to_string(tok.tokenize(text)) for text in TEXTS],
    lambda tok: (tok.convert_tokens_to_ids(tok.tokenize(TEXTS[2])), tok.convert_tokens_to_ids("no such token")),
    lambda tok: (tok.convert_ids_to_tokens(500), tok.convert_ids_to_tokens([tok.pad_token_id, 500], True)),
    lambda tok: dict(tok.pad([{"input_ids": [5]}, {"input_ids": [6, 7]}])),
    lambda tok: (dict(tok(["Hello", "world"], is_split_into_words=True)), dict(tok([["a", "b"], ["c", "d"]]))),
    lambda tok: tok.num_special_tokens_to_add(pair=True),
    lambda tok: [dict(tok(f"a {tok.pad_token}", split_special_tokens=split, max_length=20)) for split in (True, False)],
    lambda tok: [
        (row := tok(TEXTS, ["Why"] * 4, padding=True)).tokens(),
        row.word_ids(2),
        row.sequence_ids(1),
        row.data,
    ],
    lambda tok: (tok.decode(tok("a b")), tok.batch_decode([[500], []], spaces_between_special_tokens=False)),
    lambda tok: dict(tok.pad({"input_ids": [5, 6]}, padding="max_length", max_length=4)),
    lambda tok: tok.pad({"input_ids": [5, 6]}, return_tensors="np").input_ids.shape,
    lambda tok: dict(tok.pad({"input_ids": [[5, 6], [7]]}, return_attention_mask=False)),
    lambda tok: tok.apply_chat_template(np.array(CHAT), chat_template=PLAIN_TEMPLATE, tokenize=False),
]


@pytest.mark.parametrize("use", USES)
def test_other_uses_give_what_transformers_gives(pair, use):
    assert use(pair[0]) == use(pair[1])


@pytest.mark.parametrize(
    "options",
    [
        {"tokenize": False, "add_generation_prompt": True},
        {"tokenize": False, "continue_final_message": True},
        {"return_dict": False},
        {"return_dict": True, "tokenizer_kwargs": {"return_attention_mask": False}},
        {"return_dict": True, "padding": True, "truncation": True, "max_length": 16},
        {"tokenize": False, "chat_template": "{{ messages | tojson }} {{ mood }}{{ pad_token }}", "mood": "glad"},
    ],
)
def test_chat_templates(pair, options):
    options = options if pair[1].chat_template else {"chat_template": PLAIN_TEMPLATE} | options
    for chats in (CHAT, [CHAT, CHAT[1:]]):
        ours, theirs = (tokenizer.apply_chat_template(chats, **options) for tokenizer in pair)
        assert ours == (dict(theirs) if options.get("return_dict") else theirs)


def test_it_loads_with_transformers_keywords(tiny):
    tokenizer = get_tokenizer(tiny, use_fast=True, model_max_length=3, padding_side="left", token=None, cache_dir=None)
    assert (len(tokenizer.encode(TEXTS[3], truncation=True)), tokenizer.padding_side) == (3, "left")


def test_what_it_cannot_do_is_refused(llm):
    tokenizer = llm.get_tokenizer()
    with pytest.raises(ValueError, match="cannot add tokens"):
        tokenizer.add_special_tokens({"pad_token": "[NEW]"})
    with pytest.raises(ValueError, match="not supported"):
        tokenizer.apply_chat_template(CHAT, return_dict=True, return_assistant_tokens_mask=True)
    with pytest.raises(ValueError, match="takes token ids"):
        tokenizer.decode(["Hello"])


def test_a_scripts_settings_hold_but_do_not_reach_the_engine(llm):
    tokenizer = copy.copy(llm.get_tokenizer())
    whole = tokenizer.encode(TEXTS[3])
    tokenizer.pad_token = None
    with pytest.raises(ValueError, match="no padding token"):
        tokenizer(TEXTS, padding=True)
    assert tokenizer.add_special_tokens({"pad_token": tokenizer.eos_token}) == 0
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    tokenizer.pad_token_id, tokenizer.padding_side, tokenizer.truncation_side = 7, "left", "left"
    tokenizer.chat_template = "{{ messages[0].content }}!"
    for own in (tokenizer, pickle.loads(pickle.dumps(tokenizer))):
        assert own(["", TEXTS[3]], padding=True, truncation=True, max_length=3).input_ids == [[7] * 3, whole[-3:]]
        assert own.apply_chat_template(CHAT, tokenize=False) == "Be brief.!"
    assert llm.generate(TEXTS[3], use_tqdm=False)[0].prompt_token_ids == whole
    assert llm.get_tokenizer() is llm.get_tokenizer()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"text": None}, "takes valid Unicode text"),
        ({"text": [1, 2]}, "takes valid Unicode text"),
        ({"text": TEXTS, "return_tensors": "np"}, "padding=True"),
        ({"text": "a", "return_tensors": "tf"}, "np or pt"),
        ({"text": TEXTS, "text_pair": "b"}, "as long as text"),
    ],
)
def test_a_wrong_call_names_its_cause(llm, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        llm.get_tokenizer()(**arguments)
