"""Decides from a checkpoint's small files, and the flags, whether it generates, embeds or classifies."""

import re
from dataclasses import replace
from pathlib import Path

from firstlight.checkpoint import sentence_files
from firstlight.checkpoint.config import Config
from firstlight.checkpoint.gguf.header import Header
from firstlight.checkpoint.gguf.metadata import settings_of
from firstlight.checkpoint.pooler import CLS, LAST, MEAN, Pooler, SavedDense
from firstlight.config.pooling import Activation, Pooling
from firstlight.config.settings import Settings
from firstlight.errors import Cause, StartError

ENCODERS = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert", "modernbert")  # by model_type
GGUF_MODES, GGUF_RANK = {1: MEAN, 2: CLS, 3: LAST}, 4
NO_AND_YES = ("no", "yes")
EMBEDS, CLASSIFIES = Pooler(Pooling("embed", 0)), Pooler(Pooling("classify", 0))
# Heads that firstlight does not run.
OTHER_PURPOSES = {
    r"Reward|ForRanking$|Rerank|ForScore$": "a reward model or reranker with a head of its own design",
    r"ForTokenClassification$": "a model that labels each token",
    r"(?<!Sequence)Classification$|ForMultipleChoice$": "a classifier with a head of its own design",
    r"ForQuestionAnswering$": "a model that marks answers in a text",
}
EMBEDDING_NAMES = r"Embedding|EmbedModel$|ForRetrieval$|BidirectionalModel$|EncoderModel$|ForMaskedLM$|ForPreTraining$"


def _named(model: str, word: str) -> bool:
    return bool(re.search(rf"(?<![a-z]){word}(?![a-z])", Path(model.partition(":")[0]).name.lower()))


def bidirectional_setting(config: Config) -> str | None:
    """The key that lets tokens attend to later ones, if one does."""
    values: dict[str, list[object]] = {"is_causal": [False], "use_bidirectional_attention": [True, "all"]}
    return next((key for key, own in values.items() if config.text.values.get(key) in own), None)


def _is_embedder(architecture: str, config: Config) -> bool:
    # transformers names the model without an output layer after its type. ChatGLM's own code has one all the same.
    is_bare = architecture.lower() == re.sub(r"[-_]", "", config.get("model_type", "")) + "model"
    has_own_head = {"AutoModelForCausalLM", "AutoModelForSeq2SeqLM"} & config.section("auto_map").values.keys()
    return (is_bare and not has_own_head) or bool(re.search(EMBEDDING_NAMES, architecture))


def _cannot_generate(config: Config) -> str | None:
    """The reason why the model cannot generate text, if its config shows one. Refuses heads that nothing runs."""
    named = config.optional("architectures", list[str]) or []
    for pattern, what in OTHER_PURPOSES.items():
        if named and all(re.search(pattern, name) for name in named):
            message = f"This is {what}: its architecture is {named[0]}. firstlight does not run that."
            fix = "choose an embedding model, a model ForSequenceClassification, or one that generates text"
            raise StartError(Cause.ARCHITECTURE_UNSUPPORTED, message, fix)
    if named and all(name.endswith("ForSequenceClassification") or _is_embedder(name, config) for name in named):
        return f"its architecture is {named[0]}"
    if not named and config.get("model_type", "") in ENCODERS:
        return f"its model_type is {config.get('model_type', '')}"
    key = bidirectional_setting(config)
    return key and f"its tokens attend to later ones, by {key} in its config"


def _activation(declared: Activation | None, config: Config, labels: int) -> Activation:
    """With one label, sentence-transformers' files come first. With more, problem_type does, as in vLLM."""
    problems: dict[str, Activation] = {"regression": "identity", "multi_label_classification": "sigmoid"}
    usual: Activation = "sigmoid" if labels == 1 else "softmax"
    implied = (problems | {"single_label_classification": usual}).get(config.get("problem_type", ""))
    return (declared or implied if labels == 1 else implied or declared) or usual


def _answer_words(config: Config) -> tuple[str, ...]:
    words = tuple(config.optional("classifier_from_token", list[str]) or ())
    if len(words) > 2 or config.get("method", "from_2_way_softmax") != "from_2_way_softmax":
        raise config.unsupported("classifier_from_token", 'a pair such as ["no", "yes"], with from_2_way_softmax')
    return words


def _classifier(pooler: Pooler, folder: Path, config: Config, has_head: bool) -> Pooler:
    """Its head is in modules.json or in its own weights. Without one, it scores by its logits for "no" and "yes"."""
    words = _answer_words(config)
    labels: tuple[str, ...] = ()
    if widths := [layer.outputs for layer in pooler.dense if isinstance(layer, SavedDense)]:
        count = widths[-1]
    elif has_head and not words:
        named = config.section("id2label").values
        count = config.count("num_labels", len(named) or 2)
        if count > 1 << 20:
            raise config.invalid("num_labels", "the limit is 1,048,576")
        labels = tuple(str(named.get(str(index), f"LABEL_{index}")) for index in range(count))
    else:
        count, pooler = 1, replace(pooler, answer_words=words or (() if pooler.reply.answers else NO_AND_YES))
    # vLLM's command for Qwen3-Reranker names the tokens, and gives probabilities. The model's files ask for logits.
    activation = _activation(sentence_files.declared_activation(None if words else folder, config), config, count)
    return replace(pooler, reply=replace(pooler.reply, width=count, labels=labels, activation=activation))


