"""Writes GGUF files with the `gguf` package."""

import functools
import json
import math
import re
import zlib

import gguf
import numpy as np

from support import checkpoints


def random_rows(random, number, rows, inputs):
    """Random bytes, but for blocks whose weights would be infinite or denormal."""
    kind = gguf.GGMLQuantizationType(number)
    length, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (2 * rows * inputs // length, size), np.uint8)
    with np.errstate(all="ignore"):
        sizes = np.abs(gguf.dequantize(blocks, kind))
    is_usual = ((sizes == 0) | (sizes > 1e-30) & (sizes < 1e30)).all(1)
    return blocks[is_usual][: rows * inputs // length].reshape(rows, -1)


# From a checkpoint's keys. The tensors' names come from the `gguf` package's own table.
KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "shared_intermediate_size": "expert_shared_feed_forward_length",
    "sliding_window": "attention.sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "mamba_n_heads": "ssm.time_step_rank",
    "mamba_n_groups": "ssm.group_count",
    "mamba_d_state": "ssm.state_size",
    "mamba_d_conv": "ssm.conv_kernel",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "n_routed_experts": "expert_count",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "norm_topk_prob": "expert_weights_norm",
    "routed_scaling_factor": "expert_weights_scale",
    "moe_shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "moe_latent_size": "moe_latent_size",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
    "norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_epsilon": "attention.layer_norm_epsilon",
    "conv_L_cache": "shortconv.l_cache",
    "mamba_num_heads": "ssm.time_step_rank",
    "n_groups": "ssm.group_count",
    "ssm_state_size": "ssm.state_size",
    "conv_kernel": "ssm.conv_kernel",
}
ROPE_KEYS = {"rope_theta": "freq_base", "factor": "scaling.factor"}
ROPE_KEYS |= {"original_max_position_embeddings": "scaling.original_context_length"}
# From transformers' names to the published ones that the package's table has.
SPELLINGS = {
    "nemotron": {"model.": "backbone.", "dt_proj": "dt"},
    "minimax": {"mlp.": "block_sparse_moe."},
    "": {"correction_bias": "correction.bias", "expert_bias": "expert_bias.bias"},
}
MIX = ("Q8_0", "Q4_0", "Q5_1", "BF16", "Q4_1", "MXFP4", "Q5_0")  # the types that the package can write


def _text(config):
    text = config.get("text_config", config)
    return text | ({"num_hidden_layers": len(text["layers_block_type"])} if "layers_block_type" in text else {})


def _latent_metadata(text, early):
    keys, values = text["qk_nope_head_dim"] + text["qk_rope_head_dim"], text["v_head_dim"]
    if early:
        return {"attention.key_length": keys, "attention.value_length": values}
    own = {"attention.key_length_mla": keys, "attention.value_length_mla": values, "attention.head_count_kv": 1}
    rank = text["kv_lora_rank"]
    return own | {"attention.key_length": rank + text["qk_rope_head_dim"], "attention.value_length": rank}


def _nemotron_metadata(text):
    kinds = text["layers_block_type"]
    widths = {"mlp": text["intermediate_size"], "moe": text["moe_intermediate_size"]}
    return {
        "ssm.inner_size": text["mamba_num_heads"] * text["mamba_head_dim"],
        "feed_forward_length": [widths.get(kind, 0) for kind in kinds],
        "attention.head_count_kv": [text["num_key_value_heads"] * (kind == "full_attention") for kind in kinds],
    }


def _metadata(config, architecture, early):
    text = _text(config)
    own = {key: text[name] for name, key in KEYS.items() if text.get(name) is not None}
    rope = text.get("rope_parameters") or {"rope_type": "default"}
    if "full_attention" in rope:
        own["rope.freq_base_swa"], rope = rope["sliding_attention"]["rope_theta"], rope["full_attention"]
        own["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in text["layer_types"]]
    own |= {f"rope.{key}": rope[name] for name, key in ROPE_KEYS.items() if name in rope}
    if rope["rope_type"] in ("linear", "yarn"):
        own["rope.scaling.type"] = rope["rope_type"]
    if "linear_value_head_dim" in text:
        own["ssm.inner_size"] = text["linear_value_head_dim"] * text["linear_num_value_heads"]
    if re.match("qwen35|qwen3next|glm4moe|phi3|minimax", architecture):
        size = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
        own["rope.dimension_count"] = int(size * rope.get("partial_rotary_factor", 1))
    if "long_factor" in rope:
        original = rope["original_max_position_embeddings"]
        own["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(text["max_position_embeddings"] / original, original))
    if "mscale_all_dim" in rope:
        own["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"] * (0.1 if architecture == "deepseek2" else 1)
    if "llama_4_scaling_beta" in rope:
        own["attention.temperature_scale"] = rope["llama_4_scaling_beta"]
    if architecture == "deepseek2":
        own |= _latent_metadata(text, early)
    if architecture.startswith("nemotron"):
        own |= _nemotron_metadata(text)
    if architecture.startswith("lfm2"):
        own["attention.head_count_kv"] = [
            text["num_key_value_heads"] * (kind != "conv") for kind in text["layer_types"]
        ]
    if architecture == "granitehybrid":
        own["ssm.inner_size"] = text["mamba_expand"] * text["hidden_size"]
        own["attention.head_count_kv"] = [
            text["num_key_value_heads"] * (kind == "full_attention") for kind in text["layer_types"]
        ]
    if "mrope_section" in rope:
        own["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    if architecture == "gemma4":
        layers = [text | text["per_layer_config"].get(str(index), {}) for index in range(text["num_hidden_layers"])]
        own["attention.key_length_swa"], own["attention.key_length"] = text["head_dim"], layers[-1]["head_dim"]
        own["attention.head_count_kv"] = [layer["num_key_value_heads"] for layer in layers]
        doubled = len(layers) - text["num_kv_shared_layers"] * text["use_double_wide_mlp"]
        own["feed_forward_length"] = [text["intermediate_size"] * (1 + (at >= doubled)) for at in range(len(layers))]
    if text.get("position_embedding_type", "rope") != "rope":
        own["rope.scaling.finetuned"] = False
    return {f"{architecture}.{key}": value for key, value in own.items()}


def vocabulary_metadata(folder, pre="gpt-2"):
    whole, settings = (json.loads((folder / f"tokenizer{end}.json").read_text()) for end in ("", "_config"))
    added = {item["content"]: item for item in whole["added_tokens"]}
    ids = whole["model"]["vocab"] | {name: item["id"] for name, item in added.items()}
    tokens = sorted(ids, key=ids.get)
    own = {"model": "gpt2", "pre": pre, "tokens": tokens, "eos_token_id": ids[settings["eos_token"]]}
    own["token_type"] = [1 if token not in added else 3 if added[token]["special"] else 4 for token in tokens]
    own["merges"] = [merge if isinstance(merge, str) else " ".join(merge) for merge in whole["model"]["merges"]]
    template = {"tokenizer.chat_template": settings["chat_template"]} if "chat_template" in settings else {}
    return {f"tokenizer.ggml.{key}": value for key, value in own.items() if value != []} | template


def write_file(path, architecture, metadata, tensors, **options):
    """A tensor is its stored rows and their type."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        if isinstance(value, list):
            writer.add_array(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (stored, kind) in tensors.items():
        writer.add_tensor(name, stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _row_order(name, count, text, architecture):
    """The checkpoint's row at each place of the file."""
    rows = np.arange(count)
    if architecture.startswith(("llama", "granite", "mistral3")) and re.search(r"\.[qk]_proj", name):
        size = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
        return np.array([row // size * size + row % 2 * (size // 2) + row % size // 2 for row in rows])
    if architecture == "qwen3next" or not re.search(r"linear_attn\.(in_proj|conv1d|A_log|dt_bias|value columns)", name):
        return rows
    keys, values = text["linear_num_key_heads"], text["linear_num_value_heads"]
    size = 1 if count == values else text["linear_value_head_dim"]
    heads = [key * (values // keys) + turn for turn in range(values // keys) for key in range(keys)]
    first = count - values * size
    return np.concatenate([rows[:first], *(first + head * size + np.arange(size) for head in heads)])


class _Converter:
    def __init__(self, config, architecture, types, early):
        self.text, self.architecture, self.types, self.early = _text(config), architecture, types, early
        self.stored = {}
        known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
        self.names = gguf.get_tensor_name_map(known[architecture], self.text["num_hidden_layers"])
        rope = self.text.get("rope_parameters") or {}
        for length in ("short", "long") * ("long_factor" in rope):
            self.put(f"rope_factors_{length}.weight", np.float32(rope[f"{length}_factor"]))

    def put(self, name, values, quantizes=True):
        """Returns the values as the file has them."""
        kind = self.types[zlib.crc32(name.encode()) % len(self.types)]
        is_kept = (
            not quantizes or values.ndim < 2 or values.shape[-1] % 32 or re.search("inp|bias|conv|alpha|beta", name)
        )
        kind = gguf.GGMLQuantizationType["F32" if is_kept else kind]
        self.stored[name] = gguf.quantize(np.ascontiguousarray(values), kind), kind
        return gguf.dequantize(*self.stored[name])

    def put_experts(self, name, values):
        layer, is_bias = f"blk.{re.search(r'[0-9]+', name)[0]}", name.endswith("bias")
        ending, is_turned = "exps.bias" if is_bias else "exps.weight", self.architecture == "gpt-oss"
        values = (values.swapaxes(1, 2) if is_turned and not is_bias else values).copy()
        sides = {re.search("down|gate_up|up", name)[0]: slice(None)}
        if "gate_up" in name and self.architecture != "gemma4":
            half = values.shape[1] // 2
            sides = (
                {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
                if is_turned
                else {"gate": slice(half), "up": slice(half, None)}
            )
        for side, own in sides.items():
            values[:, own] = self.put(f"{layer}.ffn_{side}_{ending}", values[:, own])
        return values.swapaxes(1, 2) if is_turned and not is_bias else values

    def put_shared(self, name, values):
        layer, ending = f"blk.{re.search(r'[0-9]+', name)[0]}", "_shexp" * bool(self.text.get("num_local_experts"))
        parts = zip(*((["down"], [values]) if "output" in name else (["gate", "up"], np.split(values, 2))), strict=True)
        return np.concatenate([self.put(f"{layer}.ffn_{side}{ending}.weight", part) for side, part in parts])

    def put_latent(self, layer, values):
        heads = values.reshape(self.text["num_attention_heads"], -1, values.shape[1])
        keys, rest = np.split(heads, [self.text["qk_nope_head_dim"]], axis=1)
        keys = self.put(f"{layer}.attn_k_b.weight", keys.swapaxes(1, 2)).swapaxes(1, 2)
        return np.concatenate([keys, self.put(f"{layer}.attn_v_b.weight", rest)], axis=1).reshape(values.shape)

    def put_delta_inputs(self, layer, values):
        heads, key = self.text["linear_num_key_heads"], self.text["linear_key_head_dim"]
        value, kept = len(values) // heads // 2 - key, values.copy()
        parts = np.split(np.arange(len(values)).reshape(heads, -1), [key, 2 * key, 2 * key + value], axis=1)
        for name, own in {"qkv": parts[:3], "gate": parts[3:]}.items():
            rows = np.concatenate([part.ravel() for part in own])
            kept[rows] = self.put(f"{layer}.attn_{name}.weight", values[rows])
        return kept

    def convert(self, name, values):
        if (found := re.search(r"([0-9]+)\..*(kv_b_proj|in_proj_qkvz)", name)) and not self.early:
            return (self.put_latent if found[2] == "kv_b_proj" else self.put_delta_inputs)(f"blk.{found[1]}", values)
        if ".experts." in name:
            return self.put_experts(name, values)
        if "shared_mlp" in name:
            return self.put_shared(name, values)
        spelled = re.sub(r"(sinks|layer_scalar)$", r"\1.weight", name.replace("language_model.", ""))
        spelled = spelled.replace("dt_bias", "dt_proj.bias").replace("moe.router.", "moe.router.layer.")
        for start, changes in SPELLINGS.items():
            for old, new in changes.items() if self.architecture.startswith(start) else ():
                spelled = spelled.replace(old, new)
        if found := re.search(r"([0-9]+)\.router\.(per_expert_)?scale", name):
            stored = f"blk.{found[1]}.{'ffn_down_exps' if found[2] else 'ffn_gate_inp'}.scale"
        else:
            stored = self.names.get_name(spelled, try_suffixes=(".weight", ".bias"))
        rows, kept = _row_order(name, len(values), self.text, self.architecture), values.copy()
        if name.endswith("A_log"):
            self.put(stored, -np.exp(values[rows]))
        elif (
            name.endswith("norm.weight")
            and "linear_attn" not in name
            and re.match("gemma3|qwen35|qwen3next", self.architecture)
        ):
            self.put(stored, values + 1)
        elif name.endswith(("mamba.norm.weight", "mixer.norm.weight")):
            groups = self.text.get("mamba_n_groups") or self.text["n_groups"]
            self.put(stored, values.reshape(groups, -1), quantizes=False)
        elif name.endswith("linear_attn.out_proj.weight"):
            columns = _row_order("linear_attn.value columns", values.shape[1], self.text, self.architecture)
            kept[:, columns] = self.put(stored, values[:, columns])
        else:
            kept[rows] = self.put(stored, values[rows].squeeze() if values.size > 1 else values).reshape(values.shape)
        return kept


def _write_tower(path, config, tensors):
    vision, plain = config["vision_config"], gguf.GGMLQuantizationType.F32
    deepstack, stored = vision.get("deepstack_visual_indexes") or [], {}
    spellings = {"blocks": "blk", "norm1": "ln1", "norm2": "ln2", "attn.qkv": "attn_qkv", "attn.proj": "attn_out"}
    spellings |= {"mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down", "patch_embed.proj": "patch_embd"}
    spellings |= {f"deepstack_merger_list.{at}": f"deepstack.{block}" for at, block in enumerate(deepstack)}
    spellings |= {"v.merger.linear_fc1": "mm.0", "v.merger.linear_fc2": "mm.2", "merger.norm": "post_ln"}
    spellings |= {"linear_fc": "fc", "pos_embed": "position_embd", "model.visual": "v"}
    for name, values in tensors.items():
        name = functools.reduce(
            lambda text, pair: text.replace(*pair), spellings.items(), name.replace("model.visual", "v")
        )
        frames = {name: values[:, :, 0], f"{name}.1": values[:, :, 1]} if values.ndim == 5 else {name: values}
        stored |= {own: (np.ascontiguousarray(part), plain) for own, part in frames.items()}
    own = {
        "block_count": vision["depth"],
        "embedding_length": vision["hidden_size"],
        "patch_size": vision["patch_size"],
    }
    own |= {"feed_forward_length": vision["intermediate_size"], "attention.head_count": vision["num_heads"]}
    own |= {"image_size": int(vision["num_position_embeddings"] ** 0.5) * vision["patch_size"]}
    own |= {"projection_dim": vision["out_hidden_size"]}
    own |= {"is_deepstack_layers": [block in deepstack for block in range(vision["depth"])]}
    sizes = json.loads((path.parent.parent / "exact" / "preprocessor_config.json").read_text())
    own |= {"image_min_pixels": sizes["size"]["shortest_edge"], "image_max_pixels": sizes["size"]["longest_edge"]}
    own |= {key: sizes[key] for key in ("image_mean", "image_std")}
    metadata = {f"clip.vision.{key}": value for key, value in own.items()}
    write_file(path, "clip", metadata | {"clip.projector_type": "qwen3vl_merger", "general.type": "mmproj"}, stored)


def write_gguf(source, folder, architecture, types=MIX, metadata=None, early=False, **options):
    """Returns the GGUF file, and a checkpoint of its exactly decoded weights. Experts in `source` must be stacked.

    An `early` file leaves whole the matrices that llama.cpp's converter later began to split.
    """
    import torch

    config = json.loads((source / "config.json").read_text())
    converter, tensors, tower = _Converter(config, architecture, types, early), checkpoints.read_tensors(source), {}
    for name, tensor in tensors.items():
        if "visual" in name:
            tower[name] = tensor.float().numpy()
        elif not re.search("vision|multi_modal", name):
            tensors[name] = torch.from_numpy(converter.convert(name, tensor.float().numpy()))
    exact, path = checkpoints.rewrite(source, folder / "exact", tensors), folder / "gguf" / "model.gguf"
    path.parent.mkdir()
    if tower:
        _write_tower(path.with_name("mmproj-F32.gguf"), config, tower)
    metadata = _metadata(config, architecture, early) | vocabulary_metadata(source) | (metadata or {})
    return write_file(path, architecture, metadata, converter.stored, **options), exact


def with_tensors(source, path, changes):
    """A copy with these float32 tensors added, or left out where they are None."""
    import gguf

    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), *field.types)
    for tensor in reader.tensors:
        if tensor.name not in changes:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for name, values in changes.items():
        if values is not None:
            writer.add_tensor(name, values)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    return path
