import argparse
import dataclasses
import importlib
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

import firstlight
from firstlight import LLM, AsyncEngineArgs, EngineArgs, LLMEngine, StartError
from firstlight.config import CompilationConfig
from firstlight.utils.argparse_utils import FlexibleArgumentParser


def documented_paths():
    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    for row in page[page.index("## Module paths") :].split("\n## ")[0].splitlines():
        if row.startswith("| `"):
            modules, names = (re.findall(r"`([\w.]+)`", cell) for cell in row.split("|")[1:3])
            yield from ((module, name) for module in modules for name in names)


def test_every_documented_path_holds_its_names():
    paths = list(documented_paths())
    assert len(paths) > 40
    for module, name in paths:
        found = getattr(importlib.import_module(f"firstlight.{module}"), name)
        assert found is getattr(firstlight, name, found)


def test_arguments_need_no_numpy_and_modules_are_attributes():
    script = (
        "import sys, firstlight, firstlight.utils, firstlight.engine.arg_utils, firstlight.lora.request\n"
        "firstlight.EngineArgs('m'), firstlight.sampling_params.SamplingParams()\n"
        "assert 'numpy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_engine_args_are_a_dataclass(tiny):
    arguments = EngineArgs(tiny, max_model_len=64, hf_token="secret", swap_space=4, disable_log_requests=True)
    arguments.compilation_config = CompilationConfig(mode=3)
    assert "secret" not in repr(arguments)
    assert pickle.loads(pickle.dumps(arguments)) == arguments != dataclasses.replace(arguments, seed=1)
    for engine in (LLM(**dataclasses.asdict(arguments)).llm_engine, LLM.from_engine_args(arguments).llm_engine):
        assert engine.model_config.max_model_len == 64
        assert engine._started.plan.settings.without_effect == ("--compilation-config", "--swap-space")


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="did you mean --max-model-len"):
        AsyncEngineArgs(model="m", max_model_length=5)
    with pytest.raises(TypeError, match=r"LLMEngine\.from_engine_args"):
        LLMEngine(EngineArgs("m"))
    for start in (LLM.from_engine_args, LLMEngine.from_engine_args):
        with pytest.raises(StartError, match="No model was named"):
            start(EngineArgs())


def test_unset_flags_leave_variables_in_force(tiny, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    given = EngineArgs.add_cli_args(argparse.ArgumentParser()).parse_args(["--model", str(tiny)])
    settings = LLM(**vars(given))._plan.settings
    assert (settings.allow_long_max_model_len, settings.without_effect) == (True, ())


def test_flags_are_typed_and_leave_a_scripts_own_alone():
    parser = FlexibleArgumentParser()
    parser.add_argument("--seed", type=int, default=7)
    AsyncEngineArgs.add_cli_args(parser).set_defaults(model="m")
    for flag in ("--host", "--port", "--log-level", "--chat-template", "--device", "--task", "--out_dir"):
        parser.add_argument(flag)
    words = "--max_model_len 2k -tp 2 --no-enable-prefix-caching --hf-overrides.a.b 3 --hf-overrides.c=x --revision 123"
    parsed = parser.parse_args([*words.split(), "--task", "sum_up", "--out-dir=my_dir", "--swap-space", "4"])
    assert (parsed.out_dir, "--max-model-len" in parser.format_help()) == ("my_dir", True)
    assert AsyncEngineArgs.from_cli_args(parsed) == AsyncEngineArgs(
        model="m",
        seed=7,
        max_model_len=2000,
        tensor_parallel_size=2,
        enable_prefix_caching=False,
        hf_overrides={"a": {"b": 3}, "c": "x"},
        revision="123",
        swap_space=4,
    )


def test_flags_win_over_a_settings_file(tmp_path):
    (path := tmp_path / "settings.yaml").write_text(
        "model: m\nseed: 1\nenable_prefix_caching: false\nserved-model-name: [a, b]\nhf_overrides: {x: 1}\nloud: true\n"
    )
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.add_argument("--loud", action="store_true")
    found = parser.parse_args(["--seed", "2", "--config", str(path)])
    assert (found.model, found.seed, found.enable_prefix_caching, found.loud) == ("m", 2, False, True)
    assert (found.served_model_name, found.hf_overrides) == (["a", "b"], {"x": 1})
