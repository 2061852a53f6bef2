"""A checkpoint that transformers will run, checked and measured, with no weight read yet."""

import dataclasses
import re
from dataclasses import dataclass

from firstlight.backends.backend import Target
from firstlight.checkpoint.config import Config
from firstlight.config.pooling import Pooling
from firstlight.errors import Cause, StartError
from firstlight.fallback.recipe import Recipe, Sizes, piece_tokens
from firstlight.ir import ops
from firstlight.ir.program import Program
from firstlight.ir.state import FULL
from firstlight.ir.values import Value
from firstlight.models.adapting import AdapterTargets
from firstlight.models.layers.sharding import Shard, Split
from firstlight.models.layers.vision_spec import Vision
from firstlight.models.prediction import PredictionLayer
from firstlight.models.served import External
from firstlight.models.tower import Tower

LOGITS = "logits"
CAUSAL_CLASS = "AutoModelForCausalLM"
_OTHER_TASK = re.compile(r"(For\w*(Classification|MaskedLM|QuestionAnswering|PreTraining|CTC)|(?<!LMHead)Model)$")
ACTIVATION_ROWS = 8  # tensors of a layer's greatest width that are alive at once
SCORE_COPIES = 3  # of a piece's attention scores, which some kernels hold whole
LIBRARY_RESERVE = 256 << 20  # what PyTorch's allocator keeps beyond live tensors


def not_a_generator(what: str) -> StartError:
    message = f"This model ({what}) is not a causal language model, and firstlight only continues text."
    return StartError(Cause.ARCHITECTURE_UNSUPPORTED, message, "choose a decoder-only model that generates text")


def check_generates(config: Config) -> None:
    """As far as the config alone can tell, so that nobody installs transformers in vain."""
    named = config.optional("architectures", list[str]) or []
    has_other_task = bool(named) and all(map(_OTHER_TASK.search, named))
    if config.get("is_encoder_decoder", False) or (
        has_other_task and CAUSAL_CLASS not in config.section("auto_map").values
    ):
        raise not_a_generator(", ".join(named) or config.get("model_type", ""))


@dataclass
class FallbackNetwork:
    architecture: str
    config: Config
    vocabulary: int
    layers: int
    positions: int
    is_multimodal: bool
    vision: Vision | None = None


class FallbackModel:
    """It is plain data, so another process can load the model from it. Its one program draws from given logits."""

    def __init__(self, recipe: Recipe, library: str, network: FallbackNetwork, sizes: Sizes) -> None:
        self.recipe, self.library, self.network, self.sizes = recipe, library, network, sizes
        self.format_title: str | None = None
        self.float_types, self.int8_inputs, self.notices = set[str](), False, list[str]()
        self.splits: list[Split] = []
        self.tower: Tower | None = None
        self.adapters: AdapterTargets | None = None
        self.pooling: Pooling | None = None
        self.prediction: PredictionLayer | str = "transformers runs no MTP layer."

    def programs_of(self, shard: Shard, target: Target) -> list[Program]:
        logits = Value(self.network.vocabulary, selected=True)
        return [Program([ops.Sample(logits)], {LOGITS: logits})]

    def external(self, target: Target) -> External:
        sizes, piece, vocabulary = self.sizes, piece_tokens(target), self.network.vocabulary
        state = sizes.state_numbers * 4  # most models keep it in float32
        tokens = {window: numbers * target.float_bytes for window, numbers in sizes.token_numbers.items()}
        # A scan may hold one layer's state at every position.
        row = 4 * (ACTIVATION_ROWS * sizes.widest + 2 * vocabulary) + ACTIVATION_ROWS * state // self.network.layers
        external = External(
            library=self.library,
            weights=sizes.parameters * target.float_bytes,
            working=LIBRARY_RESERVE + piece * row,
            token_bytes=tokens,
            state_bytes=state,
            token_products=sizes.parameters - sizes.embedding_parameters,
            logit_products=vocabulary * sizes.hidden,
        )
        if FULL not in tokens:
            return external
        # A layer copies its cache to extend it, and again for the query heads that share it.
        copies = 4 * sizes.hidden * target.float_bytes
        return dataclasses.replace(
            external,
            working_per_token=SCORE_COPIES * 4 * sizes.heads * piece + copies,
            attention_products=2 * sizes.hidden * self.network.layers,
        )
