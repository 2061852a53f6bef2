"""Small models for retrieval, with the kinds of tokenizer that real ones have."""

import json
import string

from support import checkpoints
from support.encoders import write_encoder, write_modules

CLASSIFIER = "AutoModelForSequenceClassification"
LENGTH = 48
PAD, UNKNOWN, CLS, SEP = range(4)
WORDS = ["heron", "tide", "reed", "nest", "marsh", "query", "passage"]


def write_wordpiece(folder):
    """BERT's kind, cased, and saved with truncation and padding switched on, as MiniLM's is."""
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

    special, letters = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"], [*string.ascii_letters, *"οδσς"]
    spellings = [*special, *letters, *(f"##{letter}" for letter in letters), *WORDS, *":.,?"]
    tokenizer = Tokenizer(models.WordPiece({word: token for token, word in enumerate(spellings)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", SEP), ("[CLS]", CLS))
    tokenizer.add_special_tokens(special)
    tokenizer.enable_truncation(12)
    tokenizer.enable_padding(length=12)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "BertTokenizer", "do_lower_case": False, "model_max_length": LENGTH}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_embedder(folder):
    write_wordpiece(write_encoder(folder, "bert", pad_token_id=PAD))
    write_modules(folder, {"pooling_mode": "mean", "include_prompt": False}, normalize=True)
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": LENGTH, "do_lower_case": True}))
    prompts = {"prompts": {"query": "query: ", "passage": "passage: "}}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    return folder


def write_classifier(folder, *labels):
    return write_wordpiece(
        write_encoder(folder, "bert", CLASSIFIER, id2label=dict(enumerate(labels)), pad_token_id=PAD)
    )


def write_language_reranker(folder, **config):
    """Returns its settings. It answers n or y."""
    write_encoder(folder, "qwen3", "AutoModelForCausalLM", **config)
    checkpoints.write_tokenizer(folder)  # with a chat template that is not for pairs
    overrides = {"architectures": ["Qwen3ForSequenceClassification"], "is_original_qwen3_reranker": True}
    return {"model": folder, "hf_overrides": overrides | {"classifier_from_token": ["n", "y"]}}
