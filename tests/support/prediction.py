"""Qwen3.5's MTP layer, from transformers' own decoder layer. transformers itself skips those tensors."""

import copy

from support import checkpoints


def write_predicting(source, folder):
    """A copy of a Qwen3.5 with a random MTP layer. Returns its folder, and the layer in float32."""
    import torch
    import transformers

    whole = transformers.AutoConfig.from_pretrained(source)
    config = copy.deepcopy(whole.get_text_config())
    config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
    torch.manual_seed(1)
    layer = transformers.AutoModel.from_config(config, dtype=torch.float32)  # one decoder layer, and a norm
    layer.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
    layer.pre_fc_norm_embedding, layer.pre_fc_norm_hidden = copy.deepcopy(layer.norm), copy.deepcopy(layer.norm)
    del layer.embed_tokens
    for name, weight in layer.named_parameters():
        weight.data.normal_(0, 0.3 if "norm" in name else 0.08)
        weight.data = weight.data.to(torch.float8_e5m2).float()  # so that firstlight's 8 bits lose nothing
    own = {f"mtp.{name}": tensor.bfloat16() for name, tensor in layer.state_dict().items()}
    return checkpoints.rewrite(source, folder, checkpoints.read_tensors(source) | own), layer.eval()


def predicted_logprobs(folder, layer, tokens, draft):
    """The logprobs at each place of a draft that follows `tokens`."""
    import torch
    import transformers

    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model, tokens, found = kind.from_pretrained(folder, dtype=torch.float32), list(tokens), []
    with torch.no_grad():
        hidden = model.model(torch.tensor([tokens[:-1]])).last_hidden_state
        for token in draft:
            embedded = model.get_input_embeddings()(torch.tensor([tokens[1:]]))
            pair = torch.cat([layer.pre_fc_norm_embedding(embedded), layer.pre_fc_norm_hidden(hidden)], -1)
            last = layer(inputs_embeds=layer.fc(pair), use_cache=False).last_hidden_state[:, -1:]
            found.append(model.lm_head(last)[0, 0].log_softmax(-1).numpy())
            hidden = torch.cat([hidden, last], 1)
            tokens.append(token)
    return found
