"""A text that is tokenized in windows gives the library's own tokens."""

import random
from pathlib import Path

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

import firstlight
from firstlight.frontend.long_text import WINDOW
from firstlight.frontend.tokenizer import Tokenizer

CODE = "".join(path.read_text() for path in sorted(Path(firstlight.__file__).parent.rglob("*.py")))
SIZE = 3 * WINDOW + 77
DICE = random.Random(0)
TEXTS = {
    "code and Chinese": CODE[:SIZE] + "".join(character for character in CODE if not character.isascii()) * 9,
    "spaces": "x" + " " * SIZE,
    "one letter": "so " + "e" * SIZE,
    "digits": "".join(DICE.choices("0123456789", k=SIZE)),
    "a mixture": "".join(DICE.choices(["😀", "e\u0301", "\r\n", " " * 70, "<|endoftext|>", "=" * 99, "它"], k=9000)),
}


@pytest.fixture(scope="module", params=["smol", "granite", "prepended", "metaspace"])
def tokenizer(request, tmp_path_factory):
    if request.param in ("smol", "granite"):
        return Tokenizer(request.getfixturevalue(request.param))
    backend = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
    if request.param == "prepended":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=900, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    backend.train_from_iterator([*CODE[:90_000].splitlines(), *["e" * 64] * 50], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    backend.save(str((folder := tmp_path_factory.mktemp("tokenizer")) / "tokenizer.json"))
    return Tokenizer(folder)


@pytest.mark.parametrize("name", TEXTS)
def test_the_same_tokens_as_in_one_call(tokenizer, name):
    assert len(TEXTS[name]) > 2 * WINDOW
    assert tokenizer.encode(TEXTS[name]) == tokenizer.backend.encode(TEXTS[name]).ids


def test_it_stops_once_it_has_too_many(tokenizer):
    assert 100 < len(tokenizer.encode("word " * 5_000_000, most=100)) <= WINDOW + 2
