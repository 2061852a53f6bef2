"""Llama, and its lookalikes: Mistral has a sliding window, and Qwen2 has biases on queries, keys and values."""

from firstlight.checkpoint.config import Config
from firstlight.ir.state import FULL
from firstlight.models.layers.attention import attend, read_heads, rotate, write_cache
from firstlight.models.layers.builder import Module
from firstlight.models.layers.family import SLIDING, Family
from firstlight.models.layers.feed_forward import gated_mlp, read_function
from firstlight.models.layers.linear import linear
from firstlight.models.layers.rotary import Rotary, read_rotary
from firstlight.models.layers.tensor import Tensor


class Network(Family):
    def __init__(self, architecture: str, whole: Config) -> None:
        super().__init__(architecture, whole)
        config, is_qwen2 = self.config, architecture == "Qwen2ForCausalLM"
        config.require("per_layer_config", {})
        self.function, self.mlp_bias = read_function(config, "hidden_act", "silu"), config.get("mlp_bias", False)
        self.queries, self.keys = read_heads(config)
        self.output_bias = config.get("attention_bias", False) and not is_qwen2
        self.input_bias = self.output_bias or is_qwen2
        self.windows = self._windows()
        self.rotary = self.read_rotary()
        self.positions = self.rotary.max_positions

    def read_rotary(self) -> Rotary:
        return read_rotary(self.config, self.keys.size)

    def _windows(self) -> list[int]:
        config, is_mistral = self.config, self.architecture.startswith(("Mistral", "Ministral"))
        if not config.values.get("sliding_window") or not (is_mistral or config.get("use_sliding_window", False)):
            return [FULL] * self.layers
        if config.values.get("layer_types"):
            return [self.window(kind) for kind in self.layer_types(SLIDING, 1)]
        first = 0 if is_mistral or "Moe" in self.architecture else config.get("max_window_layers", 28)
        return [self.window(SLIDING) if index >= first else FULL for index in range(self.layers)]

    def forward(self, model: Module) -> Tensor:
        x = self.embed(model)
        for index, layer in model.layers.each_layer(self.layers):
            x = x + self.attention(layer.self_attn, self.norm(layer.input_layernorm, x), self.windows[index])
            x = x + self.feed_forward(layer.mlp, self.norm(layer.post_attention_layernorm, x), index)
            x = self.with_pictures(x, index + 1)
        return self.logits(model, self.norm(model.norm, x))

    def attention(self, attention: Module, x: Tensor, window: int) -> Tensor:
        q = self.project_queries(attention, x)
        k = self.head_norm(attention.k_norm, linear(attention.k_proj, x, self.keys, self.input_bias))
        v = linear(attention.v_proj, x, self.keys, self.input_bias)
        mixed = attend(rotate(q, self.rotary), write_cache(rotate(k, self.rotary), v, window))
        return linear(attention.o_proj, mixed, self.hidden, self.output_bias)

    def project_queries(self, attention: Module, x: Tensor) -> Tensor:
        return self.head_norm(attention.q_norm, linear(attention.q_proj, x, self.queries, self.input_bias))

    def head_norm(self, module: Module, x: Tensor) -> Tensor:
        return x

    def feed_forward(self, mlp: Module, x: Tensor, index: int) -> Tensor:
        return gated_mlp(mlp, x, self.config.count("intermediate_size"), self.function, self.mlp_bias)
