"""Writes checkpoints in other libraries' formats. Each function returns one, and one of its exact weights."""

import json

import numpy as np
import torch

from support import checkpoints


def _each_projection(source, folder, quantize, **config):
    """`quantize(weight)` gives a module's tensors by suffix, and the weight that they stand for."""
    tensors = checkpoints.read_tensors(source)
    exact = dict(tensors)
    for name in checkpoints.projections(tensors):
        stored, exact[name] = quantize(tensors.pop(name).float())
        tensors = {name.removesuffix("weight") + suffix: tensor for suffix, tensor in stored.items()} | tensors
    return checkpoints.rewrite(source, folder / "quantized", tensors, **config), checkpoints.rewrite(
        source, folder / "exact", exact
    )


def write_compressed(source, folder, layout, **weights):
    """Through compressed-tensors' own quantizer and compressor."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams
    from transformers import AutoModelForCausalLM

    model, exact = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), checkpoints.read_tensors(source)
    group = {"targets": ["Linear"], "weights": weights}
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head"]))
    for name, module in model.named_modules():
        if scheme := getattr(module, "quantization_scheme", None):
            weight, grid = module.weight.data, (*module.weight_scale.shape, 1)[:2]
            rows, columns = weights.get("block_structure") or (len(weight) // grid[0], weight.shape[1] // grid[1])
            blocks = [band.split(columns, 1) for band in weight.split(rows)]
            least, most = (
                torch.tensor([[pick(block) for block in band] for band in blocks]) for pick in (torch.min, torch.max)
            )
            scale, zero = (
                item.reshape(module.weight_scale.shape) for item in calculate_qparams(least, most, scheme.weights)
            )
            module.weight_scale.data = scale
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data = zero
            exact[f"{name}.weight"] = fake_quantize(weight, scale, zero, scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=layout)
    compressor.compress_model(model)
    quantized = checkpoints.rewrite(source, folder / "quantized", model.state_dict())
    compressor.update_config(quantized)
    return quantized, checkpoints.rewrite(source, folder / "exact", exact)


def _words(codes, bits, order=None):
    """Packs the last axis. Code j of a word goes to the place order[j]."""
    places = np.array(order or range(32 // bits), np.uint32)
    parts = codes.numpy().astype(np.uint32).reshape(len(codes), -1, len(places)) << places * bits
    return torch.from_numpy(np.bitwise_or.reduce(parts, axis=-1).view(np.int32))


def _rounded(weight, groups, bits, symmetric):
    """Codes [inputs, outputs], zero points and scales [groups, outputs], and the weight that they stand for."""
    members, top = [weight.T[groups == group] for group in range(int(groups.max()) + 1)], 2**bits - 1
    least, most = (torch.stack([pick(member, 0) for member in members]) for pick in (torch.amin, torch.amax))
    scales = ((most - least) / top).half()
    zeros = torch.full_like(least, 2 ** (bits - 1)) if symmetric else (-least / scales).round().clamp(1, top)
    codes = (weight.T / scales[groups] + zeros[groups]).round().clamp(0, top)
    return codes, zeros, scales, ((codes - zeros[groups]) * scales[groups].float()).T


def write_awq(source, folder, group=32):
    def quantize(weight):
        codes, zeros, scales, exact = _rounded(weight, torch.arange(weight.shape[1]) // group, 4, False)
        order = [0, 4, 1, 5, 2, 6, 3, 7]
        return {"qweight": _words(codes, 4, order), "qzeros": _words(zeros, 4, order), "scales": scales}, exact

    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}
    return _each_projection(source, folder, quantize, quantization_config=settings)


def write_gptq(source, folder, group_size=32, bits=4, sym=True, desc_act=False, checkpoint_format="gptq"):
    def quantize(weight):
        inputs = weight.shape[1]
        columns = (
            torch.from_numpy(np.random.default_rng(inputs).permutation(inputs)) if desc_act else torch.arange(inputs)
        )
        groups = columns // (inputs if group_size < 0 else group_size)
        codes, zeros, scales, exact = _rounded(weight, groups, bits, sym)
        stored = {"qweight": _words(codes.T, bits).T, "qzeros": _words(zeros - int(checkpoint_format == "gptq"), bits)}
        return stored | {"scales": scales, "g_idx": groups.int(), "bias": torch.zeros(len(weight)).half()}, exact

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return _each_projection(
        source, folder, quantize, quantization_config=settings | {"checkpoint_format": checkpoint_format}
    )


def write_modelopt(source, folder, algorithm, side_file):
    def quantize(weight):
        layout = {"FP8": "tensor", "FP8_PER_CHANNEL_PER_TOKEN": "channel", "FP8_PB_WO": "block"}[algorithm]
        scale, spread = checkpoints.fp8_scales(weight, layout)
        codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        scale = scale[:, None, :, None] if layout == "block" else scale.squeeze()
        return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.1)}, codes.float() * spread

    inline = {} if side_file else {"quantization_config": {"quant_method": "modelopt", "quant_algo": algorithm.lower()}}
    quantized, exact = _each_projection(source, folder, quantize, **inline)
    if side_file:
        settings = {
            "producer": {"name": "modelopt"},
            "quantization": {"quant_algo": algorithm, "exclude_modules": ["lm_head"]},
        }
        (quantized / "hf_quant_config.json").write_text(json.dumps(settings))
    return quantized, exact
