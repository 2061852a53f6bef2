import asyncio
import json
import signal
import subprocess
import sys

import pytest

from firstlight import LLM, SamplingParams
from firstlight.cli import batch_runner
from firstlight.cli.main import main
from firstlight.config import limits
from firstlight.engine.core import Engine
from support.servers import COMMAND, mock_site, obey_ctrl_c, wait_until

CHAT = [{"role": "user", "content": "Grüß dich"}]


def line(custom_id, url="/v1/completions", **body):
    body = body or {"prompt": "Once", "max_tokens": 2}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


@pytest.fixture
def batch(tiny, tmp_path):
    def run(content, *flags, status=0):
        (tmp_path / "in").write_bytes(content if isinstance(content, bytes) else "\n".join(content).encode())
        files = "-i", str(tmp_path / "in"), "-o", str(tmp_path / "out")
        assert main(["run-batch", *files, "--model", str(tiny), "--max-model-len", "256", *flags]) == status
        return [json.loads(item) for item in (tmp_path / "out").read_bytes().splitlines()]

    return run


def test_each_route_answers_as_the_server_would_and_in_order(batch, tiny, capsys):
    greedy = {"temperature": 0, "max_tokens": 9}
    results = batch(
        [
            line("slow", prompt="Once", temperature=0, max_tokens=200, ignore_eos=True),
            line("chat", "/v1/chat/completions", messages=CHAT, **greedy),
            line("azure", "/chat/completions", messages=CHAT, **greedy).replace('"POST"', "null"),
            line("messages", "/v1/messages", messages=CHAT, **greedy),
            line("responses", "/v1/responses", input=CHAT, temperature=0, max_output_tokens=9),
            line("tokens", "/tokenize", messages=CHAT),
        ]
    )
    assert [item["custom_id"] for item in results] == ["slow", "chat", "azure", "messages", "responses", "tokens"]
    assert {(item["error"], item["response"]["status_code"]) for item in results} == {(None, 200)}
    assert "6/6" in capsys.readouterr().err
    slow, chat, azure, messages, responses, tokens = (item["response"]["body"] for item in results)
    (expected,) = LLM(tiny).chat(CHAT, SamplingParams(**greedy))
    texts = [body["choices"][0]["message"]["content"] for body in (chat, azure)]
    texts += [messages["content"][0]["text"], responses["output"][0]["content"][0]["text"]]
    assert texts == [expected.outputs[0].text] * 4
    assert (tokens["tokens"], slow["usage"]["completion_tokens"]) == (expected.prompt_token_ids, 200)


