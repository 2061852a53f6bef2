"""Writes a verdict up: evidence, and the catalogue's fixes filled in from the log."""

import re
from collections.abc import Callable

from firstlight.doctor.catalogue import ENTRIES
from firstlight.doctor.catalogue.entry import Fix
from firstlight.doctor.catalogue.values import Values, derive
from firstlight.doctor.finding import Evidence, Finding, Text
from firstlight.doctor.logs.attempt import Sighting
from firstlight.doctor.logs.command import SGLANG_FLAGS, Command
from firstlight.doctor.logs.reasoning import Verdict

Hide = Callable[[str], str]

MOST_EVIDENCE = 4
WIDTH = 400
_PLUMBING = re.compile(r"torch/(?:_ops|nn/modules/module|utils/_\w+)\.py|subprocess\.py|importlib|<frozen")


def _excerpt(sighting: Sighting, hide: Hide) -> str:
    text = hide(sighting.line.body)
    found = text.lower().find(sighting.phrase.partition(" * ")[0])
    start = found - WIDTH // 4 if found > WIDTH * 3 // 4 else 0
    return "..." * (start > 0) + text[start : start + WIDTH] + "..." * (len(text) > start + WIDTH)


def _evidence(verdict: Verdict, hide: Hide) -> tuple[Evidence, ...]:
    by_phrase: dict[tuple[str, bool], Sighting] = {}
    for sighting in (verdict.root, *verdict.support):
        by_phrase.setdefault((sighting.phrase or sighting.line.body, sighting.line.raised), sighting)
    shown = list(by_phrase.values())[: MOST_EVIDENCE - 1]
    evidence = [Evidence(sighting.number, _excerpt(sighting, hide)) for sighting in shown]
    frames = (frame for sighting in shown for frame in sighting.stack if frame[1].startswith("File "))
    if frame := next((frame for frame in frames if not _PLUMBING.search(frame[1])), None):
        evidence.append(Evidence(frame[0], hide(frame[1])))
    return tuple({item.text: item for item in reversed(evidence)}.values())[::-1]


def _fill(fix: Fix, values: Values, command: Command | None) -> Text | None:
    """None where the fix does not apply, or needs a value that the log does not give."""
    if not fix.when(values):
        return None
    try:
        en, zh = fix.text.en.format_map(values), fix.text.zh.format_map(values)
        changes = {name.format_map(values): value and value.format_map(values) for name, value in fix.change.items()}
    except KeyError:
        return None
    if values["engine"] == "SGLang":
        for usual, own in SGLANG_FLAGS.items():
            en, zh = (re.sub(rf"{usual}(?![\w-])", own, text) for text in (en, zh))
    if command and changes and (corrected := command.changed(changes)) != command:
        return Text(f"{en} Command: {corrected}", f"{zh}命令：{corrected}")
    return Text(en, zh)


def prescribe(verdict: Verdict, hide: Hide) -> Finding:
    root, command = verdict.root, verdict.facts.command
    entry = ENTRIES[root.cause]
    sightings = (root, *verdict.support[:20])
    messages = "\n".join(hide(sighting.line.body)[:3000] for sighting in sightings)
    stacks = "\n".join(text for sighting in sightings for _, text in sighting.stack)
    values = derive(verdict.facts.known(), entry.captures, messages, f"{stacks}\n{command or ''}")

    def filled(fixes: tuple[Fix, ...]) -> list[Text]:
        texts = (_fill(fix, values, command) for fix in fixes)
        return [Text(hide(text.en), hide(text.zh)) for text in texts if text]

    parts = [entry.summary, *filled(entry.details)]
    summary = Text(" ".join(part.en for part in parts), "".join(part.zh for part in parts))
    fixes = filled(entry.fixes)
    if root.own_fixes is not None:
        message = hide(root.line.body.partition("]: ")[2])[:WIDTH]
        summary = Text(message, entry.summary.zh + message)
        fixes = [Text(hide(fix), hide(fix)) for fix in root.own_fixes] or fixes
    return Finding(root.cause, summary, verdict.confidence, _evidence(verdict, hide), tuple(fixes))
