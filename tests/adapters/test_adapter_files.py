"""Adapters as people save them, and the flags that name them. What cannot be applied is refused with a fix."""

import json
import os
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from firstlight import LLM, LoRARequest, RequestError, StartError
from firstlight.checkpoint.adapters import read_adapter
from firstlight.cli.main import main
from firstlight.config.command_line import parse_command_line
from firstlight.config.resolve import resolve
from firstlight.frontend.template import ChatTemplate
from firstlight.frontend.tokenizer import Tokenizer
from firstlight.startup.start import start
from support import checkpoints
from support.adapters import linear_layers, write_adapter

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"
TABLE = "base_model.model.model.embed_tokens.base_layer.weight"
ALPHAS = {"layers.2.mlp.down_proj": 1, "v_proj": 40}  # those of the adapter, in any wrapper


def config(**values):
    return lambda folder: checkpoints.edit_json(folder / CONFIG, **values)


def tensors(change):
    def edit(folder):
        changed = change(load_file(folder / WEIGHTS))
        save_file({name: own.clone().contiguous() for name, own in changed.items()}, folder / "new")
        (folder / "new").replace(folder / WEIGHTS)

    return edit


def renamed(old, new):
    return tensors(lambda saved: {name.replace(old, new): own for name, own in saved.items()})


def added(more):
    return tensors(lambda saved: saved | more)


def without(word):
    return tensors(lambda saved: {name: own for name, own in saved.items() if word not in name})


def module(name, value=1.0, rank=8):
    return added(
        {f"{name}.lora_A.weight": torch.ones(rank, 192), f"{name}.lora_B.weight": torch.full((9, rank), value)}
    )


def both(*edits):
    return lambda folder: [edit(folder) for edit in edits]


def nest(folder):
    shutil.move(folder, folder.with_name("moved"))
    folder.mkdir()
    shutil.move(folder.with_name("moved"), folder / "checkpoint-500")


@pytest.fixture
def folder(tuned, tmp_path):
    return Path(shutil.copytree(tuned["patterns"][0].path, tmp_path / "adapter"))


@pytest.fixture(scope="module")
def adapters(tiny):
    return start(resolve({"model": tiny, "enable_lora": True, "max_lora_rank": 20, "threads": 1})).adapters


def as_powershell_saves(folder):
    (folder / CONFIG).write_bytes((folder / CONFIG).read_text().replace("\n", "\r\n").encode("utf-16"))


HARMLESS = {
    "no prefix": renamed("base_model.model.", ""),
    "its name kept": both(renamed("_A.weight", "_A.default.weight"), renamed("embedding_B", "embedding_B.default")),
    "a multimodal wrapper": both(
        renamed("model.model.model.", "model.model.model.language_model."),
        config(alpha_pattern=ALPHAS),
    ),
    "transformers 4's wrapper": both(
        renamed("model.model.model.", "model.model.language_model.model."), config(alpha_pattern=ALPHAS)
    ),
    "float32": tensors(lambda saved: {name: own.float() for name, own in saved.items()}),
    "no copy of the tables": without("base_layer"),
    "a table without its padding rows": tensors(lambda saved: saved | {TABLE: saved[TABLE][:320]}),
    "an empty template": lambda folder: (folder / "chat_template.jinja").touch(),
    "UTF-16": as_powershell_saves,
    "an untrained module that takes none": module("base_model.model.model.visual.blocks.0.attn.qkv", 0.0),
    "a tower that this model does not run": module("base_model.model.model.vision_tower.layers.0.self_attn.k_proj"),
    "another start": config(init_lora_weights="gaussian", bias="all", unsloth_fixed=True),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_other_spellings_are_the_same_adapter(adapters, tuned, folder, name):
    HARMLESS[name](folder)
    assert adapters.resolve(LoRARequest("a", 9, folder)).key == adapters.resolve(tuned["patterns"][0]).key


REFUSED = {
    "DoRA": (config(use_dora=True), "DoRA (use_dora)", "merge_and_unload"),
    "aLoRA": (config(alora_invocation_tokens=[5, 6]), "activated LoRA", "merge"),
    "PiSSA": (config(init_lora_weights="pissa_niter_4"), "pissa_niter_4", "path_initial_model_for_weight_conversion"),
    "another method": (config(peft_type="IA3"), "peft_type is 'IA3'", "merge"),
    "repeated layers": (config(layer_replication=[[0, 2], [1, 3]]), "layer_replication", "merge"),
    "whole modules": (
        both(config(modules_to_save=["norm"]), added({"base_model.model.model.norm.weight": torch.ones(192)})),
        "modules_to_save",
        "merge",
    ),
    "biases": (added({f"{Q}.base_layer.bias": torch.ones(512)}), "trained biases", "merge"),
    "a magnitude": (added({f"{Q}.lora_magnitude_vector": torch.ones(512)}), "none of LoRA's factors", "merge"),
    "added tokens": (added({TABLE: torch.ones(340, 192)}), "340 tokens, and this model's has 331", "merge"),
    "a changed token": (
        tensors(lambda saved: saved | {TABLE: saved[TABLE].index_fill(0, torch.tensor(300), 0.1)}),
        "embed_tokens differs from this model's",
        "merge",
    ),
    "routed experts": (module("model.layers.0.mlp.experts.base_layer", rank=64), "routed experts", "shared experts"),
    "latent attention": (module("model.layers.0.self_attn.kv_b_proj"), "latent attention", "exclude_modules"),
    "another family": (module("transformer.h.0.attn.c_attn"), "no linear layer or embedding", "trained on"),
    "a wider base": (
        added({f"{Q}.lora_A.weight": torch.ones(3, 200)}),
        "is [512, 200], and this model's",
        "trained on",
    ),
    "a deeper base": (renamed("layers.0.", "layers.3."), "another base model: it has layers.3.", "trained on"),
    "a shallower base": (without("layers.2."), "has 2, where this model has 3", "trained on"),
    "a config of another rank": (config(r=4), "gives the rank 4", "saved together"),
    "a bad pattern": (config(alpha_pattern={"(": 1}), "regular expressions", "restore"),
    "a bad alpha": (config(lora_alpha="much"), "lora_alpha = 'much'", "restore the adapter_config.json"),
    "half a pair": (without("0.self_attn.q_proj.lora_B"), "only one of the two factors", "download"),
    "NaN": (added({f"{Q}.lora_A.weight": torch.full((3, 192), torch.nan)}), "NaN", "earlier checkpoint"),
    "integers": (added({f"{Q}.lora_A.weight": torch.ones(3, 192, dtype=torch.int8)}), "is I8", "merge"),
    "no factors": (without("base_model"), "holds no factors", "DeepSpeed"),
    "a pickle": (lambda own: (own / WEIGHTS).rename(own / "adapter_model.bin"), "pickle", "save it again"),
    "no weights": (lambda own: (own / WEIGHTS).unlink(), "is missing", "download"),
    "cut short": (lambda own: os.truncate(own / WEIGHTS, 20000), "cut short", "download"),
    "bad JSON": (lambda own: (own / CONFIG).write_text("{"), "not valid JSON", "download"),
    "one folder up": (nest, f"holds no {CONFIG}", "checkpoint-500?"),
    "a merged model": (lambda own: (own / CONFIG).rename(own / "config.json"), "a whole model", "as the model"),
    "no folder": (shutil.rmtree, "There is no folder", "the adapter's folder"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_request_is_told_the_cause_and_the_fix(adapters, folder, name):
    edit, cause, fix = REFUSED[name]
    edit(folder)
    with pytest.raises(RequestError, match="The adapter 'bad' cannot be loaded") as caught:
        adapters.resolve(LoRARequest("bad", 9, folder))
    message, fixes = str(caught.value).split(" Fix: ")
    assert cause in message
    assert fix in fixes
    assert "bad" not in adapters.listed


@pytest.mark.parametrize(
    ("name", "flags", "words"),
    [
        ("DoRA", "", "use_dora"),
        ("NaN", "", "NaN"),
        (None, "--max-lora-rank 16", "Its rank is 20, above the limit of 16.\n  fix: pass --max-lora-rank 20"),
        (None, "--lora-target-modules o_proj", "leaves out all its modules"),
        (None, "--lora-target-modules c_attn", "choose among down_proj, embed_tokens"),
    ],
)
def test_plan_refuses_as_serve_does(tiny, folder, capsys, name, flags, words):
    if name:
        REFUSED[name][0](folder)
    errors = []
    for command in ("plan", "serve"):
        assert main([command, str(tiny), "--port", "0", "--lora-modules", f"a={folder}", *flags.split()]) != 0
        errors.append(capsys.readouterr().err)
    assert errors[0] == errors[1]
    assert words in errors[0]


def test_the_plan_counts_their_memory_and_takes_their_rank(tiny, folder, capsys):
    def planned(*flags):
        assert main(["plan", str(tiny), "--json", "--threads", "1", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    plain, adapted = planned(), planned("--lora-modules", f"a={folder}", "--max-loras", "2")
    size = adapted["adapters"].pop("bytes_per_device")
    assert adapted["adapters"] == {"names": ["a"], "max_loras": 2, "max_lora_rank": 20, "max_cpu_loras": 2}
    sides = 3 * (2 * (192 + 512) + 2 * (192 + 256) + 3 * (192 + 336)) + 2 * (192 + 331)
    assert size == 2 * 2 * sides * (20 + 32)  # two adapters in BF16: whole, and in slots with whole strips
    assert adapted["working_bytes_per_device"] >= plain["working_bytes_per_device"] + size
    assert main(["plan", str(tiny), "--enable-lora", "--max-cpu-loras", "9999999"]) != 0
    assert "fix: lower --max-loras, --max-cpu-loras" in capsys.readouterr().err


@pytest.mark.parametrize("has_config", [False, True])
def test_an_adapter_given_as_the_model_is_told_the_command_that_serves_it(tiny, folder, capsys, has_config):
    spaced = folder.rename(folder.with_name("my adapter"))
    if has_config:
        shutil.copy(tiny / "config.json", spaced)
    with pytest.raises(StartError, match="is a LoRA adapter") as caught:
        LLM(spaced)
    words = shlex.split(caught.value.fixes[0].split("`")[1])
    assert words == ["firstlight", "serve", str(tiny), "--enable-lora", "--lora-modules", f"my-adapter={spaced}"]
    assert main(["plan", *words[2:], "--threads", "1"]) == 0
    assert "my-adapter; 8 in a step" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("saved", "base"),
    [
        ("unsloth/qwen3-4b-unsloth-bnb-4bit", "unsloth/qwen3-4b"),
        ("unsloth/llama-3-8b-bnb-4bit", "unsloth/llama-3-8b"),
        ("/content/drive/gone", "BASE_MODEL"),
        ("--trust-remote-code", "BASE_MODEL"),
        (None, "BASE_MODEL"),
    ],
)
def test_that_command_names_a_base_that_can_be_served(folder, saved, base):
    config(base_model_name_or_path=saved)(folder)
    with pytest.raises(StartError, match=f"`firstlight serve {base} --enable-lora") as caught:
        LLM(folder)
    assert ("for BASE_MODEL, put" in str(caught.value)) == (base == "BASE_MODEL")


def test_a_trainers_output_folder_is_told_the_command_for_its_last_checkpoint(folder):
    nest(folder)
    shutil.copytree(folder / "checkpoint-500", folder / "checkpoint-1000")
    with pytest.raises(StartError, match=f"--lora-modules checkpoint-1000={folder}/checkpoint-1000`"):
        LLM(folder)


def test_a_chat_template_that_goes_unused_is_reported(adapters, tiny, folder, caplog):
    template = ChatTemplate(tiny, Tokenizer(tiny), None, {}).source()
    for text in (template + "\n", template + "Answer:"):
        assert "another chat template" not in caplog.text
        (folder / "chat_template.jinja").write_text(text)
        adapters.load(LoRARequest("a", 9, folder))
    assert "another chat template" in caplog.text


@pytest.mark.parametrize("edit", [tensors(lambda saved: saved), lambda own: os.truncate(own / WEIGHTS, 20000)])
def test_a_file_that_is_saved_again_while_it_is_read_is_refused(folder, edit):
    factor = read_adapter(folder).modules["layers.0.self_attn.q_proj"].down
    assert factor.read().shape == (3, 192)
    edit(folder)
    with pytest.raises(StartError, match="changed while it was being read"):
        factor.read()


def test_the_forms_of_lora_modules(tmp_path, monkeypatch):
    def parsed(line):
        settings = parse_command_line("", shlex.split(line))[0]
        assert settings.enable_lora
        return [(own.name, own.path, own.base_model_name) for own in settings.lora_modules]

    expected = [("a", "x=1,y", None), ("b", "o/z", "m")]
    objects = '{"name": "a", "path": "x=1,y"}', '{"name": "b", "path": "o/z", "base_model_name": "m"}'
    assert parsed(f"m --enable-lora --lora-modules a=x=1,y '{objects[1]}' --max-loras 2") == expected
    assert parsed(f"m --lora-modules=a=x=1,y --lora-modules '{objects[1]}'") == expected
    assert parsed(f"m --lora-modules '[{', '.join(objects)}]'") == expected
    (tmp_path / "s.yaml").write_text("lora-modules:\n  - a=x=1,y\n  - {name: b, path: o/z, base_model_name: m}\n")
    assert parsed(f"m --config {tmp_path}/s.yaml") == expected
    assert resolve({"model": "m", "max_loras": 2}).without_effect == ("--max-loras (without --enable-lora)",)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--lora-modules folder", "NAME=PATH"),
        ("--lora-modules a=", "NAME=PATH"),
        ("""--lora-modules '{"name": "a", "paht": "x"}'""", "NAME=PATH"),
        ("--lora-modules a=x a=y", "a different name each"),
        ("--lora-modules m=x", "the model's own name"),
        ("--lora-modules a=x --no-enable-lora", "needs adapters to be enabled"),
        ("--enable-lora --max-loras 4 --max-cpu-loras 2", "below --max-loras"),
        ("--enable-lora --max-lora-rank 1024", "from 1 to 512"),
    ],
)
def test_mistakes_in_the_flags_are_named(flags, words):
    with pytest.raises(StartError, match=words):
        parse_command_line("", ["m", *shlex.split(flags)])


@pytest.mark.slow
def test_what_peft_really_writes_for_the_refused_kinds(tiny, seeing, tmp_path, adapters):
    kinds = {"use_dora": True, "modules_to_save": ["lm_head"], "init_lora_weights": "olora", "lora_bias": True}
    for key, value in kinds.items():
        with pytest.raises(RequestError, match=key):
            adapters.resolve(LoRARequest(key, 1, write_adapter(tiny, tmp_path / key, **{key: value})))
    sparse = checkpoints.write_sparse(tmp_path / "sparse")
    experts = write_adapter(sparse, tmp_path / "experts", target_parameters=["mlp.experts.down_proj"])
    with pytest.raises(StartError, match="routed experts"):
        LLM(sparse, lora_modules=[f"a={experts}"])
    tower = write_adapter(seeing, tmp_path / "tower", target_modules=linear_layers)
    with pytest.raises(StartError, match=r"(?s)vision tower.*--language-model-only"):
        LLM(seeing, lora_modules=[f"a={tower}"])
    LLM(seeing, lora_modules=[f"a={tower}"], language_model_only=True)


@pytest.mark.slow
def test_a_model_that_runs_through_transformers_is_refused(tmp_path):
    with pytest.raises(StartError, match="runs through transformers takes no adapters"):
        LLM(checkpoints.write_random(tmp_path, "olmo2"), enable_lora=True)
