"""Small checkpoints that embed and classify, and their vectors as the engine gives them."""

import json

import numpy as np

from firstlight import SamplingParams
from firstlight.config.resolve import resolve
from firstlight.frontend.request import Prompt, Request
from firstlight.startup.start import start
from support import checkpoints

SHAPE = {
    "vocab_size": 331,
    "hidden_size": 128,
    "intermediate_size": 208,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 700,
    "initializer_range": 0.08,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
DECODER = {"num_key_value_heads": 2, "head_dim": 32}
OWN = {
    "distilbert": {"hidden_dim": 208},
    "xlm-roberta": {"type_vocab_size": 1},
    "modernbert": {"local_attention": 40, "num_hidden_layers": 4, "cls_token_id": 0, "sep_token_id": 2},
    "gemma3_text": DECODER
    | {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    **dict.fromkeys(("qwen3", "llama", "mistral", "qwen2"), DECODER),
}


def write_encoder(folder, kind, loader="AutoModel", **config):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SHAPE | OWN.get(kind, {}) | config)
    model = checkpoints.randomize(getattr(transformers, loader).from_config(config))
    for name, weight in model.named_parameters():  # ModernBERT's are too small for attention to matter
        if name.endswith("LayerNorm.weight"):
            weight.data.uniform_(0.6, 1.4)
        elif weight.ndim == 2:
            weight.data.normal_(0, 0.08)
    model.to(torch.bfloat16).save_pretrained(folder)
    checkpoints.write_tokenizer(folder, template=None)
    checkpoints.edit_json(folder / "tokenizer_config.json", pad_token=checkpoints.SPECIAL[1])
    return folder


def write_modules(folder, pooling, dense=(), normalize=False):
    """sentence-transformers' files. A dense layer is its width and its activation."""
    from safetensors.numpy import save_file

    width, random = SHAPE["hidden_size"], np.random.default_rng(0)
    steps = [("Pooling", {"word_embedding_dimension": width} | pooling, None)]
    for outputs, function in dense:
        config = {"in_features": width, "out_features": outputs, "activation_function": f"torch.nn.{function}"}
        shapes = {"linear.weight": (outputs, width), "linear.bias": (outputs,)}
        steps.append(
            ("Dense", config, {name: random.normal(0, 0.1, size).astype("f4") for name, size in shapes.items()})
        )
        width = outputs
    modules = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, config, tensors) in enumerate(steps + [("Normalize", None, None)] * normalize, 1):
        path = f"{number}_{kind}"
        modules.append(
            {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        )
        if config:
            (folder / path).mkdir()
            (folder / path / "config.json").write_text(json.dumps(config))
        if tensors:
            save_file(tensors, folder / path / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(modules))
    return folder


class Pooled:
    """The engine alone: vectors before they are cut or normalized, and logits before their activation."""

    def __init__(self, model, **settings):
        started = start(resolve({"model": model, "log_level": "error"} | settings))
        self.engine, self.pooling, self.plan = started.engines[0], started.intake.pooling, started.plan

    def __call__(self, prompts):
        prompts = [own if isinstance(own, Prompt) else Prompt(own) for own in prompts]
        requests, found = [Request("", prompt, SamplingParams(), 0, pools=True) for prompt in prompts], {}
        for request in requests:
            self.engine.add(request)
        while self.engine.busy:
            found |= {delta.request: delta for delta in self.engine.step()}
        self.deltas = [found[request] for request in requests]
        return np.array([delta.pooled for delta in self.deltas])
