"""A decoder's shape, read from its config. Families that differ only in details are rows of one table."""

import dataclasses
from dataclasses import dataclass

from firstlight.checkpoint.config import Config
from firstlight.errors import Cause, StartError
from firstlight.ir.ops import MAX_HEAD_DIM, Heads
from firstlight.models.rotary import Rotary, interleaved_axes, read_rotary
from firstlight.models.vision_spec import Vision, read_vision

MAX_LAYERS = MAX_EXPERTS = 4096


@dataclass(frozen=True)
class Family:
    model_type: str
    head_norms: bool = False  # an RMS norm on each query and key head
    always_qkv_bias: bool = False
    head_dim: int | None = None  # where the config is silent; otherwise hidden / heads
    always_windowed: bool = False  # sliding_window applies without use_sliding_window
    sparse: bool = False  # it has experts
    sees: bool = False  # it has Qwen3-VL's vision tower


FAMILIES = {
    "LlamaForCausalLM": Family("llama"),
    "MistralForCausalLM": Family("mistral", always_windowed=True),
    "Qwen2ForCausalLM": Family("qwen2", always_qkv_bias=True),
    "Qwen3ForCausalLM": Family("qwen3", head_norms=True, head_dim=128),
    "Qwen3MoeForCausalLM": Family("qwen3_moe", head_norms=True, sparse=True),
    "Qwen3VLForConditionalGeneration": Family("qwen3_vl", head_norms=True, head_dim=128, sees=True),
}


@dataclass(frozen=True)
class Mixture:
    layers: frozenset[int]  # the others are dense
    experts: int
    chosen: int
    intermediate: int
    normalize: bool


@dataclass(frozen=True)
class Spec:
    architecture: str
    vocabulary: int
    hidden: int
    intermediate: int
    heads: Heads
    windows: tuple[int, ...]  # one a layer; 0 for full attention
    eps: float
    rotary: Rotary
    tied: bool
    head_norms: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    mixture: Mixture | None
    vision: Vision | None

    @property
    def layers(self) -> int:
        return len(self.windows)


def _architecture(config: Config) -> str:
    named, model_type = config.optional("architectures", list[str]) or [], config.get("model_type", "")
    by_type = [name for name, family in FAMILIES.items() if family.model_type == model_type]
    if known := [name for name in named or by_type if name in FAMILIES]:
        return known[0]
    what = ", ".join(named) or model_type or "not named in its config.json"
    fix = f"choose a model of these architectures: {', '.join(FAMILIES)}"
    if config.values.get("auto_map"):
        message = f"This model ({what}) needs code from its checkpoint, which firstlight never runs."
        raise StartError(Cause.REMOTE_CODE_REQUIRED, message, fix)
    raise StartError(Cause.ARCHITECTURE_UNSUPPORTED, f"firstlight cannot run this model's architecture: {what}.", fix)


def _windows(config: Config, family: Family) -> tuple[int, ...]:
    layers = config.count("num_hidden_layers")
    if layers > MAX_LAYERS:
        raise config.invalid("num_hidden_layers", f"the limit is {MAX_LAYERS}")
    if not config.values.get("sliding_window") or not (
        family.always_windowed or config.get("use_sliding_window", False)
    ):
        return (0,) * layers
    window = config.count("sliding_window")
    if kinds := config.optional("layer_types", list[str]):
        if len(kinds) != layers:
            raise config.invalid("layer_types", f"{layers} entries are needed")
        return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
    first = 0 if family.always_windowed or family.sparse else config.get("max_window_layers", 28)
    return tuple(window if layer >= first else 0 for layer in range(layers))


def _heads(config: Config, family: Family) -> Heads:
    queries = config.count("num_attention_heads")
    keys = config.count("num_key_value_heads", queries)
    dim = config.count("head_dim", family.head_dim or config.count("hidden_size") // queries)
    if queries % keys:
        raise config.invalid("num_key_value_heads", f"it must divide the {queries} attention heads")
    if dim % 2 or dim > MAX_HEAD_DIM:
        raise config.invalid("head_dim", f"heads of size {dim} are not even and at most {MAX_HEAD_DIM}")
    return Heads(queries, keys, dim)


def _mixture(config: Config) -> Mixture:
    experts = config.count("num_experts", config.optional("num_local_experts", int))
    if experts > MAX_EXPERTS or config.count("num_experts_per_tok") > experts:
        raise config.invalid(
            "num_experts_per_tok", f"it must be within the {experts} experts, of {MAX_EXPERTS} at most"
        )
    step, dense = config.count("decoder_sparse_step", 1), config.optional("mlp_only_layers", list[int]) or []
    layers = frozenset(range(step - 1, config.count("num_hidden_layers"), step)) - set(dense)
    sizes = experts, config.count("num_experts_per_tok"), config.count("moe_intermediate_size")
    return Mixture(layers, *sizes, config.get("norm_topk_prob", False))


def read_spec(whole: Config) -> Spec:
    architecture, config = _architecture(whole), whole.text
    family = FAMILIES[architecture]
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        message = f"This model's activation is {activation}, and firstlight runs {architecture} with silu only."
        raise StartError(Cause.ARCHITECTURE_UNSUPPORTED, message, "choose a model that uses silu")
    heads = _heads(config, family)
    attention_bias = config.get("attention_bias", False) and not family.always_qkv_bias
    windows, rotary = _windows(config, family), read_rotary(config, heads.dim)
    if family.sees:
        rotary = dataclasses.replace(rotary, axes=interleaved_axes(whole.section("text_config").rope, heads.dim))
    return Spec(
        architecture=architecture,
        vocabulary=config.count("vocab_size"),
        hidden=config.count("hidden_size"),
        intermediate=config.count("intermediate_size"),
        heads=heads,
        windows=windows,
        eps=config.positive("rms_norm_eps", 1e-6),
        rotary=rotary,
        tied=config.get("tie_word_embeddings", False),
        head_norms=family.head_norms,
        qkv_bias=attention_bias or family.always_qkv_bias,
        output_bias=attention_bias,
        mlp_bias=config.get("mlp_bias", False),
        mixture=_mixture(config) if family.sparse else None,
        vision=read_vision(whole) if family.sees else None,
    )
