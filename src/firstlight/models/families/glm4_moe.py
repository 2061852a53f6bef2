"""GLM-4.5 to 4.7: Llama with half of each head rotated, and DeepSeek's experts after a few dense layers."""

from firstlight.checkpoint.config import Config
from firstlight.ir.activations import Activation
from firstlight.models.families import llama
from firstlight.models.layers.builder import Module
from firstlight.models.layers.family import MAX_LAYERS
from firstlight.models.layers.rotary import Rotary, read_rotary
from firstlight.models.layers.sparse_block import read_sparse_block, sparse_block
from firstlight.models.layers.tensor import Tensor


class Network(llama.Network):
    defaults = {"rms_norm_eps": 1e-5, "max_position_embeddings": 131072, "num_experts_per_tok": 8}

    def __init__(self, architecture: str, whole: Config) -> None:
        super().__init__(architecture, whole)
        self.output_bias = False
        self.block = read_sparse_block(self.config, Activation(self.function))

    def read_rotary(self) -> Rotary:
        return read_rotary(self.config, self.keys.size, partial=0.5)

    def forward(self, model: Module) -> Tensor:
        # Multi-token prediction. Quantized copies may keep the layer although their config drops it.
        for extra in range(min(max(1, self.config.get("num_nextn_predict_layers", 1)), MAX_LAYERS)):
            model.layers[self.layers + extra].skip()
        return super().forward(model)

    def head_norm(self, module: Module, x: Tensor) -> Tensor:
        return self.norm(module, x) if self.config.get("use_qk_norm", False) else x

    def feed_forward(self, mlp: Module, x: Tensor, index: int) -> Tensor:
        is_dense = index < self.config.get("first_k_dense_replace", 1)
        return super().feed_forward(mlp, x, index) if is_dense else sparse_block(mlp, x, self.block)
