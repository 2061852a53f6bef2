"""LoRA adapters written by PEFT, and the models that it merges them into."""

import json
import shutil
import warnings


def load_base(folder, loader=None):
    import torch
    import transformers

    has_tower = "vision_config" in json.loads((folder / "config.json").read_text())
    loader = loader or ("AutoModelForImageTextToText" if has_tower else "AutoModelForCausalLM")
    return getattr(transformers, loader).from_pretrained(folder, dtype=torch.float32)


def linear_layers(model, *left_out):
    """The full names of its linear layers, but for those with one of these words."""
    import torch

    modules = (name for name, module in model.named_modules() if type(module) is torch.nn.Linear)
    return [name for name in modules if not any(word in name for word in left_out)]


def write_adapter(base, folder, merged=None, seed=0, dtype="float32", strength=0.3, loader=None, **config):
    """Each module changes by about `strength` of its weights. `merged` gets the merged model, in float32.

    `target_modules` may be a function of the model.
    """
    import peft
    import torch

    model, targets = load_base(base, loader), config.pop("target_modules", "all-linear")
    targets = targets(model) if callable(targets) else targets
    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tuned = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=targets, **{"r": 8, "lora_alpha": 12} | config)
        )
        for layer in tuned.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                _train(layer, getattr(torch, dtype), strength)
        tuned.save_pretrained(folder, state_dict=_as(tuned.state_dict(), getattr(torch, dtype)))
        if merged:
            shutil.copytree(base, merged, ignore=shutil.ignore_patterns("*.safetensors*", "onnx", "runs"))
            _untie(model, targets)
            tuned.merge_and_unload().save_pretrained(merged)
    return folder


def _as(tensors, dtype):
    return {name: tensor.to(dtype) if "lora_" in name else tensor for name, tensor in tensors.items()}


def _train(layer, dtype, strength):
    """PEFT starts one factor at zero."""
    factors = [tensor for name, tensor in layer.named_parameters() if name.startswith(("lora_A", "lora_B", "lora_emb"))]
    weights = layer.get_param() if hasattr(layer, "get_param") else layer.get_base_layer().weight
    size = (strength * weights.std().item() / layer.scaling["default"] / layer.r["default"] ** 0.5) ** 0.5
    for tensor in factors:
        tensor.data = tensor.data.normal_(0, size).to(dtype).float()


def _untie(model, targets):
    """Merging into a table that the output layer shares would change both."""
    import torch

    head = model.get_output_embeddings()
    if isinstance(targets, list) and any(name.endswith(("lm_head", "embed_tokens")) for name in targets):
        head = getattr(head, "base_layer", head)
        head.weight = torch.nn.Parameter(head.weight.clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


class WithAdapter:
    """An LLM whose every prompt has one adapter."""

    def __init__(self, llm, request):
        self._llm, self._request = llm, request

    def generate(self, *arguments, **options):
        return self._llm.generate(*arguments, lora_request=self._request, **options)
