import io
import json
import os
import pty
import select
import signal
import socket
import subprocess
from unittest import mock

import psutil
import pytest

from firstlight import LLM, LoRARequest, SamplingParams
from firstlight.cli import terminal
from firstlight.cli.main import main
from firstlight.config.chatting import STEADY, chat_defaults
from firstlight.config.resolve import resolve
from firstlight.console import inert
from firstlight.frontend.intake import Intake
from support.adapters import write_adapter
from support.scripted import scripted, scripted_engine
from support.servers import COMMAND, mock_site, obey_ctrl_c, wait_until

SETTINGS = {"max_model_len": 256, "reasoning_parser": "qwen3"}


@pytest.fixture(scope="module", autouse=True)
def no_penalty():
    """A penalty would take the place of the script."""
    with mock.patch.dict(STEADY, repetition_penalty=1.0):
        yield


@pytest.fixture(scope="module")
def server(tiny):
    with scripted(tiny, api_key="key", **SETTINGS) as server:
        yield server


@pytest.fixture(scope="module")
def loaded(tiny):
    with scripted_engine(tiny, **SETTINGS) as loaded:
        yield loaded


@pytest.fixture(params=["server", "loaded"])
def talk(request, monkeypatch, capsys):
    """Runs a command against a model that says `reply`. Gives its status, its two outputs and the model's requests."""
    model = request.getfixturevalue(request.param)
    monkeypatch.setattr("firstlight.startup.start.start", lambda _: model.started)

    def run(*arguments, typed="", reply="Fine."):
        asked, build = [], Intake.request
        model.say(reply)
        monkeypatch.setattr("sys.stdin", io.StringIO(typed) if isinstance(typed, str) else typed)
        capsys.readouterr()
        with mock.patch.object(Intake, "request", lambda *given: asked.append(build(*given)) or asked[-1]):
            status = main([*arguments, *(["--url", f"{model.url}/v1", "--api-key", "key"] if model.url else ["m"])])
        wait_until(lambda: not model.engine.busy)
        return status, *capsys.readouterr(), asked

    return run


def test_commands_steer_the_conversation(talk):
    typed = 'one\n\n/help\n/nonsense\ntwo\n/clear\n/system Be shy.\n"""three\n  lines"""\n/etc/hosts is?\n/bye\nfour\n'
    status, out, err, asked = talk("chat", "--system-prompt", "Be bold.", typed=typed)
    assert (status, out) == (0, "Fine.\n" * 4)
    words = ["Be bold.", "Be shy.", "one", "two", "Fine.", "three\n  lines", "/etc/hosts"]
    assert [[word for word in words if word in item.prompt.text] for item in asked] == [
        ["Be bold.", "one"],
        ["Be bold.", "one", "two", "Fine."],
        ["Be shy.", "three\n  lines"],
        ["Be shy.", "Fine.", "three\n  lines", "/etc/hosts"],
    ]
    assert "Forget the conversation" in err
    assert "no command /nonsense" in err


def test_a_command_is_never_sent_to_the_model_unless_it_is_quoted(talk):
    asked = talk("chat", typed='one\n/Clear all\n"""/bye"""\n/help me\n/exit now\ntwo\n')[3]
    assert [("one" in item.prompt.text, "/bye" in item.prompt.text) for item in asked] == [(True, False), (False, True)]


def test_ctrl_c_or_a_stray_byte_drops_only_the_message_being_typed(talk):
    keyboard = mock.Mock(spec=["readline", "isatty"])
    keyboard.readline.side_effect = ['"""half\n', KeyboardInterrupt, "caf\udce9\n", "whole\n", ""]
    status, _, err, (asked,) = talk("chat", typed=keyboard)
    assert (status, "half" in asked.prompt.text, "whole" in asked.prompt.text) == (0, False, True)
    assert "not UTF-8" in err


