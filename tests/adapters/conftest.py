import pytest

from firstlight import LoRARequest
from support.adapters import write_adapter

KINDS = {
    "plain": {"r": 16},
    # Unlike ranks in one product, gate without up, an odd rank, and the two tables.
    "patterns": {
        "target_modules": ["q_proj", "v_proj", "gate_proj", "down_proj", "embed_tokens", "lm_head"],
        "use_rslora": True,
        "rank_pattern": {"q_proj": 3, r"layers\.1\..*_proj": 20, "^lm_head": 5},
        "alpha_pattern": {"model.layers.2.mlp.down_proj": 1, "v_proj": 40},
        "dtype": "bfloat16",
    },
    "regex": {"target_modules": r".*\.[02]\.(self_attn\.[ko]|mlp\.up)_proj", "r": 4, "dtype": "float16"},
    "one layer": {"target_modules": ["o_proj", "up_proj", "gate_proj"], "layers_to_transform": [1]},
}


@pytest.fixture(scope="session")
def tuned(tiny, tmp_path_factory):
    """By kind: a request for an adapter of `tiny`, and the model that PEFT merges it into."""
    made = {}
    for number, (name, config) in enumerate(KINDS.items(), 1):
        folder = tmp_path_factory.mktemp("tuned")
        write_adapter(tiny, folder / "adapter", folder / "merged", number, **config)
        made[name] = LoRARequest(name, number, folder / "adapter"), folder / "merged"
    return made
