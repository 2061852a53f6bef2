"""Finding a GGUF model, and the ways in which its files arrive broken."""

import json
import struct

import gguf
import numpy as np
import pytest

from firstlight import LLM, SamplingParams, StartError
from firstlight.checkpoint.gguf import choice
from firstlight.config.resolve import resolve
from firstlight.frontend.text_kit import load_text_kit
from firstlight.models.model import Model
from firstlight.startup.source import Finder
from support.gguf_files import random_rows, write_file, write_gguf
from support.servers import run

FILES = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K.gguf", "m-IQ4_XS.gguf", "m.q8_0.gguf", "m-F16.gguf"]
FILES += ["BF16/m-BF16-00001-of-00002.gguf", "BF16/m-BF16-00002-of-00002.gguf", "mmproj-F16.gguf", "imatrix.gguf"]


@pytest.fixture(scope="module")
def file(tiny, tmp_path_factory):
    sampling = {"general.sampling.temp": 0.7, "general.sampling.top_k": 20}
    return write_gguf(tiny, tmp_path_factory.mktemp("gguf"), "qwen3", metadata=sampling)[0]


@pytest.fixture
def parts(tiny, tmp_path):
    return sorted(write_gguf(tiny, tmp_path, "qwen3", split_max_tensors=15)[0].parent.iterdir())


def tokens(model, **settings):
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    return LLM(model, **settings).generate("Hello", params, use_tqdm=False)[0].outputs[0].token_ids


def opened(model, **flags):
    settings = resolve({"model": str(model)} | flags)
    finder = Finder(settings)
    source = finder.with_weights()
    return load_text_kit(settings, source, finder.tokenizer_path(), Model(source).network.vocabulary)


def test_a_file_its_folder_and_its_parts_are_one_model(file, parts, tmp_path):
    (tmp_path / "sha256-0a1b").symlink_to(file)
    assert len(parts) == 3
    others = [file.parent, f"{file.parent}:model", parts[0], parts[2], parts[0].parent, tmp_path / "sha256-0a1b"]
    assert [tokens(model) for model in others] == [tokens(file, quantization="gguf", load_format="gguf")] * 6


def test_the_file_gives_the_template_the_ends_and_the_sampling(file, smol):
    kit = opened(file)
    assert (kit.defaults, kit.end_tokens) == ({"temperature": 0.7, "top_k": 20}, [2, 0])
    assert kit.template.render([{"role": "user", "content": "Hi"}]).startswith("<|im_start|>user\nHi")
    assert opened(file, tokenizer=str(smol)).tokenizer.size == 49152


@pytest.mark.parametrize(
    ("tag", "index"),
    [("Q4_K_M", 0), ("ud-q4_k_m", 1), ("Q4_K", 2), ("IQ4_XS", 3), ("Q8_0", 4), ("F16", 5), ("BF16", 6), (FILES[7], 6)],
)
def test_a_tag_picks_its_file(tag, index):
    assert choice.choose("a/b", FILES, tag, dict) == FILES[index]


@pytest.mark.parametrize(("room", "best"), [(99, "q8_0"), (6, "Q4_K_M"), (1, "IQ4_XS")])
def test_several_files_are_listed_with_the_one_that_fits(monkeypatch, room, best):
    monkeypatch.setattr(choice, "available_memory", lambda: (room << 30, ""))
    sizes = dict(zip(FILES, np.array([4, 5, 3, 2, 8, 16, 8, 8, 1, 1]) << 30, strict=True))
    with pytest.raises(StartError, match=rf"(?s)7 GGUF models: IQ4_XS .2.00 GiB.*BF16 .16.00 GiB.*a/b:{best},"):
        choice.choose("a/b", FILES, None, lambda: sizes)
    with pytest.raises(StartError, match=r"no GGUF file for Q3_K\. It has: IQ4_XS"):
        choice.choose("a/b", FILES, "Q3_K", lambda: sizes)


def patched(content, marker, distance, code, value):
    at = content.index(marker) + len(marker) + distance
    return content[:at] + struct.pack(code, value) + content[at + struct.calcsize(code) :]