@pytest.mark.slow
@pytest.mark.parametrize(("keys", "status"), [(["Ctrl-D"], 0), (["Ctrl-C", "Ctrl-C"], 130)])
def test_a_real_terminal_prompts_and_leaves(server, keys, status):
    def shown_until(prompt):
        shown = b""
        while not shown.endswith(prompt):
            assert select.select([keyboard], [], [], 120)[0], shown
            shown += os.read(keyboard, 4096)
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING)  # for the next key
        return shown

    server.say("Fine.")
    keyboard, screen = pty.openpty()
    command = [*COMMAND, "chat", "--url", server.url, "--api-key", "key"]
    process = subprocess.Popen(command, stdin=screen, stdout=screen, stderr=screen, preexec_fn=obey_ctrl_c)
    try:
        shown_until(b"> ")
        os.write(keyboard, b'"""one\n')
        shown_until(b"... ")
        os.write(keyboard, b'two"""\n')
        assert b"Fine." in shown_until(b"> ")
        for place, key in enumerate(keys):
            if place:
                assert b"To leave" in shown_until(b"> ")
            os.write(keyboard, b"\x04") if key == "Ctrl-D" else process.send_signal(signal.SIGINT)
        assert process.wait(120) == status
    finally:
        process.kill()
        os.close(keyboard)
        os.close(screen)


def test_a_pipe_that_is_not_utf8_is_refused(talk):
    status, _, err, asked = talk("chat", typed="one\ntwo\n".encode("utf-16").decode(errors="surrogateescape"))
    assert (status, asked, "not UTF-8" in err) == (1, [], True)


def test_a_character_that_the_locale_lacks_is_spelled_out(talk, monkeypatch):
    monkeypatch.setattr("sys.stdout", screen := io.TextIOWrapper(io.BytesIO(), "latin-1"))
    assert (talk("chat", "-q", "Hi", reply="é 你")[0], screen.buffer.getvalue()) == (0, b"\xe9 \\u4f60\n")


@pytest.mark.slow
def test_a_loaded_model_answers_with_its_adapter(tiny, tmp_path, capsys):
    request = LoRARequest("mine", 1, write_adapter(tiny, tmp_path / "adapter", strength=3))
    llm, params = LLM(tiny, enable_lora=True), SamplingParams(temperature=0)
    tuned, plain = (llm.generate("Once", params, lora_request=item)[0].outputs[0].text for item in (request, None))
    assert tuned != plain
    command = ["complete", str(tiny), "--lora-modules", f"mine={request.path}", "-q", "Once", "--temperature", "0"]
    for flags, text in (([], tuned), (["--model-name", str(tiny)], plain)):
        assert (main([*command, *flags]), capsys.readouterr().out) == (0, f"{inert(text)}\n")


def test_reasoning_is_shown_apart_and_not_sent_back(talk):
    _, out, err, asked = talk("chat", typed="one\ntwo\n", reply="<think>Hmm.</think>Yes.")
    assert (out, "[reasoning] Hmm." in err, "Hmm." in asked[1].prompt.text) == ("Yes.\nYes.\n", True, False)


def test_a_models_control_characters_are_spelled_out(talk):
    _, out, err, _ = talk("chat", "-q", "Hi", reply="<think>\x1b[2J</think>a\x1b]0;b\x07\r\n\tc\x9b")
    assert (out, "\\x1b[2J" in err) == ("a\\x1b]0;b\\x07\n\tc\\x9b\n", True)


def test_a_conversation_may_outgrow_the_context(talk):
    typed = "".join(f"message {index}\n" for index in range(14)) + "long " * 400 + "\nlast\n"
    status, out, err, asked = talk("chat", "--system-prompt", "Be bold.", typed=typed)
    assert (status, out.count("\n")) == (1, 15)
    assert ("oldest" in err, err.count("error: ")) == (True, 1)
    assert [word in asked[-1].prompt.text for word in ("Be bold.", "message 0", "long")] == [True, False, False]


