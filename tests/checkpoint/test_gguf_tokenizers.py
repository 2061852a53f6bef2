"""Tokenizers built from GGUF metadata, against transformers."""

import pytest
import sentencepiece
from transformers import AutoTokenizer

from firstlight.checkpoint.gguf.pretokenizers import PRETOKENIZERS
from firstlight.frontend.tokenizer import Tokenizer
from support.accuracy import TEXTS
from support.gguf_files import vocabulary_metadata, write_file

SAMPLES = [*TEXTS, "你好，世界！龘", "🙂👩‍👩‍👧 ok", "a   b \t\n\n\n     c  ", "I'LL pay 1234567.89€", "x\r\ny"]


def from_metadata(folder, metadata):
    return Tokenizer(write_file(folder / "vocabulary.gguf", "llama", metadata, {}))


@pytest.mark.parametrize(("model", "pre"), [("smol", "smollm"), ("granite", "dbrx")])
def test_byte_level_bpe(request, tmp_path, model, pre):
    folder = request.getfixturevalue(model)
    ours, theirs = from_metadata(tmp_path, vocabulary_metadata(folder, pre)), AutoTokenizer.from_pretrained(folder)
    for text in [*SAMPLES, f"{theirs.eos_token} hi{theirs.eos_token}"]:
        assert ours.encode(text) == theirs.encode(text)
        assert ours.decode(ours.encode(text)) == text


@pytest.mark.parametrize("pre", sorted({words: name for name, words in PRETOKENIZERS.items()}.values()))
def test_every_pre_tokenizer_keeps_the_text(tiny, tmp_path, pre):
    ours = from_metadata(tmp_path, vocabulary_metadata(tiny, pre))
    assert [ours.decode(ours.encode(text)) for text in SAMPLES] == SAMPLES


@pytest.mark.parametrize("adds_space", [True, False])
def test_sentencepiece(tmp_path, adds_space):
    options = {"model_type": "bpe", "vocab_size": 420, "byte_fallback": True, "normalization_rule_name": "identity"}
    options |= {"remove_extra_whitespaces": False, "add_dummy_prefix": adds_space, "allow_whitespace_only_pieces": True}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS * 3), model_prefix=tmp_path / "pieces", minloglevel=2, **options
    )
    theirs = sentencepiece.SentencePieceProcessor(str(tmp_path / "pieces.model"))
    own = {
        "model": "llama",
        "tokens": theirs.id_to_piece(list(range(420))),
        "scores": theirs.get_score(list(range(420))),
    }
    own |= {"token_type": [2, 3, 3, *[6] * 256, *[1] * 161], "bos_token_id": 1, "add_space_prefix": adds_space}
    ours = from_metadata(tmp_path, {f"tokenizer.ggml.{key}": value for key, value in own.items()})
    for text in SAMPLES:
        assert ours.encode(text) == theirs.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text
