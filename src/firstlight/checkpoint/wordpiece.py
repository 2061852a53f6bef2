"""BERT's tokenizer, for the many checkpoints that have its vocab.txt and no tokenizer.json."""

import re
from pathlib import Path

from firstlight.checkpoint import tokenizer_json
from firstlight.checkpoint.config import Config
from firstlight.checkpoint.files import Json, corrupt, read_json, read_text

VOCABULARY = "vocab.txt"
SPECIAL_TOKENS = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}


def wordpiece_file(folder: Path) -> Path | None:
    """Other tokenizers, such as those for Japanese, keep a vocab.txt too, but cut words in their own ways."""
    if not (folder / VOCABULARY).exists():
        return None
    settings, config = (read_json(folder / name, optional=True) for name in ("tokenizer_config.json", "config.json"))
    kind = settings.get("tokenizer_class") or config.get("tokenizer_class") or config.get("model_type")
    is_bert = re.fullmatch("(distil)?bert(tokenizer(fast)?)?", str(kind), re.IGNORECASE)
    return folder / VOCABULARY if is_bert and not settings.get("auto_map") else None


def _added_tokens(folder: Path, settings: Config) -> dict[str, Json]:
    """By their text. Older versions of transformers list them in a file of their own."""
    older, newer = Config(read_json(folder / "added_tokens.json", optional=True), "added_tokens.json"), {}
    for token in (listed := settings.section("added_tokens_decoder")).values:
        entry = listed.section(token)
        if not token.isdecimal():
            raise settings.invalid("added_tokens_decoder", "its keys must be token ids")
        usual = tokenizer_json.added_token(int(token), entry.get("content", ""), False)
        newer[usual["content"]] = {key: entry.get(key, value) for key, value in usual.items()}
    return newer or {
        text: tokenizer_json.added_token(older.get(text, 0), text, False) | {"normalized": True}
        for text in older.values
    }


def read_wordpiece(file: Path, settings: Json) -> tuple[Json, Json]:
    """As tokenizer.json and tokenizer_config.json. `settings` are those of the latter, if it is there."""
    lines = re.split("\r?\n", read_text(file).rstrip("\r\n"))  # not splitlines(): U+2028 is a token of Chinese BERT's
    vocabulary = {token: place for place, token in enumerate(lines)}
    config = Config(settings, "tokenizer_config.json").with_defaults(SPECIAL_TOKENS)
    added = _added_tokens(file.parent, config)
    known = vocabulary | {text: token["id"] for text, token in added.items()}

    def text_of(token: object) -> str:
        return str(token.get("content") if isinstance(token, dict) else token)

    named = {name: text_of(config.values[name]) for name in SPECIAL_TOKENS}
    if lacking := [named[name] for name in ("unk_token", "cls_token", "sep_token") if named[name] not in known]:
        raise corrupt(file, f"is not a BERT vocabulary: it has no line {lacking[0]!r:.40}")
    for text in [*named.values(), *map(text_of, config.get("additional_special_tokens", list[object]()))]:
        if text in known:
            added[text] = tokenizer_json.added_token(known[text], text, True)
    ends = {name: (named[f"{name}_token"], known[named[f"{name}_token"]]) for name in ("cls", "sep")}
    model = {"unk_token": named["unk_token"], "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "added_tokens": sorted(added.values(), key=lambda token: token["id"]),
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
            "strip_accents": config.optional("strip_accents", bool),
            "lowercase": config.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {"type": "WordPiece", "vocab": vocabulary} | model,
        "post_processor": {"type": "BertProcessing"} | ends,
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }, config.values
