"""The families beyond Llama's layers, against transformers. Run with -s to see the ratios."""

import json

import numpy as np
import pytest

from firstlight import LLM, RequestError, StartError
from firstlight.backends.backend import Target
from firstlight.ir.floats import quantize_rows
from firstlight.ir.ops import Experts
from firstlight.ir.weights import Encoding
from firstlight.models import model
from firstlight.models.layers.sharding import Shard
from support import checkpoints
from support.accuracy import TEXTS, Judge, random_prompts
from support.accuracy import check_family as check
from support.families import FAMILIES, FULL, QUICK, SLIDING, write_family
from support.kernels import NATIVE, every_kernel, quick_only
from support.pictures import PictureJudge, asking, data_url, encoded, noise
from support.quantizers import write_awq, write_gptq
from support.same_bits import answer

PROMPTS = random_prompts([5, 70, 300], least=6)


@every_kernel
@pytest.mark.parametrize("name", quick_only(FAMILIES, *QUICK))
def test_the_accuracy_bound(family, name, kernel):
    check(family(name), kernels=kernel)


@pytest.mark.parametrize("name", quick_only(FAMILIES, "qwen3.5 moe"))
def test_float32_leaves_no_room_for_a_wrong_detail(family, name):
    assert check(family(name), dtype="float32") < 0.01


@pytest.mark.slow
@every_kernel
def test_the_trained_granite(granite, kernel):
    print(Judge(granite).check(LLM(granite, kernels=kernel), TEXTS, new_tokens=20))


@pytest.mark.parametrize("name", quick_only(["qwen3.5 moe", "gemma4 edge", "gpt-oss"], "gemma4 edge"))
def test_a_program_runs_without_fusion(family, name, monkeypatch):
    monkeypatch.setattr(model, "has_fused_kernel", lambda *_: False)
    check(family(name))


@pytest.mark.parametrize(
    ("name", "tensor", "stages"),
    [
        ("gemma4 edge", 2, 2),  # the second stage reads the first one's caches
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                *((name, 2, 2) for name in FAMILIES if name != "gemma4 edge"),
                ("qwen3.5 moe", 2, 1),
                ("gpt-oss", 2, 1),
                ("qwen3.5", 4, 1),
                ("qwen3.5", 1, 4),
                ("gemma4 edge", 1, 4),
                ("glm-5", 1, 3),  # the last stage reuses the second one's choice of tokens
                ("deepseek v4", 4, 1),  # two ranks share each group of the output projection
            ]
        ),
    ],
)
def test_sharded(family, name, tensor, stages):
    check(family(name), tensor_parallel_size=tensor, pipeline_parallel_size=stages)


@pytest.mark.parametrize("name", quick_only(["qwen3.5 moe", "gemma4 edge", "gpt-oss", "granite4"], "qwen3.5 moe"))
@pytest.mark.parametrize("form", ["fp8", "int4"])
def test_quantized_weights(family, name, form, tmp_path):
    if form == "fp8":
        check(*checkpoints.write_fp8(family(name), tmp_path, "block"))
    else:
        check(*(write_awq if name == "qwen3.5 moe" else write_gptq)(family(name), tmp_path, 8))


@pytest.mark.parametrize("name", ["qwen3.5 moe", "gemma4 moe", "gpt-oss", "granite4 moe, no rope"])
def test_rounding_to_fp8_while_loading_spares_routers_and_embeddings(family, name):
    plain, rounded = (LLM(family(name), quantization=form) for form in (None, "fp8"))
    experts = [
        next(op for op in llm._intake._model.programs_of(Shard(), Target())[0].ops if isinstance(op, Experts))
        for llm in (plain, rounded)
    ]
    for side in ("ups", "downs"):
        for exact, ours in zip(*(getattr(op, side).describe(7).matrices for op in experts), strict=True):
            codes, scales = quantize_rows(exact.dequantize())
            np.testing.assert_array_equal(ours.dequantize(), codes.astype(np.float32) * scales)
    decoder = rounded._intake._model.programs_of(Shard(), Target())[0]
    assert {matrix.outputs for matrix in decoder.matrices if matrix.encoding is Encoding.FLOAT} <= {1, 4, 8, 331}
    assert rounded.generate(PROMPTS[1], use_tqdm=False)[0].finished


@pytest.mark.parametrize("name", ["qwen3.5 moe", "granite4 moe, no rope"])
def test_experts_under_the_names_that_transformers_has_in_memory(family, name, tmp_path):
    stacked = write_family(tmp_path, name, original_format=False)
    assert any(key.endswith("experts.gate_up_proj") for key in checkpoints.read_tensors(stacked))
    assert answer(stacked) == answer(family(name))


