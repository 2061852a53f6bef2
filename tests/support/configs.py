"""The shapes of published models, for planning without their weights."""

import json

QWEN3 = {"architectures": ["Qwen3ForCausalLM"], "vocab_size": 151936, "max_position_embeddings": 40960, "head_dim": 128}
SHAPE_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")


def shape(*values):
    return dict(zip(SHAPE_KEYS, values, strict=True)) | {"torch_dtype": "bfloat16"}


QWEN3_06B = QWEN3 | shape(28, 1024, 3072, 16, 8) | {"tie_word_embeddings": True}
QWEN3_32B_FP8 = QWEN3 | shape(64, 5120, 25600, 64, 8)
QWEN3_32B_FP8["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
LLAMA_405B = {"architectures": ["LlamaForCausalLM"], "vocab_size": 128256, "max_position_embeddings": 131072}
LLAMA_405B |= shape(126, 16384, 53248, 128, 8)
_KEPT = [f"model.layers.{layer}.self_attn.{name}_proj" for layer in range(126) for name in "qkvo"]
_KEPT += [f"model.layers.{layer}.mlp.{name}_proj" for layer in (0, 125) for name in ("gate", "up", "down")]
LLAMA_405B_FP8 = LLAMA_405B | {"quantization_config": {"quant_method": "fbgemm_fp8", "modules_to_not_convert": _KEPT}}


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder
