"""Checkpoints that are saved in unusual ways; and that `plan` refuses as `serve` does."""

import socket

import pytest

from firstlight import LLM, SamplingParams
from firstlight.checkpoint.config import Config
from firstlight.checkpoint.files import read_json
from firstlight.cli.main import main
from firstlight.models.layers.builder import Builder
from firstlight.models.model import Model, Source
from support import checkpoints, configs
from support.accuracy import Judge, random_prompts

HEAD, TABLE = "lm_head.weight", "model.embed_tokens.weight"


@pytest.fixture
def command(capsys, monkeypatch):
    """A command's status and output. `serve` keeps this process's limits and allocator as they are."""
    for name in ("share_arenas", "_allow_many_connections"):
        monkeypatch.setattr(f"firstlight.cli.serve.{name}", lambda: None)
    monkeypatch.setattr("firstlight.server.serve.serve", lambda *_: pytest.fail("it started"))

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        return status, printed.err if status else printed.out

    return run


def head_of(folder):
    """The output layer's weights, and the notices."""
    source = Source(folder, Config(read_json(folder / "config.json")))
    model, builder = Model(source), Builder(source.weights(None))
    model.network.build(builder)
    return builder.program.ops[-2].projection.matrices[0].dequantize().tolist(), model.notices


@pytest.mark.parametrize("stored", ["equal", "wider", "one number differs", "absent", "alone"])
def test_a_head_is_tied_only_if_it_is_absent_or_equal(tiny, tmp_path, monkeypatch, stored):
    monkeypatch.setattr("firstlight.checkpoint.comparing.CHUNK", 5000)
    tensors = checkpoints.read_tensors(tiny)
    expected = tensors[HEAD] = tensors[TABLE].float() if stored == "wider" else tensors[TABLE].clone()
    expected[-1, -1] += stored == "one number differs"
    tensors.pop({"absent": HEAD, "alone": TABLE}.get(stored), None)
    head, notices = head_of(checkpoints.rewrite(tiny, tmp_path / "tied", tensors, tie_word_embeddings=True))
    assert head == expected.float().tolist()
    assert ["has a different one" in notice for notice in notices] == [True] * (stored == "one number differs")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek v4", "nemotron-h"])
def test_a_stored_head_is_used_in_families_with_other_names(family, name, tmp_path):
    tied = checkpoints.copy(family(name), tmp_path / "tied")
    checkpoints.edit_json(tied / "config.json", tie_word_embeddings=True)
    head, notices = head_of(tied)
    assert head == head_of(family(name))[0]
    assert any("has a different one" in notice for notice in notices)


@pytest.mark.slow
def test_a_stored_head_gives_transformers_tokens(tiny_copy):
    checkpoints.edit_json(tiny_copy / "config.json", tie_word_embeddings=True)
    Judge(tiny_copy).check(LLM(tiny_copy), random_prompts([20]))


@pytest.mark.slow
@pytest.mark.parametrize("fixture", ["tiny", "seeing"])
def test_a_model_that_was_saved_without_its_output_layer(request, tmp_path, fixture):
    from transformers import AutoModel

    source = request.getfixturevalue(fixture)
    tensors = {name: tensor for name, tensor in checkpoints.read_tensors(source).items() if name != HEAD}
    tied = checkpoints.rewrite(source, tmp_path / "tied", tensors, tie_word_embeddings=True)
    AutoModel.from_pretrained(tied).save_pretrained(tmp_path / "base")
    bare = checkpoints.read_tensors(tmp_path / "base")
    assert not any(name.startswith("model.") for name in bare)
    params = SamplingParams(temperature=0, ignore_eos=True)
    found, expected = (
        LLM(folder).generate("abc", params, use_tqdm=False)[0].outputs[0].token_ids
        for folder in (checkpoints.rewrite(tied, tmp_path / "bare", bare), tied)
    )
    assert found == expected


WRONG_FLAGS = [
    "--chat-template absent.jinja",
    "--chat-template {%",
    "--tokenizer /absent/tokenizer",
    "--generation-config /absent/folder",
    "--override-generation-config.temperature -1",
    "--override-generation-config.beams 2",
    "--chat-template {{messages}} --tool-call-parser unheard_of",
    "--ssl-keyfile key.pem",
    "--root-path /é",
]


@pytest.mark.parametrize("flags", WRONG_FLAGS)
def test_plan_refuses_the_flags_that_serve_refuses(command, tiny, tmp_path, flags):
    refusal = command("serve", tiny, "--port", "0", *flags.split())
    assert refusal[0]
    assert command("plan", tiny, *flags.split()) == refusal
    assert (
        command("plan", configs.write_config(tmp_path, configs.QWEN3_06B), "--gpus", "H100", *flags.split()) == refusal
    )


@pytest.mark.parametrize(
    ("written", "removed", "words"),
    [
        ({}, "tokenizer.json", "holds no tokenizer.json"),
        ({"tokenizer.json": "{}"}, None, "not a valid tokenizer"),
        ({"chat_template.jinja": "{% if"}, None, "does not parse"),
        ({"generation_config.json": '{"top_p": 7}'}, None, "sampling default is wrong"),
        ({"pytorch_model.bin": "x"}, "model.safetensors", "reads only safetensors"),
        ({"consolidated.safetensors": "x"}, "model.safetensors", "Mistral's or Meta's own"),
        ({"params.json": "{}"}, "config.json", "has params.json"),
    ],
)
def test_plan_refuses_the_files_that_serve_refuses(command, tiny_copy, written, removed, words):
    for name, content in written.items():
        (tiny_copy / name).write_text(content)
    if removed:
        (tiny_copy / removed).unlink()
    refusal = command("serve", tiny_copy, "--port", "0")
    assert words in refusal[1]
    assert command("plan", tiny_copy) == refusal


def test_plan_refuses_a_port_that_is_taken(command, tiny):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        assert "error[port-in-use]" in command("plan", tiny, "--port", port)[1]
        assert command("plan", tiny, "--port", port, "--gpus", "H100")[0] == 0


def test_plan_refuses_to_split_scattered_groups_without_seeing_them(command, tmp_path):
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True}
    folder = configs.write_config(tmp_path, configs.QWEN3_06B | {"quantization_config": gptq})
    assert "desc_act" in command("plan", folder, "--gpus", "2xH100", "-tp", "2")[1]
    assert "pass -tp 1 -pp 2." in command("plan", folder, "--gpus", "2xH100")[1]


@pytest.mark.parametrize(
    ("shape", "flags"),
    [((4, 3584, 512, 28, 4), "-tp 4 -pp 4"), ((4, 64, 512, 32, 8), "-tp 16"), ((3, 64, 512, 3, 3), "-tp 3 -pp 3")],
)
def test_plan_finds_a_split_that_works(command, tmp_path, shape, flags):
    folder = configs.write_config(tmp_path, configs.QWEN3 | configs.shape(*shape))
    output = command("plan", folder, "--gpus", "16xH200")[1]
    assert f"To serve it so, pass {flags}." in output
    assert "the tokenizer and its chat template were not checked" in output


def test_a_config_from_another_folder(command, tiny, tiny_copy):
    (tiny_copy / "config.json").unlink()
    assert command("plan", tiny_copy, "--gpus", "H100", "--hf-config-path", tiny)[0] == 0
