"""Explains a log."""

from firstlight.doctor.finding import Report, Text
from firstlight.doctor.logs.observing import Observer
from firstlight.doctor.logs.phrases import shape_of
from firstlight.doctor.logs.prescribing import prescribe
from firstlight.doctor.logs.reading import SIZE_LIMIT, Read, read_lines
from firstlight.doctor.logs.reasoning import Verdict, judge
from firstlight.doctor.logs.rebuilding import restore_breaks
from firstlight.doctor.masking import MASK, mask
from firstlight.errors import Cause

_INCOMPLETE = Text(
    "The log shows neither a failure nor a finished start. If the start failed, pass all of its output, stderr too.",
    "日志中既没有失败，也没有启动完成的记录。如果启动确实失败，请提供完整输出（包括 stderr）。",
)
_RECOVERED = Text("A later start in this log succeeded.", "日志中后来的一次启动成功了。")


def diagnose(read: Read, limit: int = SIZE_LIMIT) -> Report:
    """`read` is a binary stream's method. A cause that repeats, as in a restart loop, is reported once."""
    observer = Observer()
    verdicts: dict[Cause, Verdict] = {}
    explained: set[bytes] = set()  # shapes of exceptions that came with a known cause
    for attempt in observer.attempts(restore_breaks(read_lines(read, limit))):
        latest = judge(attempt)
        for verdict in latest:
            if verdict.root.cause is not Cause.UNKNOWN:
                if len(explained) < 100:
                    explained.update(shape_of(sighting.line.body) for sighting in attempt.unexplained)
            elif shape_of(verdict.root.line.body) in explained:
                continue
            known = verdicts.get(verdict.root.cause)
            if known is None or (verdict.independent and not known.independent):
                verdicts[verdict.root.cause] = verdict

    def hide(text: str) -> str:
        text = mask(text, observer.secrets)
        for secret in sorted(observer.secrets, key=len, reverse=True):
            text = text.replace(secret, MASK)
        return text

    named = [verdict for verdict in verdicts.values() if verdict.root.cause is not Cause.UNKNOWN]
    first = next((verdict for verdict in named if not verdict.root.quoted), None)
    chosen = [verdict for verdict in verdicts.values() if verdict.independent or verdict is first]
    chosen = chosen or list(verdicts.values())[:1]
    facts = (chosen[0].facts if chosen else attempt.facts).known()
    notes = [_RECOVERED] * bool(chosen and attempt.ready and not latest) + [_INCOMPLETE] * (
        not chosen and not attempt.ready
    )
    findings = tuple(prescribe(verdict, hide) for verdict in chosen)
    return Report(findings, {key: hide(value) for key, value in sorted(facts.items())}, tuple(notes))