def _embedder(pooler: Pooler, config: Config, settings: Settings) -> Pooler:
    sizes = config.optional("matryoshka_dimensions", list[int])
    dimensions = tuple(sizes) if sizes else () if config.get("is_matryoshka", False) else None
    pooler = replace(pooler, reply=replace(pooler.reply, dimensions=dimensions))
    if pooler.modes:
        return pooler
    # vLLM's choices, so that vectors which it has stored stay comparable.
    mode, token = (CLS, "first") if config.get("model_type", "") in ENCODERS else (LAST, "last")
    notice = (
        f"No modules.json says how this model pools, so a text's vector is that of its {token} token, normalized. "
        """For the mean of all, pass --pooler-config '{"pooling_type": "MEAN"}'."""
    )
    notices = () if settings.pooler_config.get("pooling_type") else (notice,)
    return replace(pooler, modes=(mode,), reply=replace(pooler.reply, normalizes=True), notices=notices)


def _overridden(pooler: Pooler, settings: Settings) -> Pooler:
    given, reply = settings.pooler_config, pooler.reply
    if "use_activation" in given and reply.task == "embed":
        reply = replace(reply, normalizes=given["use_activation"])
    elif given.get("use_activation") is False:
        reply = replace(reply, activation="identity")
    for key in ("dimensions",) if reply.task == "classify" else ("logit_mean", "logit_sigma"):
        if key in given:
            message = f"--pooler-config has {key}, which does not apply to {reply.title}."
            raise StartError(Cause.BAD_ARGUMENT, message, f"drop {key}")
    return replace(
        pooler,
        reply=replace(reply, default_dimensions=given.get("dimensions", reply.default_dimensions)),
        modes=(given["pooling_type"],) if "pooling_type" in given else pooler.modes,
        max_length=None if settings.max_model_len else pooler.max_length,
        logit_mean=given.get("logit_mean", 0),
        logit_sigma=given.get("logit_sigma", 1),
    )


def _asked_task(settings: Settings) -> str | None:
    task: str | None = settings.convert if settings.convert in ("embed", "classify") else None
    return task or settings.pooler_config.get("task")


def _pools(settings: Settings, obstacle: str | None, is_declared: bool) -> bool:
    if settings.runner != "generate":
        return bool(obstacle or is_declared or settings.runner == "pooling" or _asked_task(settings))
    if obstacle or _asked_task(settings):
        reason = obstacle or f"the flags also ask it to {_asked_task(settings)}"
        message = f"--runner is generate, but this model cannot generate text: {reason}."
        raise StartError(Cause.ARCHITECTURE_UNSUPPORTED, message, "drop --runner, and it embeds or scores")
    return False


def read_pooler(folder: Path, config: Config, settings: Settings) -> Pooler | None:
    """None for a model that generates. Some can do both, and --runner chooses."""
    steps, is_cross_encoder = sentence_files.read_steps(folder), sentence_files.is_cross_encoder(folder)
    scores_by_token = bool(config.values.get("classifier_from_token")) or any(s.kind == "LogitScore" for s in steps)
    obstacle = _cannot_generate(config)
    if not _pools(settings, obstacle, bool(steps) or is_cross_encoder or scores_by_token):
        return None
    named = config.optional("architectures", list[str]) or []
    has_head = any(name.endswith("ForSequenceClassification") for name in named)
    # Qwen3's reranker and its embedding model can have the same files. Then the name is all that tells them apart.
    is_named_reranker = not obstacle and not steps and _named(settings.model, "reranker")
    classifies = is_cross_encoder or scores_by_token or (has_head and not steps) or is_named_reranker
    if (_asked_task(settings) or ("classify" if classifies else "embed")) == "embed":
        pooler = sentence_files.with_steps(EMBEDS, folder, [] if classifies else steps)
        pooler = _embedder(pooler, config, settings)
    else:
        pooler = sentence_files.with_steps(CLASSIFIES, folder, steps if classifies else [])
        pooler = _classifier(pooler, folder, config, has_head)
    return _overridden(sentence_files.with_text_settings(pooler, folder), settings)


def read_gguf_pooler(header: Header, config: Config, settings: Settings) -> Pooler | None:
    own = settings_of(header, settings_of(header, "general").get("architecture", ""))
    kind = own.get("pooling_type", 0)
    if not own.get("attention.causal", True):
        message = f"{header.path.name} is an embedding model whose tokens attend to later ones."
        raise StartError(Cause.ARCHITECTURE_UNSUPPORTED, message, "use the model's safetensors checkpoint")
    if not _pools(settings, None, kind > 0):
        return None
    if (_asked_task(settings) or ("classify" if kind == GGUF_RANK else "embed")) == "classify":
        scores = Pooling("classify", 1, activation="sigmoid")
        return _overridden(Pooler(scores, answer_words=_answer_words(config) or NO_AND_YES), settings)
    # The file does not say whether vectors are normalized. llama.cpp's server does that.
    declared = Pooler(Pooling("embed", 0, True), (GGUF_MODES[kind],)) if kind in GGUF_MODES else EMBEDS
    return _overridden(_embedder(declared, config, settings), settings)


def doubts(settings: Settings) -> list[str]:
    """Notices for a model that will generate, although its name suggests otherwise. A name alone decides nothing."""
    kinds = {"embedding": ("an embedding model", "embed"), "reranker": ("a reranker", "score")}
    return [
        f"By its name this is {what}, but it has no modules.json to say so, so it generates text. "
        f"To {verb} with it, pass --runner pooling."
        for word, (what, verb) in kinds.items()
        if settings.runner == "auto" and _named(settings.model, word)
    ]