def test_stacked_experts_in_fp8(family, tmp_path):
    import torch

    tensors = checkpoints.read_tensors(family("gemma4 moe"))
    exact = dict(tensors)
    for key in [key for key in tensors if ".experts." in key]:
        scales, spread = map(
            torch.stack, zip(*(checkpoints.fp8_scales(part.float(), "block") for part in tensors[key]), strict=True)
        )
        codes = (tensors[key] / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors |= {key: codes, f"{key}_scale_inv": scales}
        exact[key] = codes.float() * spread
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    folder = checkpoints.rewrite(family("gemma4 moe"), tmp_path / "fp8", tensors, quantization_config=settings)
    check(folder, checkpoints.rewrite(family("gemma4 moe"), tmp_path / "exact", exact))


@pytest.mark.parametrize(
    ("name", "extra"),
    [("qwen3.5", "mtp.fc.weight"), ("gemma4 edge", "model.language_model.layers.3.self_attn.k_proj.weight")],
)
def test_tensors_that_serving_does_not_use_are_skipped(family, name, extra, tmp_path):
    tensors = checkpoints.read_tensors(family(name))
    tensors[extra] = next(iter(tensors.values())).clone()
    assert answer(checkpoints.rewrite(family(name), tmp_path / "more", tensors)) == answer(family(name))


def test_gemma_3_configs_as_they_were_first_published(family, tmp_path):
    folder = checkpoints.copy(family("gemma3"), tmp_path / "old")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    del text["rope_parameters"], text["layer_types"]
    text |= {"rope_theta": 3000.0, "rope_local_base_freq": 50.0, "sliding_window_pattern": 2}
    text |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    checkpoints.edit_json(folder / "config.json", text_config=text)
    assert answer(folder) == answer(family("gemma3"))


def test_gemma_4_configs_as_they_were_first_published(family, tmp_path):
    folder = checkpoints.copy(family("gemma4 unified"), tmp_path / "old")
    sizes = {"global_head_dim": 64, "num_global_key_value_heads": 1}
    checkpoints.edit_json(folder / "config.json", drop=["per_layer_config", "rope_parameters"], **sizes)
    assert answer(folder) == answer(family("gemma4 unified"))


@pytest.mark.parametrize("kernel", quick_only([NATIVE[0], "torch.plain"], NATIVE[0]))
def test_qwen_3_5_with_pictures(family, kernel):
    images = [[noise(131, 97)], [noise(50, 333, 1), noise(200, 110, 2)], []]
    llm = LLM(
        family("qwen3.5"), kernels=kernel, max_num_batched_tokens=37, dtype="auto" if kernel in NATIVE else "float32"
    )
    ratios = PictureJudge(family("qwen3.5")).check_pictures(llm, images)
    assert kernel in NATIVE or max(ratios.values()) < 0.01


def test_gemma_4_refuses_a_picture_and_says_why(family):
    with pytest.raises(RequestError, match="serves Gemma4ForConditionalGeneration with only text") as refusal:
        LLM(family("gemma4 edge")).chat(asking(data_url(encoded(noise(64, 64)))), use_tqdm=False)
    assert refusal.value.status == 400


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3.5 text", "attn_output_gate", False),
        ("qwen3.5 text", "output_gate_type", "sigmoid"),
        ("qwen3.5 text", "hidden_act", "mish"),
        ("qwen3.5 text", "layer_types", [SLIDING, FULL] * 2),
        ("gemma3 text", "attn_logit_softcapping", 50),
        ("gemma4 unified", "use_bidirectional_attention", "all"),
        ("gemma4 unified", "attn_logit_softcapping", 50),
        ("gemma4 unified", "per_layer_config", {"1": {"sliding_window": 4}}),
        ("gemma4 unified", "num_kv_shared_layers", 3),
        ("gpt-oss", "partial_rotary_factor", 0.5),
        ("granite4", "layer_types", [SLIDING, "attention"] * 2),
        ("granite4", "position_embedding_type", "alibi"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(family, name, key, value):
    with pytest.raises(StartError, match=key):
        LLM(family(name), hf_overrides={key: value})


def test_a_gemma_3_that_attends_both_ways_does_not_generate(family):
    with pytest.raises(StartError, match="use_bidirectional_attention"):
        LLM(family("gemma3 text"), hf_overrides={"use_bidirectional_attention": True}, runner="generate")
