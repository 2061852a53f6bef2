"""The decoder that Llama, Mistral, Qwen2 and Qwen3 share."""

from firstlight.kernels import ops
from firstlight.kernels.ops import Buffer
from firstlight.models.builder import Builder
from firstlight.models.spec import Spec


def attend(model: Builder, spec: Spec, x: Buffer, module: str, layer: int) -> Buffer:
    heads = spec.heads
    widths = {"q_proj": heads.queries * heads.dim, "k_proj": heads.keys * heads.dim, "v_proj": heads.keys * heads.dim}
    qkv = model.project(x, {f"{module}.{name}": width for name, width in widths.items()}, spec.qkv_bias)
    query_norm, key_norm = (
        model.weights.vector(f"{module}.{name}.weight", heads.dim) if spec.head_norms else None
        for name in ("q_norm", "k_norm")
    )
    queries, out = model.buffer("queries", widths["q_proj"]), model.buffer("attended", widths["q_proj"])
    model.emit(ops.Rope(qkv, model.input("rotary", heads.dim), queries, heads, layer, query_norm, key_norm, spec.eps))
    model.emit(ops.Attention(queries, out, heads, layer, spec.windows[layer]))
    return out


def feed_forward(model: Builder, spec: Spec, x: Buffer, module: str, hidden: Buffer) -> None:
    gated = model.gate(x, f"{module}.gate_proj", f"{module}.up_proj", spec.intermediate, spec.mlp_bias)
    model.add_projection(gated, f"{module}.down_proj", hidden, spec.mlp_bias)


def build_decoder(model: Builder, spec: Spec) -> None:
    table = model.weights.table("model.embed_tokens.weight", spec.vocabulary, spec.hidden)
    hidden = Buffer(spec.hidden, wide=True)
    model.emit(ops.Embed(table, hidden))

    for layer in range(spec.layers):
        module = f"model.layers.{layer}"
        x = model.norm(hidden, f"{module}.input_layernorm", spec.eps)
        x = attend(model, spec, x, f"{module}.self_attn", layer)
        if layer == spec.layers - 1:  # the cache is complete, so only rows that need logits go on
            x, hidden = model.select(x), model.select(hidden)
        model.add_projection(x, f"{module}.self_attn.o_proj", hidden, spec.output_bias)
        x = model.norm(hidden, f"{module}.post_attention_layernorm", spec.eps)
        feed_forward(model, spec, x, f"{module}.mlp", hidden)

    if spec.tied:
        model.weights.dismiss("lm_head.")
    head = table if spec.tied else model.weights.linear("lm_head", spec.vocabulary, spec.hidden)
    logits = Buffer(spec.vocabulary, wide=True, selected=True)
    model.emit(ops.Linear(model.norm(hidden, "model.norm", spec.eps), (head,), logits))
    model.emit(ops.Sample(logits))