DAMAGE = {
    "cut short: it has": lambda content: content[:-1000],
    "end inside the header": lambda content: content[:2000],
    "is empty": lambda _: b"",
    "Git LFS pointer": lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "web page": lambda _: b"<!DOCTYPE html><html>Sign in</html>",
    "not a GGUF file": lambda content: content[1:],
    "big-endian": lambda content: patched(content, b"GGUF", 0, ">I", 3),
    "tensors, and the limit": lambda content: patched(content, b"GGUF", 4, "<Q", 2**60),
    "keys, and the limit": lambda content: patched(content, b"GGUF", 12, "<Q", 2**40),
    "claims over": lambda content: patched(content, b"GGUF", 20, "<Q", 2**63),
    "list items": lambda content: patched(content, b"ggml.tokens", 8, "<Q", 2**35),
    "number 141, perhaps from a fork": lambda content: patched(content, b"token_embd.weight", 20, "<I", 141),
    "architecture 'rwkv9'": lambda content: content.replace(b"qwen3", b"rwkv9"),
    "block_count = 2000000000": lambda content: patched(content, b"block_count", 4, "<i", 2 * 10**9),
    "no tensor blk.3.attn_norm": lambda content: patched(content, b"block_count", 4, "<i", 4),
    "the metadata implies": lambda content: patched(content, b"feed_forward_length", 4, "<i", 64),
    "pre-tokenizer 'new-2'(?s:.*)--tokenizer": lambda content: content.replace(b"gpt-2", b"new-2"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_broken_file_gets_its_cause_and_a_fix(file, tmp_path, message):
    (tmp_path / "model.gguf").write_bytes(DAMAGE[message](file.read_bytes()))
    with pytest.raises(StartError, match=message) as refusal:
        opened(tmp_path / "model.gguf")
    assert refusal.value.fixes


def test_a_missing_or_renamed_part(parts):
    parts[1].unlink()
    with pytest.raises(StartError, match=f"lacks 1 of this model's 3 parts: {parts[1].name}"):
        opened(parts[0])
    with pytest.raises(StartError, match="one of 3 parts"):
        opened(parts[0].rename(parts[0].with_name("model.gguf")))


@pytest.mark.parametrize(("architecture", "kind"), [("clip", "mmproj"), ("llama", "adapter")])
def test_a_file_that_is_not_a_model(file, tmp_path, architecture, kind):
    other = write_file(tmp_path / "other.gguf", architecture, {"general.type": kind}, {})
    with pytest.raises(StartError, match=f"is an {kind}"):
        opened(other)
    with pytest.raises(StartError, match=r"--mmproj .* cannot be used"):
        opened(file, mmproj=str(other))


def test_plan_counts_a_widened_type_and_says_so(file, tmp_path):
    reader, kind = gguf.GGUFReader(file), gguf.GGMLQuantizationType.IQ2_XS
    fields = {name: field.contents() for name, field in reader.fields.items() if name.startswith(("qwen3", "token"))}
    tensors = {item.name: (item.data, item.tensor_type) for item in reader.tensors}
    for name in [name for name in tensors if "ffn_" in name and "norm" not in name]:
        rows = random_rows(np.random.default_rng(0), kind, 192, 256)
        tensors[name] = (
            (rows, kind) if "down" in name else (np.zeros((256, 192), np.float32), gguf.GGMLQuantizationType.F32)
        )
    write_file(tmp_path / "iq.gguf", "qwen3", fields | {"qwen3.feed_forward_length": 256}, tensors)
    notices = json.loads(run("plan", str(tmp_path / "iq.gguf"), "--json").stdout)["notices"]
    assert "IQ2_XS weights keep their values, but are widened: they take 24 KiB more." in notices


def test_random_damage_to_the_header_never_gives_a_traceback(file, tmp_path):
    content, random, refused = file.read_bytes(), np.random.default_rng(0), 0
    end = gguf.GGUFReader(file).data_offset
    for number in range(300):
        damaged = bytearray(content[:end])
        for at in random.integers(0, 900 if number % 2 else end, 2):
            damaged[at] = random.choice([0, 1, 9, 255, random.integers(256)])
        (path := tmp_path / f"{number}.gguf").write_bytes(damaged + content[end:])
        try:
            opened(path)
        except StartError:
            refused += 1
        path.unlink()
    assert 100 < refused < 300
