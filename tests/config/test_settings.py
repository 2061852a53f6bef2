import json
import re
import runpy
import shlex
from pathlib import Path

import pytest

from firstlight import LLM, StartError
from firstlight.config import adapting, compatibility
from firstlight.config.command_line import parse_command_line
from firstlight.config.names import ALL_NAMES, OPTIONS
from firstlight.config.resolve import resolve

YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}


def parse(line):
    return parse_command_line("", shlex.split(line))[0]


def from_file(tmp_path, content, flags=""):
    path = tmp_path / "settings.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return parse(f"--config={path} {flags}")


@pytest.mark.parametrize(
    "line",
    [
        "m --served-model-name Q --api-key k --max-model-len 32000 -tp 2",
        "m –served-model-name Q –api-key k –max-model-len 32000 –tp 2",
        "--model m —served_model_name “Q” --api_key=‘k’ --max\\\\_model\\\\_len 32k --tensor-parallel 2",
        "m --served-model-name\u00a0Q \\  -api-key k '--max-model-len 32000' ––tensor-parallel-size=2",
    ],
)
def test_spellings_of_one_command(line):
    settings = parse(line)
    assert (settings.model, settings.served_model_name, settings.api_key) == ("m", ("Q",), ("k",))
    assert (settings.max_model_len, settings.tensor_parallel_size) == (32000, 2)


@pytest.mark.parametrize(
    "flags",
    [
        f"--hf-overrides '{json.dumps(YARN)}'",
        """--hf-overrides ‘{"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}’""",
        "--hf-overrides ‘{“rope_scaling”: {“rope_type”:“yarn”,“factor”:4.0}}’",
        """--rope-scaling '{"rope_type":"yarn","factor":4.0}'""",
        "--hf-overrides.rope_scaling.rope_type yarn --hf_overrides.rope_scaling.factor=4.0",
    ],
)
def test_spellings_of_a_json_value(flags):
    assert parse(f"m {flags}").hf_overrides == YARN


def test_booleans_and_lengths():
    for flag in ("--no-enable-prefix-caching", "--enable-prefix-caching False", "--enable-prefix-caching=false"):
        assert parse(f"{flag} m").enable_prefix_caching is False
    assert parse("--enforce-eager m").enforce_eager is True
    assert [parse(f"m --max-model-len {value}").max_model_len for value in ("32K", "auto", "-1")] == [32768, None, None]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("m --max-modle-len 1", "did you mean --max-model-len?"),
        ("m --max-num 1", "did you mean --max-num-seqs or --max-num-batched-tokens"),
        ("m --port", "--port needs a value"),
        ("m --port 70000", "from 0 to 65535, not '70000'"),
        ("m --gpu-memory-utilization 90", "at most 1"),
        ("m --dtype int8", "auto, bfloat16, float16 or float32"),
        ("m --api-key ''", "not empty"),
        ("m --enable-prompt-adapter", "no other kind"),
        ("m --load-format dummy", "--load-format must be auto or gguf, not 'dummy'"),
        ("m --num-gpus 2 --omni --usp 2", "vLLM-Omni"),
        ("m --task transcription", "auto, generate or pooling"),
        ("m --pooler-config.task token_embed", "whose task is embed or classify"),
        ("m --pooler-config.enable_chunked_processing true", "only these keys: task, pooling_type"),
        ("m --quantization-config.linear mxfp8", "can only apply --quantization fp8"),
        ("m --quantization-config.moe.weight mxfp4 --quantization-config.moe.activation mxfp8", "can only apply"),
        ("m --structured-outputs-config.enable_in_reasoning true", "enable_in_reasoning is not supported"),
        ("m --kv-transfer-config.kv_connector ExampleHiddenStatesConnector", "hidden states"),
        ("m --kv-transfer-config nixl", "must be a JSON object"),
        ("m --masked-token-ids 1 2", "would change results"),
        ("m --logprobs-mode processed_logprobs", "would change results"),
        ("m api-key k", "lost its dashes"),
        ("--api-key k m", "No model was named"),
    ],
)
def test_mistakes_are_named(line, words):
    with pytest.raises(StartError, match=r"error\[bad-argument\]") as caught:
        parse(line)
    assert words in str(caught.value)


