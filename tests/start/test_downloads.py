"""Models from a mirror, from ModelScope and from the cache, against loopback stand-ins for both sites."""

import hashlib
import json
import os
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from support import encoders
from support.gguf_files import write_gguf
from support.servers import mock_site, run, serving

COMMIT = "1" * 40


@pytest.fixture
def files(tiny):
    return {path.name: path.read_bytes() for path in tiny.iterdir()}


def environment(tmp_path, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "MODELSCOPE_"))}
    homes = {"HF_HOME": str(tmp_path / "hf"), "MODELSCOPE_CACHE": str(tmp_path / "ms"), "HOME": str(tmp_path)}
    return inherited | homes | {"HF_HUB_DISABLE_XET": "1", "NO_PROXY": "127.0.0.1"} | variables


def mirror(files):
    def answer(url):
        path = urlsplit(url).path
        if "/absent" in path or "/gated/resolve" in path:
            return (
                (404, {"X-Error-Code": "RepoNotFound"}, b"")
                if "/absent" in path
                else (403, {"X-Error-Code": "GatedRepo"}, b"")
            )
        if f"/tree/{COMMIT}" in path:  # some mirrors list a branch, and no commit
            return 404, {}, b""
        if "/tree/" in path:
            listing = [{"type": "file", "path": name, "size": len(body), "oid": COMMIT} for name, body in files.items()]
            return 200, {}, json.dumps(listing).encode()
        if path.startswith("/api/"):
            return (
                200,
                {},
                json.dumps({"id": "a/b", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}).encode(),
            )
        body = files[unquote(path).split("/", 5)[5]]
        return 200, {"ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": COMMIT}, body

    return mock_site(answer)


def answers(server):
    return server.post("/v1/completions", {"model": "owner/tiny", "prompt": "a"}).status_code == 200


def test_a_mirror_and_then_the_cache(files, tmp_path):
    with mirror(files) as (url, asked):
        variables = environment(tmp_path, HF_ENDPOINT=url)
        refused = run("serve", "owner/tiny", "--port", "0", "--max-model-len", "9999", env=variables)
        assert "error[max-model-len-too-large]" in refused.stderr
        assert not any(path.endswith(".safetensors") for path in asked)
        refused = run("serve", "owner/tiny", "--port", "0", env=variables | {"HF_HUB_OFFLINE": "1"})
        assert "is not whole in the cache" in refused.stderr
        with serving("owner/tiny", env=variables) as server:
            assert answers(server)
        asked.clear()
        with serving("owner/tiny", env=variables | {"HF_HUB_OFFLINE": "1"}) as server:
            assert answers(server)
        assert not asked
    with (
        mock_site(lambda _: (503, {}, b"")) as (url, _),
        serving("owner/tiny", env=variables | {"HF_ENDPOINT": url}) as server,
    ):
        assert server.log.count("the cached copy") == 1


@pytest.mark.slow
@pytest.mark.parametrize("trusts", [False, True])
def test_which_small_files_are_downloaded(files, tmp_path, trusts):
    needed = {"additional_chat_templates/tool_use.jinja", "tekken.json", "tiktoken.model", "encoding/encoding_a.py"}
    code = {"modeling_own.py", "tokenizer.model", "merges.txt"}
    unrelated = {"original/config.json", "onnx/model.safetensors", "inference/model.py", "consolidated.safetensors"}
    with mirror(files | dict.fromkeys(needed | code | unrelated, b"{}")) as (url, _):
        flags = ["--trust-remote-code"] * trusts
        assert run("plan", "owner/tiny", *flags, env=environment(tmp_path, HF_ENDPOINT=url)).returncode == 0
    (folder,) = (tmp_path / "hf").rglob(f"snapshots/{COMMIT}")
    fetched = {str(path.relative_to(folder)) for path in folder.rglob("*.*")}
    assert fetched - files.keys() == needed | (code if trusts else set())


