"""The formats of calls and of reasoning, and how a chat template gives them away.

A new format is a row here, and any other names for it in `config/parsers.py`. It needs code only for a new way to write
arguments.
"""

import functools
import re
from dataclasses import dataclass, replace
from typing import TypeVar

from firstlight.errors import Cause, StartError
from firstlight.frontend.parsers import harmony
from firstlight.frontend.parsers.gemma_calls import GemmaSyntax
from firstlight.frontend.parsers.json_calls import JsonSyntax
from firstlight.frontend.parsers.named_calls import NamedSyntax
from firstlight.frontend.parsers.python_calls import PythonSyntax
from firstlight.frontend.parsers.reasoning import THINK, ReasoningFormat
from firstlight.frontend.parsers.tag_calls import invoke_tags, key_value_tags
from firstlight.frontend.parsers.tool_format import Group, ToolFormat
from firstlight.frontend.parsers.xml_calls import XmlSyntax

Row = TypeVar("Row", ToolFormat, ReasoningFormat)
LIST, LINES = Group("[", ", ", "]"), Group("\n", "\n", "\n")
JSON = JsonSyntax()


def _element(name: str) -> tuple[str, str]:
    return f"<{name}>", f"</{name}>"


def _without(pattern: str) -> str:
    """A sign that keeps out look-alikes whose formats are not in the table."""
    return rf"(?s)\A(?!.*({pattern}))"


def _dsml(block: str, sign: str, prefix: str = "｜DSML｜") -> ToolFormat:
    syntax = invoke_tags(prefix, says_string=True)
    return ToolFormat(syntax, *_element(prefix + block), ("DSML", sign), group=LINES, family="deepseek_v4")


def _hunyuan(suffix: str) -> ToolFormat:
    syntax = key_value_tags("\n", suffix, (f"<tool_call{suffix}>", f"<tool_sep{suffix}>", f"</tool_call{suffix}>"))
    return ToolFormat(
        syntax, *_element(f"tool_calls{suffix}"), ("<tool_sep", "<arg_key", suffix), group=LINES, family="hy_v3"
    )


_CALL, _SEP, _CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_DEEPSEEK = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_MISTRAL = ToolFormat(NamedSyntax((), ("[ARGS]",), id_marker="[CALL_ID]"), "[TOOL_CALLS]", ids="short")
_MISTRAL_LIST = ToolFormat(JSON, "[TOOL_CALLS]", group=LIST, family="mistral", ids="short")
_PHI = ToolFormat(JSON, "<|tool_call|>", "<|/tool_call|>", group=LIST)
_FUNCTOOLS = ToolFormat(JSON, "functools[", "]", group=Group(separator=", "), family="phi4_mini_json")
_GLM = ToolFormat(key_value_tags(), *_element("tool_call"), ("<arg_key>",), ("<|observation|>",))