def test_ctrl_c_ends_only_the_reply(talk, monkeypatch):
    def interrupting(text):
        if "Z" in text and not interrupts:
            interrupts.append(text)
            raise KeyboardInterrupt
        return text

    interrupts = []
    monkeypatch.setattr(terminal, "inert", interrupting)
    status, out, err, _ = talk("chat", typed="one\ntwo\n", reply="Up to Z and on.")
    assert (status, out.count("and on."), "[stopped]" in err) == (0, 1, True)


def test_a_chat_samples_steadily_unless_told_otherwise(talk):
    ((usual,), (told,)) = (talk("chat", "-q", "Hi", *flags)[3] for flags in ([], ["--temperature", "0"]))
    assert {name: getattr(usual.params, name) for name in STEADY} == STEADY
    assert told.params.temperature == 0
    assert chat_defaults({"temperature": 1.2}, resolve({"model": "m"})) == {"temperature": 1.2}
    assert chat_defaults({}, resolve({"model": "m", "generation_config": "vllm"})) == {}


def test_complete_takes_the_text_exactly_as_given(talk):
    text = "-“So” it\u00a0goes "
    status, out, err, (asked,) = talk("complete", "-q", text, "--max-tokens", "3", "--stats", reply=[70] * 9)
    assert (status, asked.prompt.text, asked.max_tokens, len(set(out))) == (0, text, 3, 2)
    assert ("length limit" in err, "3 tokens in" in err) == (True, True)
    assert [item.prompt.text for item in talk("complete", typed=" a \r\n\n/bye\n")[3]] == [" a ", "/bye"]


def test_q_beside_a_model_is_still_quantization(loaded, monkeypatch):
    start = mock.Mock(return_value=loaded.started)
    monkeypatch.setattr("firstlight.startup.start.start", start)
    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    assert main(["chat", "m", "-q", "fp8"]) == 0
    assert start.call_args.args[0].quantization == "fp8"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "wants an API key"),
        ("--api-key wrong", "refused the API key"),
        ("--api-key key --model-name other", "This server has: m"),
        ("--api-key key --max-model-len 5", "--max-model-len is for a model that is loaded here"),
        ("--api-key key --temperature hot", "--temperature must be a number"),
        ("--api-key key some-model --model-name other", "neither the MODEL to load"),
        ("--url http://me:secret@127.0.0.1", "pass the key with --api-key"),
        ("--url file:///tmp", "no http or https address"),
    ],
)
def test_mistakes_name_their_cause(server, monkeypatch, capsys, flags, cause):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setattr(terminal, "USUAL_URL", server.url)
    assert main(["chat", "-q", "Hi", *flags.split()]) != 0
    assert cause in capsys.readouterr().err


def test_a_wrong_model_name_is_refused_before_the_first_message(server, capsys):
    assert main(["chat", "--url", f"{server.url}/v1/models", "--api-key", "key", "other"]) == 1
    assert "The model 'other' does not exist. This server has: m." in capsys.readouterr().err


def test_a_server_that_is_down(capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert main(["complete", "--url", f"127.0.0.1:{unused.getsockname()[1]}"]) == 1
    assert "No server answers" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("ending", "cause"),
    [("", "broke off"), ('data: {"error": {"message": "Fire."}}', "Fire."), ("data: {", "broke off")],
)
def test_another_server_gets_only_standard_fields_and_its_failures_show(capsys, ending, cause):
    def answer(path, body=None):
        sent.append(json.loads(body or "{}"))
        chunk = {"choices": [{"delta": {"content": "Half"}}]}
        return 200, {}, (f"data: {json.dumps(chunk)}\n\n{ending}" if body else '{"data": [{"id": "far"}]}').encode()

    sent = []
    with mock_site(answer) as (url, paths):
        assert main(["chat", url, "-q", "Hi"]) == 1
    assert (paths, set(sent[1])) == (
        ["/v1/models", "/v1/chat/completions"],
        {"model", "messages", "stream", "stream_options"},
    )
    out, err = capsys.readouterr()
    assert (out, cause in err) == ("Half\n", True)