@pytest.mark.slow
def test_an_embedding_model_of_another_kind_is_refused_before_its_weights_are_fetched(files, tmp_path):
    with mirror(files | {"modules.json": b'[{"type": "sentence_transformers.SpladePooling"}]'}) as (url, asked):
        result = run("serve", "owner/tiny", "--port", "0", env=environment(tmp_path, HF_ENDPOINT=url))
    assert "modules.json has the steps SpladePooling" in result.stderr
    assert not any(path.endswith(".safetensors") for path in asked)


@pytest.mark.slow
def test_an_embedding_models_subfolders_are_fetched_and_then_cached(tmp_path):
    folder = encoders.write_encoder(tmp_path / "model", "bert")
    encoders.write_modules(folder, {"pooling_mode": "max"}, dense=[(40, "Tanh")])
    files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    with mirror(files | {"onnx/config.json": b"{}", "onnx/model.safetensors": b"0"}) as (url, asked):
        for more in ({}, {"HF_HUB_OFFLINE": "1"}):
            with serving("owner/tiny", env=environment(tmp_path, HF_ENDPOINT=url, **more)) as server:
                assert "max pooling, 40 dimensions" in server.log
    assert not any("onnx" in path for path in asked)


@pytest.mark.slow
def test_a_gguf_tag_downloads_only_its_files(tiny, tmp_path):
    parts = write_gguf(tiny, tmp_path, "qwen3", split_max_tensors=20)[0].parent.iterdir()
    files = {f"Q4_K_M/{part.name.replace('model', 'tiny-Q4_K_M')}": part.read_bytes() for part in parts}
    with mirror(files | {"tiny-Q8_0.gguf": b"unused", "config.json": b"{}"}) as (url, asked):
        variables = environment(tmp_path, HF_ENDPOINT=url)
        assert "2 GGUF models: Q8_0 (6 bytes), Q4_K_M" in run("plan", "owner/tiny", env=variables).stderr
        assert "GGUF" in run("plan", "owner/tiny:Q4_K_M", env=variables).stdout
        assert not list((tmp_path / "hf").rglob("*.gguf"))
        for offline in "01":
            flags = "--served-model-name", "owner/tiny"
            with serving("owner/tiny:q4_k_m", *flags, env=variables | {"HF_HUB_OFFLINE": offline}) as server:
                assert answers(server)
        assert not any("Q8_0" in path for path in asked)


@pytest.mark.parametrize(
    ("model", "offline", "cause"),
    [("owner/absent", "0", "model-not-found"), ("owner/gated", "0", "hub-access"), ("owner/tiny", "1", "hub-access")],
)
def test_what_cannot_be_downloaded(files, tmp_path, model, offline, cause):
    with mirror(files) as (url, _):
        result = run("serve", model, "--port", "0", env=environment(tmp_path, HF_ENDPOINT=url, HF_HUB_OFFLINE=offline))
    assert f"error[{cause}]: {model} " in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("kept", "missing"), [("", "config.json"), (".json", "safetensors")])
def test_a_repository_that_lacks_the_model(files, tmp_path, kept, missing):
    some = {name: body for name, body in files.items() if kept and name.endswith(kept)}
    with mirror(some | {"README.md": b"Soon."}) as (url, _):
        result = run("serve", "owner/tiny", "--port", "0", env=environment(tmp_path, HF_ENDPOINT=url))
    assert "error[model-not-found]" in result.stderr
    assert missing in result.stderr


def test_modelscope(files, tmp_path):
    def answer(url):
        if name := parse_qs(urlsplit(url).query).get("FilePath"):
            return 200, {}, files[name[0]]
        listing = [
            {"Path": name, "Type": "blob", "Size": len(body), "Sha256": hashlib.sha256(body).hexdigest()}
            for name, body in files.items()
        ]
        return 200, {"Content-Type": "application/json"}, json.dumps({"Code": 200, "Data": {"Files": listing}}).encode()

    with mock_site(answer) as (url, _):
        variables = environment(tmp_path, VLLM_USE_MODELSCOPE="True", MODELSCOPE_ENDPOINT=url)
        with serving("owner/tiny", env=variables) as server:
            assert answers(server)
