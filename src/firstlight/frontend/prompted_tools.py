"""Tells a model of its tools in the system message, where its chat template cannot."""

import json
from typing import Any

from firstlight.frontend.messages import Message
from firstlight.frontend.parsers.formats import PROMPTED
from firstlight.frontend.parsers.tool_format import ToolFormat

PROMPTED_NOTICE = (
    "The chat template shows no format of tool calls that firstlight knows, so the model is taught one in its prompt, "
    "and each call is held to its tool's schema."
)
# A model that was never trained to call tools follows examples, where it ignores instructions. Without the
# last one, SmolLM2-135M answers each result with the same call again.
EXAMPLES = """When a function can answer the user, reply with only its call. Otherwise answer in plain text.

Examples:
user
Hello!
assistant
Hello! How can I help?
user
Find a flight to Lima
assistant
{}
user
Thank you.
assistant
You are welcome.
user
How much is a share of Acme?
assistant
{}
user
Result of get_stock_price:
{{"dollars": 12}}
assistant
A share of Acme costs 12 dollars."""


def _instructions(definitions: list[Any], form: ToolFormat) -> str:
    functions = (tool.get("function", tool) if isinstance(tool, dict) else tool for tool in definitions)
    listed = "\n".join(json.dumps(function, ensure_ascii=False, default=str) for function in functions)
    calls = form.write("find_flight", {"to": "Lima"}), form.write("get_stock_price", {"company": "Acme"})
    usage = EXAMPLES.format(*calls) if form is PROMPTED else f"Write a call as {form.write('NAME', {'KEY': 'VALUE'})}"
    return f"You can call these functions:\n{listed}\n{usage}"


def describe_tools(messages: list[Message], definitions: list[Any], form: ToolFormat) -> list[Message]:
    return _in_system_message(messages, _instructions(definitions, form))


def describe_answer(messages: list[Message], schema: dict[str, Any] | str) -> list[Message]:
    """For a model that chooses between a call and JSON. Untold, it wants to write prose, cannot, and calls again."""
    text = schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False)
    return _in_system_message(messages, f"When you answer the user, write only JSON that follows this schema: {text}")


def _in_system_message(messages: list[Message], text: str) -> list[Message]:
    if messages[0]["role"] in ("system", "developer") and isinstance(messages[0]["content"], str):
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": f"You are a helpful assistant. {text}"}, *messages]
