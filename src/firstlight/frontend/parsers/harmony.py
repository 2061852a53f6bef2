"""gpt-oss's format, in which a reply is a list of messages, each with a header that names its channel.

`analysis` holds reasoning, and `final` the answer. `commentary` holds a call if the header names a recipient, and
otherwise a preamble for the user. The prompt ends inside the first header.
"""

import re

from firstlight.frontend.parsers.lark import LarkBuilder, literal, without
from firstlight.frontend.parsers.output import Output
from firstlight.frontend.parsers.reader import Parse, Reader, Sink
from firstlight.frontend.parsers.reasoning import Reasoning, ReasoningFormat
from firstlight.frontend.parsers.tools import Tool, Tools

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
ENDS = (END, CALL, RETURN)
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, *ENDS)
HEADER_STARTS = (START, CHANNEL, CONSTRAIN, MESSAGE, "to=", f"assistant{CHANNEL}")
BODY_ENDS = (*ENDS, START, CHANNEL)  # a model may start a message without ending the last
NAMESPACE = "functions."
EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # it was trained on three levels

_CHANNEL = re.compile(r"<\|channel\|>\s*(analysis|commentary|final)")
_RECIPIENT = re.compile(r"to=([^\s<]+)")


class Channels(ReasoningFormat):
    def state_after(self, prompt: str, continued: str = "") -> Reasoning:
        """MAY_OPEN in a header, OPEN in the analysis, and OFF in any other message."""
        header, in_body, body = prompt.rpartition(START)[2].partition(MESSAGE)
        if not in_body or body.rstrip().endswith(ENDS):
            return Reasoning.MAY_OPEN
        return Reasoning.OPEN if f"{CHANNEL}analysis" in header else Reasoning.OFF


ANALYSIS = Channels(f"{CHANNEL}analysis{MESSAGE}", END, signs=(re.escape(f"{CHANNEL}analysis{MESSAGE}"),))


class MessageReader:
    """`split` is false if the analysis is to stay in the content. `verbatim` if a grammar governs the answer."""

    def __init__(self, reader: Reader, output: Output, tools: Tools, split: bool, verbatim: bool) -> None:
        self._reader, self._output, self._tools = reader, output, tools
        self._split, self._verbatim = split, verbatim
        self._begun: set[bool] = set()  # whether reasoning (True) and content (False) have had any text

    def read(self, state: Reasoning) -> Parse[None]:
        reader = self._reader
        if state is not Reasoning.MAY_OPEN:
            yield from self._body("analysis" if state is Reasoning.OPEN else "final")
        while (yield from reader.peek()):
            blank = yield from reader.skip()
            if (yield from reader.ahead(*HEADER_STARTS)):
                yield from self._message()
            elif ending := (yield from reader.ahead(*ENDS)):
                reader.take(len(ending))
            elif not (yield from reader.ends_within(*HEADER_STARTS)):
                yield from self._body("", blank)

    def _message(self) -> Parse[None]:
        header = yield from self._reader.text_until(MESSAGE, *ENDS)
        channel, recipient = _CHANNEL.search(header), _RECIPIENT.search(header)
        if not (yield from self._reader.accept(MESSAGE)):
            # Either the header was cut short, or the model left the marker out and this is its text.
            text = header[channel.end() :].strip() if channel and not recipient else ""
            if channel and not "to=".startswith(text) and not text.startswith("<"):
                self._sink(channel[1])(text)
            return
        name = recipient[1].removeprefix(NAMESPACE) if recipient else ""
        if self._tools and recipient and name and (name in self._tools or recipient[1].startswith(NAMESPACE)):
            yield from self._call(name)
        else:
            yield from self._body(channel[1] if channel else "")

    def _call(self, name: str) -> Parse[None]:
        reader, output = self._reader, self._output
        output.open_call(name)
        yield from reader.skip()
        if (yield from reader.peek()) == "{":
            output.call_is_open = not (yield from reader.json_value(output.arguments))
        elif (yield from reader.peek()):
            output.arguments((yield from reader.text_until(*BODY_ENDS)).strip() or "{}")
            output.call_is_open = False

    def _body(self, channel: str, leading: str = "") -> Parse[None]:
        sink = self._sink(channel)
        sink(leading)
        yield from self._reader.pass_until(() if self._verbatim and channel == "final" else BODY_ENDS, sink)

    def _sink(self, channel: str) -> Sink:
        """Where one message's text goes. A line break parts it from an earlier message that went there."""
        reasons = channel == "analysis" and self._split
        emit, lead = self._output.reasoning if reasons else self._output.content, "\n" * (reasons in self._begun)

        def sink(text: str) -> None:
            nonlocal lead
            if text:
                self._begun.add(reasons)
                emit(lead + text)
                lead = ""

        return sink


def _call_rule(lark: LarkBuilder, tool: Tool) -> str:
    channel = f'{lark.marker(CHANNEL)} ("commentary" | "analysis")'
    recipient = literal(f" to={NAMESPACE}{tool.name}")
    content_type = lark.rule(f'" json" | " "? {lark.marker(CONSTRAIN)} "json"')
    arguments = lark.json(tool.schema if tool.strict else {"type": "object"})
    return f"({recipient} {channel} | {channel} {recipient}) {content_type}? {lark.marker(MESSAGE)} {arguments}"


def grammar(
    lark: LarkBuilder, state: Reasoning, *, reasons: bool, tools: list[Tool], forced: bool, answer: str | None
) -> str:
    """A whole reply: any reasoning, then a call or, unless a call is `forced`, the answer.

    `answer` is a grammar for the answer, or None to leave it free.
    """
    channel, message = lark.marker(CHANNEL), lark.marker(MESSAGE)
    text = without(*MARKERS)
    next_header = f'{lark.marker(START)} "assistant"'
    rest_of_message = f"{lark.text_before(text, END)} {next_header}"
    answer_rule = lark.nested(answer) if answer else lark.terminal(text)
    endings = [lark.rule(_call_rule(lark, tool)) for tool in tools]
    if not forced:
        endings.append(f'{channel} "final" (" "? {lark.marker(CONSTRAIN)} "json")? {message} {answer_rule}')
    # A preamble would be content, which has to be empty or valid when a call or a schema is demanded.
    openings = ['"analysis"'] * reasons + ['"commentary"'] * (not forced and not answer)
    start = f"({' | '.join(endings)})"
    if openings:
        start = f"({channel} ({' | '.join(openings)}) {message} {rest_of_message})* {start}"
    if state is Reasoning.OPEN:
        start = f"{rest_of_message} {start}"
    elif state is Reasoning.OFF:
        start = f"{lark.marker(END)} {next_header} {start}" if forced else answer_rule
    return lark.grammar(start)