# A template has the first format whose signs it shows.
TOOL_FORMATS = {
    # Its calls are messages, which `harmony.py` reads.
    "openai": ToolFormat(JSON, signs=(r"<\|channel\|>", r"<\|message\|>"), turn_ends=(harmony.CALL, harmony.RETURN)),
    "gemma4": ToolFormat(
        GemmaSyntax(), "<|tool_call>", "<tool_call|>", (r"<\|tool_call>",), ("<turn|>", "<|tool_response>")
    ),
    "mistral": replace(_MISTRAL, signs=(r"\[TOOL_CALLS\]", r"\[ARGS\]"), others=(_MISTRAL_LIST,)),
    "mistral_list": replace(_MISTRAL_LIST, signs=(r"\[TOOL_CALLS\]",), others=(_MISTRAL,)),
    "deepseek_v41": _dsml("calls", """[｜'"}] invoke""", "｜DSML｜ "),
    "deepseek_v32": _dsml("function_calls", "function_calls"),
    "deepseek_v4": _dsml("tool_calls", "invoke"),
    "deepseek_v3": ToolFormat(
        NamedSyntax((_CALL, "function", _SEP), ("\n```", "json\n"), ("\n```", _CALL_END)),
        *_DEEPSEEK,
        (_CALL, "```json"),
        group=Group(separator="\n"),
    ),
    "deepseek_v31": ToolFormat(
        NamedSyntax((_CALL,), (_SEP,), (_CALL_END,)), *_DEEPSEEK, (_CALL,), group=Group(), family="deepseek_v3"
    ),
    "kimi_k2": ToolFormat(
        NamedSyntax(("<|tool_call_begin|>",), ("<|tool_call_argument_begin|>",), ("<|tool_call_end|>",), numbered=True),
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
        (r"<\|tool_calls_section_begin\|>",),
        group=Group(),
        ids="numbered",
        ends_reasoning=True,
    ),
    "minimax_m2": ToolFormat(invoke_tags(), *_element("minimax:tool_call"), ("minimax:tool_call>",), group=LINES),
    "dots": ToolFormat(invoke_tags(), *_element("dots_function_call"), ("<dots_function_call>",), group=LINES),
    "hy_v3": _hunyuan(":opensource"),
    "hy_v3_preview": _hunyuan(""),
    "glm47": replace(_GLM, syntax=key_value_tags(gap=""), signs=("</arg_key><arg_value>",), family="glm45"),
    "glm45": _GLM,
    "seed_oss": ToolFormat(XmlSyntax(), *_element("seed:tool_call"), ("<seed:tool_call>",)),
    "zaya_xml": ToolFormat(XmlSyntax(), *_element("zyphra_tool_call"), ("<zyphra_tool_call>",)),
    "qwen3_xml": ToolFormat(XmlSyntax(), *_element("tool_call"), ("<tool_call>", "<function=")),
    "hermes": ToolFormat(JSON, *_element("tool_call"), ("<tool_call>", _without("<invoke|<use_mcp_tool>"))),
    "longcat": ToolFormat(JSON, *_element("longcat_tool_call"), ("<longcat_tool_call>",)),
    "internlm": ToolFormat(JSON, "<|action_start|><|plugin|>", "<|action_end|>", (r"<\|action_start\|>",)),
    "nemotron_json": ToolFormat(JSON, *_element("TOOLCALL"), ("<TOOLCALL>",), group=LIST),
    "minimax": ToolFormat(JSON, *_element("tool_calls"), ("<tool_calls>", "<beginning_of_sentence>"), group=LINES),
    "functools": replace(_FUNCTOOLS, signs=(r"functools\[",), others=(_PHI,)),
    "phi4_mini_json": replace(_PHI, signs=(r"<\|/tool(_call)?\|>",), others=(_FUNCTOOLS,)),
    "granite": ToolFormat(
        JSON,
        "<|tool_call|>",
        signs=(r"<\|tool_call\|>|available_tools", r"<\|start_of_role\|>"),
        group=LIST,
        others=(ToolFormat(JSON, "<tool_call>", group=LIST),),
    ),
    "lfm2": ToolFormat(
        PythonSyntax(),
        "<|tool_call_start|>",
        "<|tool_call_end|>",
        (r"<\|tool_(call|list)_start\|>|List of tools: \[",),
        group=LIST,
    ),
    "olmo3": ToolFormat(
        PythonSyntax(), *_element("function_calls"), ("<function_calls>", "environment"), group=Group(separator="\n")
    ),
    "pythonic": ToolFormat(
        PythonSyntax(bare=True),
        signs=(r"\[func_name1\(|a python list of",),
        group=LIST,
        others=(ToolFormat(PythonSyntax(), "<|python_start|>", "<|python_end|>", group=LIST),),
    ),
    "llama3_json": ToolFormat(
        JsonSyntax("parameters", bare=True),
        signs=(r'\\?"parameters\\?": ', "tools", _without(r'invoke|"tool_name"|START_ACTION')),
    ),
}
REASONING_FORMATS = {
    "gemma4": ReasoningFormat("<|channel>", "<channel|>", label="thought", reopens=True, signs=(r"<\|channel>",)),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]", signs=(r"\[/?THINK\]",)),
    "granite": ReasoningFormat("Here is my thought process:", "Here is my response:", signs=("my thought process:",)),
    "granite_33": replace(
        THINK,
        signs=("<think>", "<response>", r"<\|start_of_role\|>"),
        family="granite",
        answer_tags=_element("response"),
    ),
    "seed_oss": ReasoningFormat(*_element("seed:think"), signs=("seed:think>",)),
    "minimax_m3": ReasoningFormat(*_element("mm:think"), signs=("mm:think>",)),
    "hy_v3": ReasoningFormat(*_element("think:opensource"), signs=("<think[{:]", ":opensource")),
    "hy_v3_preview": replace(THINK, signs=("<think>", "<tool_sep>"), family="hy_v3"),
    "qwen3": THINK,
    "minimax_m2_append_think": replace(THINK, signs=(), stays_in_content=True),
    "openai_gptoss": harmony.ANALYSIS,
}
HARMONY = TOOL_FORMATS["openai"]
FORCED_LIST = ToolFormat(JSON)  # a JSON list of calls, which a grammar can get from any model