def test_harmless_settings_are_collected_for_one_notice(monkeypatch):
    monkeypatch.setenv("VLLM_USE_V1", "1")
    monkeypatch.setenv("VLLM_APIKEY", "k")
    settings = parse(
        "m --swap-space 4 -O3 --no-headless --no-mm-encoder-only --cpu-offload-gb 0.0 --cuda-graph-sizes 1 2"
    )
    assert settings.without_effect[:3] == ("VLLM_APIKEY (did you mean VLLM_API_KEY?)", "VLLM_USE_V1", "--swap-space")
    assert len(settings.without_effect) == 8


@pytest.mark.parametrize(
    "flags",
    [
        "--tokenizer_mode mistral --config_format mistral",
        "--cpu-offload-gb 50 -dcp 2 --enable-sleep-mode",
        "--kv-transfer-config.kv_role kv_both --kv-transfer-config.extra.backends+ UCX,GDS",
        "--quantization-config.moe.activation mxfp8",
        "--structured-outputs-config.backend xgrammar",
        "--reasoning-parser-plugin own.py -O3 -cc.mode=3",
    ],
)
def test_flags_that_change_no_answer_are_only_noted(flags):
    settings = parse(f"m {flags}")
    assert settings.given == {"model"}
    assert re.split("[ .]", flags)[0].replace("_", "-") in settings.without_effect


@pytest.mark.parametrize(
    ("flags", "expected", "notice"),
    [
        ("--load-format tensorizer", {"load_format": "auto"}, "no loader tensorizer"),
        ("-dp 4 --data-parallel-rank 2", {"data_parallel_size": 1}, "1 of the 4 replicas"),
        ("-dp 4 -dpl 2 -dph", {"data_parallel_size": 2}, "2 of the 4 replicas"),
        ("-dp 4 -dpl 2 -dpb ray", {"data_parallel_size": 4, "distributed_executor_backend": "ray"}, None),
        ("--kv-cache-dtype fp8 --kv-cache-dtype-skip-layers 0 1", {"kv_cache_dtype": "auto"}, "stays in 16 bits"),
        ("--kv-cache-dtype fp8_e5m2", {"kv_cache_dtype": "fp8"}, "no fp8_e5m2 cache"),
        ("--kv-cache-dtype turboquant_k8v4", {"kv_cache_dtype": "fp8"}, "E4M3"),
        ("--kv-cache-dtype nvfp4 --kv-cache-dtype-skip-layers 0", {"kv_cache_dtype": "auto"}, "stays in 16 bits"),
        ("--kv-cache-dtype int8_per_token_head", {"kv_cache_dtype": "auto"}, "stays in 16 bits"),
        ("--kv-cache-dtype fp8_ds_mla", {"kv_cache_dtype": "fp8"}, None),
        ("--reasoning-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3", "without_effect": ()}, None),
        ("--quantization None --max-model-len None", {"quantization": None, "max_model_len": None}, None),
        (
            "--hf-overrides.a+ x,y --hf-overrides.a+ z --hf-overrides.b 2k",
            {"hf_overrides": {"a": [*"xyz"], "b": 2000}},
            None,
        ),
        ("--mm-processor-kwargs max_pixels=9", {"mm_processor_kwargs": {"max_pixels": 9}}, None),
    ],
)
def test_flags_that_are_adapted(flags, expected, notice):
    settings = parse(f"m {flags}")
    assert {name: getattr(settings, name) for name in expected} == expected
    assert [notice in text for text in settings.notices] == [True] * bool(notice)


@pytest.mark.parametrize(
    ("flags", "method", "idle"),
    [
        ("--num-speculative-tokens 1", "mtp", ()),
        ("-sc.method dflash -sc.block_size 16", "dflash", ("block_size",)),
        ("-sc.method newer -sc.model a/b", "newer", ("model",)),
        ("--spec-method ngram --spec-tokens 2 -sc.ngram_prompt_lookup_max 3", "ngram", ()),
    ],
)
def test_speculation_as_recipes_write_it(flags, method, idle):
    asked = parse(f"m {flags}").speculative_config
    assert (asked.method, asked.without_effect) == (method, idle)


