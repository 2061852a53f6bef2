"""Gives tensors their usual names, where the way in which a checkpoint was saved changed them."""

from firstlight.checkpoint.config import Config
from firstlight.checkpoint.tensors import Tensor
from firstlight.errors import Cause, StartError

HEAD = "lm_head.weight"
# A tensor that shows a model was saved through AutoModel, and the prefix that its names then lack.
BARE_NAMES = {"embed_tokens.weight": "model.", "language_model.embed_tokens.weight": "model."}
BARE_NAMES |= {"embeddings.weight": "backbone."}
HEADS = ("lm_head.", "head.")
BESIDE_THE_MODEL = (*HEADS, "mtp.", "score.")
OLD_ENDINGS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}  # of the first BERTs


def _with_embeddings(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Of two tied tensors, safetensors keeps only one, and that may be the output layer."""
    for root in ("model.", "model.language_model."):
        has_layers = any(name.startswith(f"{root}layers.") for name in tensors)
        if HEAD in tensors and has_layers and not any(name.startswith(f"{root}embed") for name in tensors):
            return {f"{root}embed_tokens.weight" if name == HEAD else name: item for name, item in tensors.items()}
    return tensors


def _modern(name: str) -> str:
    return next((name.removesuffix(old) + new for old, new in OLD_ENDINGS.items() if name.endswith(old)), name)


def with_usual_names(tensors: dict[str, Tensor], config: Config, pools: bool = False) -> dict[str, Tensor]:
    tensors = {_modern(name): item for name, item in tensors.items()} if pools else tensors
    may_be_tied = config.text.get("tie_word_embeddings", True)
    if prefix := next((prefix for name, prefix in BARE_NAMES.items() if name in tensors), None):
        if not (pools or may_be_tied or any(name.startswith(HEADS) for name in tensors)):
            message = "This model cannot generate text: its weights were saved without an output layer."
            raise StartError(Cause.ARCHITECTURE_UNSUPPORTED, message, "to embed with it, pass --runner pooling")
        tensors = {name if name.startswith(BESIDE_THE_MODEL) else prefix + name: item for name, item in tensors.items()}
    return _with_embeddings(tensors) if may_be_tied else tensors