# For a model with no format that is known. The list is a spelling that SmolLM2-1.7B was trained on.
_PROMPTED_LIST = ToolFormat(JSON, *_element("tool_call"), group=LIST)
PROMPTED = ToolFormat(JSON, *_element("tool_call"), others=(_PROMPTED_LIST,), ends_reply=True)


@dataclass(frozen=True)
class ReplyFormat:
    tools: ToolFormat | None = None
    reasoning: ReasoningFormat | None = None
    notices: tuple[str, ...] = ()

    @property
    def turn_ends(self) -> tuple[str, ...]:
        return self.tools.turn_ends if self.tools else ()

    def or_prompted(self) -> "ReplyFormat":
        return self if self.tools else replace(self, tools=PROMPTED)


def _shown(rows: dict[str, Row], template: str) -> str | None:
    matching = (name for name, row in rows.items() if row.signs and all(re.search(s, template) for s in row.signs))
    return next(matching, None)


@functools.lru_cache(maxsize=16)
def detect_tool_format(template: str) -> ToolFormat | None:
    return TOOL_FORMATS.get(_shown(TOOL_FORMATS, template) or "")


def _choose(rows: dict[str, Row], template: str, flag: str, name: str | None, notices: list[str]) -> Row | None:
    """The format that the flag names, in the template's form of it. Failing that, the one that the template shows."""
    shown = _shown(rows, template)
    if name and name not in rows:
        if shown is None:
            message = f"firstlight has no {flag} {name}, and the chat template shows no format that it knows."
            raise StartError(Cause.BAD_ARGUMENT, message, f"drop {flag}, or pass one of {', '.join(sorted(rows))}")
        notices.append(f"firstlight has no {flag} {name}. It uses {shown}, the format that the chat template shows.")
    elif name and (shown is None or (rows[name].family or name) != (rows[shown].family or shown)):
        return rows[name]
    return rows[shown] if shown else None


def reply_format(
    template: str, tool_template: str, tool_parser: str | None, reasoning_parser: str | None
) -> ReplyFormat:
    """The parsers that the flags name, and otherwise those that the templates show."""
    notices: list[str] = []
    tools, reasoning = _choose(TOOL_FORMATS, tool_template, "--tool-call-parser", tool_parser, notices), None
    if reasoning_parser != "none":
        reasoning = _choose(
            REASONING_FORMATS, template + tool_template, "--reasoning-parser", reasoning_parser, notices
        )
    if HARMONY not in (tools, detect_tool_format(template)) and reasoning is not harmony.ANALYSIS:
        if (shown := _shown(TOOL_FORMATS, tool_template)) and tools is not TOOL_FORMATS[shown]:
            notices.append(f"Calls are read as {tool_parser}, as asked, though the chat template shows {shown}.")
        return ReplyFormat(tools, reasoning, tuple(notices))
    for flag, name, rows, fitting in (
        ("--tool-call-parser", tool_parser, TOOL_FORMATS, "openai"),
        ("--reasoning-parser", reasoning_parser, REASONING_FORMATS, "openai_gptoss"),
    ):
        if name in rows and name != fitting:
            message = f"{flag} {name} cannot read gpt-oss's format, which the template or the other parser asks for."
            raise StartError(Cause.BAD_ARGUMENT, message, f"drop {flag}, or pass {flag} {fitting}")
    return ReplyFormat(HARMONY, None if reasoning_parser == "none" else harmony.ANALYSIS, tuple(notices))
