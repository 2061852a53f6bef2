"""A checkpoint's side of text: tokenizer, chat template, sampling defaults and the tokens that end a reply."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from firstlight.checkpoint.files import Json, read_json
from firstlight.config.sampling import SamplingParams
from firstlight.config.settings import Settings
from firstlight.errors import Cause, RequestError, StartError
from firstlight.frontend.parsers.formats import ReplyFormat, reply_format
from firstlight.frontend.template import ChatTemplate
from firstlight.frontend.tokenizer import Tokenizer
from firstlight.models.model import Source

FILE = "generation_config.json"
SAMPLING_KEYS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
RENAMED = {key: key for key in SAMPLING_KEYS} | {"max_new_tokens": "max_tokens"}


def _chosen_file(settings: Settings, source: Source) -> Json:
    if settings.generation_config in ("auto", "vllm"):
        return source.generation_settings() if settings.generation_config == "auto" else {}
    path = Path(settings.generation_config).expanduser()
    path = path if path.is_file() else path / FILE
    if not path.is_file():
        message = f"--generation-config is {settings.generation_config!r}, but there is no {path}."
        raise StartError(Cause.BAD_ARGUMENT, message, f"pass auto, vllm, or a folder that holds {FILE}")
    return read_json(path)


def _sampling_defaults(settings: Settings, source: Source) -> dict[str, Any]:
    if unknown := sorted(settings.override_generation_config.keys() - RENAMED.keys()):
        message = f"--override-generation-config has the key {unknown[0]}, which has no effect."
        raise StartError(Cause.BAD_ARGUMENT, message, f"use only these: {', '.join(RENAMED)}")
    stored = _chosen_file(settings, source) | settings.override_generation_config
    defaults = {name: stored[key] for key, name in RENAMED.items() if stored.get(key) is not None}
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        fix = "correct it with --override-generation-config, or pass --generation-config vllm"
        raise StartError(Cause.BAD_ARGUMENT, f"A sampling default is wrong: {error}", fix) from error
    return defaults


def _end_tokens(source: Source, tokenizer: Tokenizer, vocabulary: int, form: ReplyFormat) -> list[int]:
    """Every id that the tokenizer, a config or the reply format calls an end, the tokenizer's first."""
    named = [
        tokenizer.token_id(tokenizer.special_tokens.get("eos_token")),
        source.generation_settings().get("eos_token_id"),
        tokenizer.settings.get("eos_token_id"),
        source.config.values.get("eos_token_id"),
        source.config.section("text_config").values.get("eos_token_id"),
        *map(tokenizer.token_id, form.turn_ends),
    ]
    tokens = [token for entry in named for token in (entry if isinstance(entry, list) else [entry])]
    return list(dict.fromkeys(token for token in tokens if isinstance(token, int) and 0 <= token < vocabulary))


@dataclass(frozen=True)
class TextKit:
    tokenizer: Tokenizer
    template: ChatTemplate
    defaults: dict[str, Any]
    end_tokens: list[int]
    vocabulary: int
    reply_format: ReplyFormat

    @property
    def notices(self) -> list[str]:
        return [*self.template.notices, *self.reply_format.notices]


def load_text_kit(settings: Settings, source: Source, folder: Path, vocabulary: int) -> TextKit:
    tokenizer = Tokenizer(folder)
    variables, model_type = settings.default_chat_template_kwargs, str(source.config.values.get("model_type"))
    template = ChatTemplate(folder, tokenizer, settings.chat_template, variables, model_type)
    sources = template.source() or "", template.source(with_tools=True) or ""
    form = reply_format(*sources, settings.tool_call_parser, settings.reasoning_parser)
    return TextKit(
        tokenizer,
        template,
        _sampling_defaults(settings, source),
        _end_tokens(source, tokenizer, vocabulary, form),
        vocabulary,
        form.or_prompted() if sources[1] else form,
    )
