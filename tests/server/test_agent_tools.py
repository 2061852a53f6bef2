"""OpenAI's own kinds of tool, in every family's notation and through the Agents SDK, with a scripted model."""

import asyncio
import json

import openai
import pytest

from support import checkpoints
from support.agents import in_order, respond, strict_openai, watched
from support.chats import WEATHER, hermes
from support.reply_formats import FAMILIES

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", FAMILIES)
def test_logprobs_leave_out_each_familys_markup(tiny, tmp_path, name):
    family = FAMILIES[name]
    with watched(family.write(checkpoints.copy(tiny, tmp_path / name))) as server:
        responses, ask = strict_openai(server).responses, {"include": ["message.output_text.logprobs"]}
        server.say(family.answering("a final <b>."), end="")
        answer = respond(responses, **ask).output[-1]
        server.say(family.thought + family.preamble + family.call + family.call_end, end="")
        _, preamble, _ = respond(responses, tools=[{"type": "function", **WEATHER["function"]}], **ask).output
    for item, text in ((answer, "a final <b>."), (preamble, "Looking.")):
        assert "".join(entry.token for entry in item.content[0].logprobs) == item.content[0].text == text


@pytest.mark.parametrize("stream", [False, True])
def test_the_agents_sdk_runs_each_kind_of_call(tiny, monkeypatch, stream):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")  # or it would send traces to OpenAI
    import agents

    agents.set_tracing_disabled(True)
    scripts = iter(
        [
            hermes("shell", json.dumps({"commands": ["ls"]})),
            hermes("apply_patch", json.dumps({"type": "create_file", "path": "a.py", "diff": "+b\n"})),
            hermes("note", json.dumps({"input": "plain text"})),
            hermes("sky__wind", "{}"),
            "Done.",
        ]
    )

    def ran(what):
        server.say(next(scripts))
        return f"ran {what}"

    class Editor:
        def create_file(self, operation):
            return ran(operation.path)

    @agents.function_tool
    def wind() -> str:
        return ran("wind")

    tools = [
        agents.ShellTool(executor=lambda request: ran(request.data.action.commands[0])),
        agents.ApplyPatchTool(editor=Editor()),
        agents.CustomTool(name="note", description="", on_invoke_tool=lambda _, text: ran(text)),
        *agents.tool_namespace(name="sky", description="The sky.", tools=[wind]),
        agents.WebSearchTool(),
    ]

    async def run():
        async with strict_openai(server, kind=openai.AsyncOpenAI) as client:
            agent = agents.Agent("Coder", model=agents.OpenAIResponsesModel("m", client), tools=tools)
            if not stream:
                return await agents.Runner.run(agent, "hi")
            result = agents.Runner.run_streamed(agent, "hi")
            async for _ in result.stream_events():
                pass
            return result

    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    with watched(tiny, max_model_len=4096) as server:
        server.say(next(scripts))
        assert asyncio.run(run()).final_output == "Done."
    in_order(server.prompt, "ran ls", "ran a.py", "ran plain text", "ran wind")