def test_a_bad_line_fails_alone_with_its_number(batch, monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES", 2000)
    bad = {
        b"[1, 2]": "JSON object",
        b'{"custom_id": "cut': "not valid JSON",
        line("caf\xe9").encode("latin-1"): "not valid JSON",
        b'{"url": "/v1/completions", "body": {}}': "no custom_id",
        b'{"custom_id": "a", "url": "/v1/completions", "body": "Once"}': "body must be",
        line("a").replace("POST", "GET").encode(): "must be POST",
        line("a", "/v1/audio/speech").encode(): "/v1/embeddings",
        line("a", "/v1/load_lora_adapter").encode(): "A batch takes",
        line("a", prompt="Once", model="gpt").encode(): "pass it as --served-model-name",
        line("a", prompt="Once", stream=True).encode(): "stream",
        line("a", prompt=[5] * 300).encode(): "context length",
        line("a", prompt="Once", allowed_token_ids=[2], min_tokens=2).encode(): "No token is allowed",
        line("a", prompt="x" * 5000).encode(): "longer than the limit",
    }
    results = batch(b"".join(item + b"\n\n" + line("good").encode() + b"\n" for item in bad))
    assert [item["response"]["status_code"] for item in results[1::2]] == [200] * len(bad)
    for place, (result, cause) in enumerate(zip(results[::2], bad.values(), strict=True)):
        assert result["error"]["message"].startswith(f"Line {3 * place + 1}: ")
        assert cause in result["error"]["message"]
        assert 400 <= result["response"]["status_code"] < 500


def test_a_broken_line_keeps_its_id_and_repeated_ids_are_reported(batch, caplog, capsys):
    lines = [line("a"), line("nan", prompt=float("nan")), line("a"), line("latin", prompt="caf\xe9"), line("a")]
    results = batch("\n".join(lines).encode("latin-1"))
    outcomes = [(item["custom_id"], item["response"]["status_code"]) for item in results]
    assert outcomes == [("a", 200), ("nan", 400), ("a", 200), ("latin", 400), ("a", 200)]
    assert "repeat an earlier custom_id: 3, 5." in caplog.text + capsys.readouterr().err


@pytest.mark.slow
def test_ctrl_c_leaves_whole_lines_and_says_how_many(tiny, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    source.write_text("\n".join(line(index, prompt="Once", max_tokens=200, ignore_eos=True) for index in range(20_000)))
    command = [*COMMAND, "run-batch", "-i", source, "-o", output, tiny, "--max-num-seqs", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=obey_ctrl_c) as process:
        wait_until(lambda: output.exists() and output.stat().st_size)
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=120)[1]
    ids = [json.loads(item)["custom_id"] for item in output.read_bytes().splitlines()]
    assert (process.returncode, ids, "Traceback" in said) == (130, list(range(len(ids))), False)
    assert f"the first {len(ids)} of 20000 requests" in said


@pytest.mark.parametrize(
    ("encoding", "ending"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r"), ("utf-8", " \n\n\ufeff")]
)
def test_files_as_people_save_them(batch, encoding, ending):
    ids = ["été", "one\u2028line"]
    results = batch("".join(line(item) + ending for item in ids).encode(encoding))
    assert [(item["custom_id"], item["error"]) for item in results] == [(item, None) for item in ids]


def test_only_a_window_of_lines_is_open_and_none_meets_a_full_queue(batch, tmp_path, monkeypatch):
    running, seen, answer = [], [], batch_runner.answer

    async def watched(service, handler, body, request_id):
        running.append(request_id)
        seen.append((len(running), (tmp_path / "out").read_bytes().count(b"\n")))
        await asyncio.sleep(0.2 if len(seen) == 1 else 0)
        reply = await answer(service, handler, body, request_id)
        running.remove(request_id)
        return reply

    monkeypatch.setattr(batch_runner, "answer", watched)
    results = batch([line(index) for index in range(120)], "--max-inflight", "3", "--max-num-queued-reqs", "1")
    assert [(item["custom_id"], item["error"]) for item in results] == [(index, None) for index in range(120)]
    assert (len(seen), max(count for count, _ in seen)) == (120, 3)
    assert all(place - written < 3 * batch_runner.WAITING_LINES for place, (_, written) in enumerate(seen))


def test_a_dead_engine_ends_the_run(batch, monkeypatch, capsys):
    monkeypatch.setattr(Engine, "step", lambda _: 1 / 0)
    assert batch([line("a")] * 3, status=1) == []
    assert "The engine stopped. division by zero" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-i missing -o new", "missing cannot be read"),
        ("-i . -o new", "Is a directory"),
        ("-i in -o nowhere/new", "nowhere/new cannot be written"),
        ("-i in -o link", "is the input file"),
        ("-i in -o ./in", "is the input file"),
        ("-i in -o http://127.0.0.1/out", "uploads nothing"),
        ("-i array -o new", "one JSON object on each line"),
        ("-i packed -o new", "is a JSON array"),
        ("-i old -o new", "not a batch file. Line 1 is not a whole JSON object: 'earlier results'"),
        ("-i bodies -o new", "Line 2 has no custom_id, url or body"),
        ("-i http://[ -o new", "cannot be read"),
        ("-i in", "-o (--output-file) is missing"),
        ("-i in -o old", "model-not-found"),
        ("--input_file=in --output-file new", "model-not-found"),
    ],
)
def test_a_refusal_comes_before_the_model_and_changes_no_file(tmp_path, monkeypatch, capsys, flags, cause):
    monkeypatch.chdir(tmp_path)
    contents = {"in": line("a"), "old": "earlier results", "array": f"[\n{line('a')},\n{line('b')}\n]"}
    contents |= {"packed": f"[{line('a')},\n{line('b')}\n]", "bodies": '\n{"prompt": "Once"}'}
    for name, content in contents.items():
        (tmp_path / name).write_text(content)
    (tmp_path / "link").hardlink_to(tmp_path / "in")
    assert main(["run-batch", *flags.split(), "--model", "./no-model"]) != 0
    assert cause in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == contents | {"link": line("a")}


def test_the_input_may_be_downloaded_and_an_old_output_is_replaced(batch, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "out").write_text("earlier results\n" * 100)
    with mock_site(lambda _: (200, {}, line("far").encode())) as (url, _):
        assert [item["custom_id"] for item in batch([], "-i", f"{url}/in.jsonl")] == ["far"]
    with mock_site(lambda _: (200, {"Content-Length": 999}, line("cut").encode())) as (url, _):
        assert [item["custom_id"] for item in batch([], "-i", f"{url}/in.jsonl", status=2)] == ["far"]
    assert batch([]) == []


def test_the_module_works_in_a_pipeline(tiny):
    command = [sys.executable, "-m", "firstlight.entrypoints.openai.run_batch", "-i", "-", "-o", "-", "--model", tiny]
    result = subprocess.run(command, input=line("piped"), capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)["response"]["body"]["usage"]["completion_tokens"] == 2
