"""What turns a model's hidden states into one vector, as plain data."""

from dataclasses import dataclass

from firstlight.config.pooling import Pooling

CLS, LAST, MEAN, MAX = "cls", "lasttoken", "mean", "max"
MEAN_SQRT, WEIGHTED_MEAN = "mean_sqrt_len_tokens", "weightedmean"
MODES = (CLS, MAX, MEAN, MEAN_SQRT, WEIGHTED_MEAN, LAST)


@dataclass(frozen=True)
class SavedLayer:
    """A layer that sentence-transformers applies after pooling. Its weights lie in a folder of their own."""

    folder: str

    @property
    def weights_file(self) -> str:
        return f"{self.folder}/model.safetensors"


@dataclass(frozen=True)
class SavedLayerNorm(SavedLayer):
    pass


@dataclass(frozen=True)
class SavedDense(SavedLayer):
    outputs: int
    bias: bool
    function: str  # the name of a class of torch.nn


@dataclass(frozen=True)
class Pooler:
    reply: Pooling  # what the front end needs; its `width` is settled when the model is built
    modes: tuple[str, ...] = ()  # their results are concatenated; empty if the family's classifier picks the mode
    pools_instruction: bool = True  # whether the tokens of a named prompt count
    dense: tuple[SavedLayer, ...] = ()  # with any norms between them
    max_length: int | None = None  # where the model was trained on less than its positions
    answer_words: tuple[str, ...] = ()  # such as "no" and "yes", until the tokenizer turns them into `reply.answers`
    logit_mean: float = 0
    logit_sigma: float = 1
    notices: tuple[str, ...] = ()
