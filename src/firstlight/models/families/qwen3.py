"""Qwen3: Llama with a norm on each query and key head. Qwen3-MoE adds experts, and Qwen3-VL a vision tower."""

from firstlight.checkpoint.config import Config
from firstlight.ir.activations import Activation
from firstlight.models.families import llama
from firstlight.models.layers.builder import Module
from firstlight.models.layers.feed_forward import experts, read_mixture, route
from firstlight.models.layers.linear import linear
from firstlight.models.layers.rotary import with_interleaved_axes
from firstlight.models.layers.tensor import Tensor
from firstlight.models.layers.vision_spec import read_vision


class Network(llama.Network):
    def __init__(self, architecture: str, whole: Config) -> None:
        is_sparse = architecture == "Qwen3MoeForCausalLM"
        self.defaults = {} if is_sparse else {"head_dim": 128}
        super().__init__(architecture, whole)
        config, self.sparse_layers = self.config, set[int]()
        if is_sparse:
            sizes = "num_experts", "num_experts_per_tok", "moe_intermediate_size"
            self.mixture = read_mixture(config, *sizes, Activation(self.function))
            step, dense = config.count("decoder_sparse_step", 1), config.optional("mlp_only_layers", list[int]) or []
            self.sparse_layers = set(range(step - 1, self.layers, step)) - set(dense)
        if architecture == "Qwen3VLForConditionalGeneration":
            self.vision = read_vision(whole, deepstack=(8, 16, 24), tokens=(151652, 151655, 151653))
            self.rotary = with_interleaved_axes(self.rotary, whole.section("text_config").rope, [24, 20, 20])

    def head_norm(self, module: Module, x: Tensor) -> Tensor:
        return self.norm(module, x)

    def feed_forward(self, mlp: Module, x: Tensor, index: int) -> Tensor:
        if index not in self.sparse_layers:
            return super().feed_forward(mlp, x, index)
        logits = linear(mlp.gate, x, self.mixture.experts, precise=True)
        return experts(
            mlp.experts, x, route(logits, self.mixture, self.config.get("norm_topk_prob", False)), self.mixture
        )
