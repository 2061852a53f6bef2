"""A BERT that has only vocab.txt gets the tokens that transformers gives it."""

import json
import string

import pytest

from firstlight import StartError
from firstlight.checkpoint.contents import tokenizer_file
from firstlight.frontend.tokenizer import Tokenizer

LETTERS = [*string.ascii_letters, "é", "鷺"]
LINES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "\u2028", "<s>", *LETTERS, *(f"##{own}" for own in LETTERS), "."]
TEXTS = ["", "Café  HERON.\r\n", "鷺鷺 😀 a\0b", "x [SEP] [mask] <s> y", "a" * 101, "Reed reeds <e1>"]
ADDED = {str(len(LINES)): {"content": "reed", "normalized": True, "special": False}}


def write(folder, files, ending="\n", encoding="utf-8"):
    (folder / "vocab.txt").write_text("".join(line + ending for line in LINES), encoding, newline="")
    for name, content in ({"config": {"model_type": "bert"}} | files).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "files",
    [
        {},
        {"config": {"model_type": "distilbert"}, "tokenizer_config": {"do_lower_case": False}},
        {"tokenizer_config": {"strip_accents": False, "tokenize_chinese_chars": False}},
        {"tokenizer_config": {"tokenizer_class": "BertTokenizerFast", "added_tokens_decoder": ADDED}},
        {"special_tokens_map": {"cls_token": {"content": "<s>"}}},
        {
            "added_tokens": {"<e1>": len(LINES) + 1, "reed": len(LINES)},
            "special_tokens_map": {"additional_special_tokens": ["<e1>"]},
        },
    ],
    ids=lambda files: str(files)[:70],
)
def test_the_tokens_are_those_of_transformers(tmp_path, files):
    from transformers import AutoTokenizer

    own, reference = Tokenizer(write(tmp_path, files)), AutoTokenizer.from_pretrained(tmp_path)
    assert [own.encode(text) for text in TEXTS] == reference(TEXTS).input_ids
    pair, expected = own.backend.encode("ab", "c"), reference("ab", "c", return_token_type_ids=True)
    assert (pair.ids, pair.type_ids) == (expected.input_ids, expected.token_type_ids)


@pytest.mark.parametrize(("ending", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_a_line_is_a_token(tmp_path, ending, encoding):
    tokens = Tokenizer(write(tmp_path, {}, ending, encoding)).encode("Ab. [PAD]")
    assert [LINES[token] for token in tokens] == ["[CLS]", "a", "##b", ".", "[PAD]", "[SEP]"]


def test_a_vocabulary_of_another_kind_is_not_taken_for_berts(tmp_path):
    assert tokenizer_file(write(tmp_path, {"tokenizer_config": {"tokenizer_class": "BertJapaneseTokenizer"}})) is None
    with pytest.raises(StartError, match="has no line '<unk>'"):
        Tokenizer(write(tmp_path, {"tokenizer_config": {"unk_token": "<unk>"}}))
