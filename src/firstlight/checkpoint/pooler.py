"""What turns a model's hidden states into one vector, as plain data."""

from dataclasses import dataclass

from firstlight.config.pooling import Pooling

CLS, LAST, MEAN, MAX, MEAN_SQRT, WEIGHTED_MEAN = (
    "cls",
    "lasttoken",
    "mean",
    "max",
    "mean_sqrt_len_tokens",
    "weightedmean",
)
MODES = (CLS, MAX, MEAN, MEAN_SQRT, WEIGHTED_MEAN, LAST)


@dataclass(frozen=True)
class DenseModule:
    """A linear layer of sentence-transformers', after the pooling. Its weights lie in a folder of their own."""

    folder: str
    outputs: int
    bias: bool
    function: str  # the name of a class of torch.nn

    @property
    def weights_file(self) -> str:
        return f"{self.folder}/model.safetensors"


@dataclass(frozen=True)
class Pooler:
    reply: Pooling  # its `width` is settled when the model is built
    modes: tuple[str, ...] = ()  # their results lie side by side; none where the family's classifier decides
    pools_instruction: bool = True
    dense: tuple[DenseModule, ...] = ()
    max_length: int | None = None  # where the model was trained on less than its positions
    answer_words: tuple[str, ...] = ()  # spell `reply.answers`, where only the tokenizer knows those
    logit_mean: float = 0
    logit_sigma: float = 1
    notices: tuple[str, ...] = ()
