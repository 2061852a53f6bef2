"""The decoder that Llama, Mistral, Qwen2 and the Qwen3 families share."""

from firstlight.ir import ops
from firstlight.ir.ops import Buffer
from firstlight.models.builder import Builder, Projection
from firstlight.models.spec import Spec
from firstlight.models.vision import feature_name


def attend(model: Builder, spec: Spec, hidden: Buffer, module: str, layer: int) -> Buffer:
    """Returns the residual, which after the last layer's attention holds only the rows that need logits."""
    heads, own_queries, own_keys = model.shard.heads(spec.heads)
    query_width, key_width = spec.heads.queries * heads.dim, spec.heads.keys * heads.dim
    qkv = model.project(
        model.norm(hidden, f"{module}.input_layernorm", spec.eps),
        Projection(f"{module}.self_attn.q_proj", query_width, own_queries, spec.qkv_bias),
        Projection(f"{module}.self_attn.k_proj", key_width, own_keys, spec.qkv_bias),
        Projection(f"{module}.self_attn.v_proj", key_width, own_keys, spec.qkv_bias),
    )
    query_norm, key_norm = (
        model.weights.vector(f"{module}.self_attn.{name}.weight", heads.dim) if spec.head_norms else None
        for name in ("q_norm", "k_norm")
    )
    queries, out = model.buffer("queries", len(own_queries)), model.buffer("attended", len(own_queries))
    model.emit(ops.Rope(qkv, model.input("rotary", heads.dim), queries, heads, layer, query_norm, key_norm, spec.eps))
    model.emit(ops.Attention(queries, out, heads, layer, spec.windows[layer]))
    if layer == spec.layers - 1:
        out, hidden = model.select(out), model.select(hidden)
    model.add_projection(
        out, Projection(f"{module}.self_attn.o_proj", query_width, own_queries, spec.output_bias), hidden
    )
    return hidden


def feed_forward(model: Builder, spec: Spec, hidden: Buffer, module: str, layer: int) -> None:
    x = model.norm(hidden, f"{module}.post_attention_layernorm", spec.eps)
    if spec.mixture and layer in spec.mixture.layers:
        model.add_experts(x, f"{module}.mlp", spec.mixture, hidden)
        return
    gate, up, down = (
        Projection(f"{module}.mlp.{name}_proj", spec.intermediate, model.shard.part(spec.intermediate), spec.mlp_bias)
        for name in ("gate", "up", "down")
    )
    model.add_projection(model.project(x, gate, up, activation=ops.Activation.GATE), down, hidden)


def build_decoder(model: Builder, spec: Spec, picture_levels: int = 0) -> None:
    shard, hidden = model.shard, Buffer(spec.hidden, wide=True)
    tokens, prefix = shard.part(spec.vocabulary), "model.language_model" if spec.vision else "model"
    table = model.weights.table(f"{prefix}.embed_tokens.weight", spec.vocabulary, spec.hidden).rows(tokens)
    if shard.stage == 0:
        model.embed(table, tokens.start, hidden)
        if picture_levels:
            model.emit(ops.Inject(feature_name(0), hidden))
    else:
        model.emit(ops.Receive(hidden))
    for layer in shard.layers(spec.layers):
        hidden = attend(model, spec, hidden, f"{prefix}.layers.{layer}", layer)
        feed_forward(model, spec, hidden, f"{prefix}.layers.{layer}", layer)
        if layer + 1 < picture_levels:
            model.emit(ops.Inject(feature_name(layer + 1), hidden))
    if not shard.is_last_stage:
        model.emit(ops.Send(hidden))
        return
    if spec.tied:
        model.weights.dismiss("lm_head.")
    head = table if spec.tied else model.weights.linear("lm_head", spec.vocabulary, spec.hidden).rows(tokens)
    model.sample(model.norm(hidden, f"{prefix}.norm", spec.eps), head, spec.vocabulary)
