"""Small checkpoints, written by transformers, and their quantized forms."""

import json
import shutil

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
PROJECTIONS = ("_proj.weight", "_qkv.weight", "_z.weight", "_linear.weight")
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TEMPLATE = (
    "{% if tools %}<|im_start|>system\nCall inside <tool_call></tool_call>: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
SHAPE = {
    "vocab_size": 331,  # more rows than the tokenizer has, as in Qwen
    "hidden_size": 192,
    "intermediate_size": 336,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.08,
    "bos_token_id": 0,
    "eos_token_id": 2,
}


def write_tokenizer(folder, special=SPECIAL, template=TEMPLATE):
    """One token a byte, so that tests can spell any output."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    spellings = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({spelling: token for token, spelling in enumerate(spellings)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": special[0], "eos_token": special[2], "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"}))


def randomize(model):
    """Norms of all ones and biases of all zeros would hide a skipped one."""
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.data.normal_(0, 0.2)
        elif "norm" in name:
            weight.data.uniform_(0.6, 1.4)
    return model


def write_random(folder, family, dtype="bfloat16", shard_size="1GB", original_format=True, **config):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = randomize(AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE | config)))
    model.to(getattr(torch, dtype)).save_pretrained(
        folder, max_shard_size=shard_size, save_original_format=original_format
    )
    write_tokenizer(folder)
    return folder


def write_sparse(folder, **config):
    sizes = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 160, "head_dim": 32}
    return write_random(folder, "qwen3_moe", **sizes | {"norm_topk_prob": True} | config)


def copy(source, folder):
    return shutil.copytree(source, folder, ignore=shutil.ignore_patterns("onnx", "runs"))


def edit_json(path, drop=(), **values):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in drop} | values))


def projections(tensors):
    """The names of the matrices that quantizers take."""
    return [name for name in tensors if name.endswith(PROJECTIONS) and tensors[name].ndim == 2 and "vision" not in name]


def read_tensors(folder):
    from safetensors.torch import load_file

    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def rewrite(source, folder, tensors, **config):
    """A copy of `source` with other tensors."""
    from safetensors.torch import save_file

    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*", "onnx", "runs"))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    edit_json(folder / "config.json", **config)
    return folder


def fp8_scales(weight, layout):
    """The scales as a file holds them, and spread to the weight's shape."""
    import torch

    if layout != "block":
        scale = (weight.abs().amax(1, keepdim=True) if layout == "channel" else weight.abs().max()) / 448
        return scale, scale
    peaks = [[block.abs().max() for block in rows.split(128, 1)] for rows in weight.split(128)]
    scale = (torch.tensor(peaks) / 448).bfloat16()
    return scale, torch.kron(scale.float(), torch.ones(128, 128))[: len(weight), : weight.shape[1]]


def write_fp8(source, folder, layout):
    """Returns the FP8 checkpoint, and one of its exactly dequantized weights."""
    import torch

    tensors = read_tensors(source)
    exact, modules = dict(tensors), [name.removesuffix(".weight") for name in projections(tensors)]
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    if layout == "block":
        settings["weight_block_size"] = [128, 128]
        tensors.setdefault("lm_head.weight", next(v for k, v in tensors.items() if "embed_tokens.w" in k).clone())
    if layout == "channel":  # like Meta's: attention and the first layer stay in BF16
        skipped = [module for module in modules if "self_attn" in module or "layers.0." in module]
        modules = [module for module in modules if module not in skipped]
        settings = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0, "modules_to_not_convert": skipped}
    for module in modules:
        weight = tensors[f"{module}.weight"].float()
        scale, spread = fp8_scales(weight, layout)
        codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors |= {f"{module}.weight": codes, f"{module}.weight_scale{'_inv' * (layout == 'block')}": scale}
        if layout == "tensor":
            tensors[f"{module}.input_scale"] = torch.tensor(0.1)
        exact[f"{module}.weight"] = codes.float() * spread
    return rewrite(source, folder / "fp8", tensors, quantization_config=settings), rewrite(
        source, folder / "exact", exact
    )
