"""Splits a reply, as it streams, into reasoning, content and tool calls."""

from dataclasses import dataclass, field

from firstlight.frontend.parsers import harmony
from firstlight.frontend.parsers.custom_input import CustomInput
from firstlight.frontend.parsers.formats import FORCED_LIST, HARMONY, ReplyFormat
from firstlight.frontend.parsers.output import Output, Piece
from firstlight.frontend.parsers.reader import Parse, Reader
from firstlight.frontend.parsers.reasoning import Reasoning, ReasoningFormat
from firstlight.frontend.parsers.tool_format import ToolFormat
from firstlight.frontend.parsers.tools import Tools
from firstlight.frontend.tokenizer import Tokenizer


@dataclass(frozen=True)
class ParserConfig:
    format: ReplyFormat = field(default_factory=ReplyFormat)
    reasoning: Reasoning = Reasoning.OFF  # at the reply's start
    tools: Tools = field(default_factory=dict)  # empty if the reply holds no calls to find
    named: str | None = None  # the answer is a call to this tool
    parallel: bool = True
    verbatim: bool = False  # a grammar governs the answer, so every character of it counts

    @classmethod
    def after(cls, prompt: str, form: ReplyFormat, continued: str = "") -> "ParserConfig":
        reasoning = harmony.ANALYSIS if form.tools is HARMONY else form.reasoning
        return cls(form, reasoning.state_after(prompt, continued) if reasoning else Reasoning.OFF)

    def special_tokens(self, tokenizer: Tokenizer) -> dict[int, str]:
        """The special tokens that have to stay in the text for the parser."""
        calls, reasoning = self.format.tools, self.format.reasoning
        markers = (calls.markers if calls and self.tools else ()) + (reasoning.markers if reasoning else ())
        found = {tokenizer.token_id(marker): marker for marker in (harmony.MARKERS if calls is HARMONY else markers)}
        return {
            token: marker for token, marker in found.items() if token is not None and token in tokenizer.special_ids
        }