def test_a_scheduler_class_is_refused_unless_it_is_vllms_own():
    assert parse("m --scheduler-cls vllm.v1.core.sched.async_scheduler.AsyncScheduler").without_effect
    with pytest.raises(StartError, match="plug-ins"):
        parse("m --scheduler-cls my.Scheduler")


def test_newer_kinds_of_speculation_reach_the_start_plan():
    asked = parse("m -sc.method dfly -sc.draft_temperature_scale 0.8 -sc.moe_backend triton").speculative_config
    assert (asked.method, asked.without_effect) == ("dfly", ("draft_temperature_scale", "moe_backend"))


def test_command_lines_are_counted(tmp_path):
    (tmp_path / "lines.tsv").write_text("""flags\tsource\n-tp 2\ta\n--headless\tb\n-cc '{"mode": 3}'\tc\n""")
    counter = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "count_vllm_commands.py"))
    assert counter["report"](tmp_path / "lines.tsv").splitlines() == [
        "2 of 3 lines pass (66.7%).",
        "    1  --headless is not supported",
    ]


def test_variables_are_defaults_or_refusals(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "from-variable")
    assert (parse("m").api_key, parse("m --api-key k").api_key) == (("from-variable",), ("k",))
    assert "from-variable" not in repr(parse("m"))
    monkeypatch.setenv("VLLM_MODEL_REDIRECT_PATH", "redirects.json")
    with pytest.raises(StartError, match="unset VLLM_MODEL_REDIRECT_PATH"):
        parse("m")


FILE = {"model": "m", "disable_log_requests": "true", "enable_prefix_caching": False, "api_key": "0123", "port": 9}
YAML = "model: m\ndisable-log-requests: true\nenable-prefix-caching: off  # why\napi-key: 0123\nport: 9\nseed:\n"


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(FILE),
        json.dumps(FILE, indent="\t").replace("false", '"False"').replace("\n}", ",\n}"),
        json.dumps(FILE).encode("utf-16"),
        json.dumps(FILE).replace('{"', "{“").replace(' "', " “").replace('"', "”"),
        f"```json\n// settings\n{json.dumps(FILE)}\n```",
        YAML,
        YAML.replace("\n", "\r\n").encode("utf-8-sig"),
    ],
)
def test_forms_of_one_settings_file(tmp_path, content):
    settings = from_file(tmp_path, content)
    assert (settings.model, settings.enable_prefix_caching, settings.api_key, settings.port) == (
        "m",
        False,
        ("0123",),
        9,
    )


def test_flags_win_over_the_file(tmp_path):
    settings = from_file(tmp_path, f"{YAML}hf_overrides: {YARN}\nserved_model_name: [a, b]", "other --port 10")
    assert (settings.model, settings.port, settings.hf_overrides, settings.model_names) == (
        "other",
        10,
        YARN,
        ("a", "b"),
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [("", "holds no settings"), ("a: [\n", "at line 2"), ("port: 1\nport: 2", "port twice"), ("prot: 1", "--port?")],
)
def test_a_wrong_settings_file_is_explained(tmp_path, content, words):
    with pytest.raises(StartError) as caught:
        from_file(tmp_path, content, "m")
    assert words in str(caught.value)


def test_keywords():
    assert resolve({"model": Path("m"), "dtype": "torch.float16", "tokenizer": None}).dtype == "float16"
    with pytest.raises(TypeError, match="did you mean --max-model-len"):
        LLM("m", max_model_length=5)


def test_the_table_is_consistent_and_its_page_is_current():
    listed = [entry for _, _, entries in compatibility.FLAG_ROWS for entry in entries.split()]
    assert len(listed) == len(compatibility.FOREIGN_FLAGS)
    assert len(set(ALL_NAMES)) == len(ALL_NAMES)
    assert set(compatibility.SHORT_FLAGS.values()) <= set(ALL_NAMES)
    assert set(compatibility.HONOURED_VARIABLES.values()) <= set(OPTIONS)
    adapted = {name for name, flag in compatibility.FOREIGN_FLAGS.items() if flag.treatment == "adapted"}
    assert adapted | {"load-format", "kv-cache-dtype"} == set(
        re.findall(r"--([\w-]+)", " ".join(adapting.DESCRIPTIONS))
    )
    writer = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "write_compatibility_page.py"))
    assert writer["PAGE"].read_text() == writer["page"]()