class ReplyParser:
    """`hidden` are the markers that must not reach the client, wherever the model writes them."""

    def __init__(self, config: ParserConfig, hidden: tuple[str, ...] = ()) -> None:
        self._config, self._reader = config, Reader()
        self._output = Output(() if config.verbatim else hidden, config.parallel)
        self._parsing = self._reply()
        self._custom: CustomInput | None = None  # while a custom tool's call is read

    @property
    def made_calls(self) -> bool:
        """Whether there are calls, and the last is whole."""
        return self._output.calls > 0 and not self._output.call_is_open

    def feed(self, text: str, last: bool) -> list[Piece]:
        self._reader.feed(text, last)
        next(self._parsing, None)
        pieces = [own for piece in self._output.take(last) for own in self._unwrapped(piece)]
        pieces += [Piece("arguments", self._custom.rest())] if last and self._custom else []
        return [piece for piece in pieces if piece.text]

    def _unwrapped(self, piece: Piece) -> list[Piece]:
        """The `arguments` of a call to a custom tool are its input, as plain text."""
        if piece.kind == "arguments":
            return [Piece("arguments", self._custom.feed(piece.text)) if self._custom else piece]
        rest, tool = self._custom.rest() if self._custom else "", self._config.tools.get(piece.text)
        self._custom = CustomInput() if piece.kind == "call" and tool and tool.custom else None
        return [Piece("arguments", rest), piece]

    def _reply(self) -> Parse[None]:
        reader, output, config = self._reader, self._output, self._config
        calls, reasoning = config.format.tools, config.format.reasoning
        if calls is HARMONY:
            messages = harmony.MessageReader(reader, output, config.tools, bool(reasoning), config.verbatim)
            yield from messages.read(config.reasoning)
            return
        blank = ""
        if reasoning and config.reasoning is not Reasoning.OFF:
            blank = yield from reader.skip()
            if (yield from reader.accept(reasoning.opener)) or config.reasoning is Reasoning.OPEN:
                blank = ""
                yield from self._reasoning(reasoning)
        if config.named is not None:
            if (yield from reader.peek()):
                output.open_call(config.named)
                output.call_is_open = not (yield from reader.json_value(output.arguments))
        elif calls is FORCED_LIST:
            while (yield from reader.skip("[], ")) and (yield from calls.syntax.read(reader, output, config.tools, "")):
                pass
        else:
            reopening = reasoning if reasoning and reasoning.reopens and not config.verbatim else None
            yield from self._answer(calls if config.tools else None, reopening, blank)

    def _reasoning(self, form: ReasoningFormat) -> Parse[None]:
        """From after its opener to after its closer."""
        reader, output, config = self._reader, self._output, self._config
        if form.stays_in_content and not config.verbatim:
            output.content(form.opener)
            yield from reader.pass_until((form.closer,), output.content)
            output.content(reader.take(len(form.closer)))
            return
        if form.label:
            if (yield from reader.ahead(f"{form.label}\n", form.label + form.closer)):
                reader.take(len(form.label))
            else:
                yield from reader.ends_within(f"{form.label}\n")
        yield from reader.skip()
        calls = config.format.tools
        ends = (form.closer, calls.opener) if calls and calls.ends_reasoning and config.tools else (form.closer,)
        yield from reader.until(ends, output.reasoning)
        yield from reader.accept(form.closer)
        if not config.verbatim:
            yield from reader.skip()
            if form.answer_tags and (yield from reader.accept(form.answer_tags[0])):
                output.hide(form.answer_tags[1])
                yield from reader.skip()

    def _answer(self, calls: ToolFormat | None, reasoning: ReasoningFormat | None, leading: str) -> Parse[None]:
        """Text, calls and more reasoning. Whitespace is held back, since none that touches a call is content."""
        reader, held = self._reader, [leading]
        leads = tuple(form.lead for form in calls.spellings) if calls else ()
        openers = leads + ((reasoning.opener,) if reasoning else ())

        def content(text: str) -> None:
            self._output.content("".join(held) + text)
            held.clear()

        if self._config.verbatim and not (yield from reader.ahead(*leads)):
            openers = ()  # calls can only stand in for such an answer, so what looks like one inside it is text
        while (blank := (yield from reader.until(openers, content))) is not None:
            if reasoning and (yield from reader.accept(reasoning.opener)):
                held.append(blank)
                yield from self._reasoning(reasoning)
            elif calls:
                reader.record = [blank]
                if (yield from self._calls(calls)):
                    held.clear()
                    if calls.ends_reply and not (yield from reader.ahead(*leads)):
                        return
                elif self._config.verbatim:
                    openers = ()
                if text := "".join(reader.record):
                    content(text)
                reader.record = None

    def _opened(self, calls: ToolFormat) -> Parse[ToolFormat]:
        """Take the opener, and say which spelling of the format follows it."""
        reader = self._reader
        lead = yield from reader.ahead(*(form.lead for form in calls.spellings))
        forms = [form for form in calls.spellings if form.lead == lead]
        reader.take(len(forms[0].opener))
        yield from reader.skip()
        is_json = (yield from reader.peek()) in ("[", "{")
        return next((form for form in forms if bool(form.bracket) == is_json), forms[0])

    def _calls(self, calls: ToolFormat) -> Parse[bool]:
        """Read from an opener to its closer. What was taken and is no part of a call stays in `reader.record`."""
        reader, found = self._reader, False
        form = yield from self._opened(calls)
        bracketed = bool(form.bracket) and (yield from reader.accept(form.bracket))
        ends = tuple(filter(None, (form.group.end.strip() if form.group else "", form.closer)))
        yield from reader.skip()
        while (yield from form.syntax.read(reader, self._output, self._config.tools, form.closer)):
            found = True
            if not (form.group and (bracketed or form.closer)):
                break
            yield from reader.skip(" \t\r\n,")
            if (yield from reader.ahead(*ends)) or (yield from reader.ends_within(*ends)):
                break
            reader.record = []
        else:
            if found and not (yield from reader.peek()):  # a further call was cut short before its name ended
                reader.record, self._output.call_is_open = [], True
            return found
        for end in ends:
            yield from reader.skip()
            if not (yield from reader.accept(end)):
                yield from reader.ends_within(end)
        yield from reader.skip(" \t\r\n" + ";," * (form.lead == "{"))
        if ending := (yield from reader.ahead(*form.turn_ends)):
            reader.take(len(ending))
        reader.record = []
        return True
