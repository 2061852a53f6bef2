"""A report as text or JSON."""

import json

from firstlight.doctor.finding import Finding, Language, Report, Text
from firstlight.doctor.masking import mask, printable

_CONFIDENCE = {
    "high": Text("high confidence", "把握：高"),
    "medium": Text("medium confidence", "把握：中"),
    "low": Text("low confidence", "把握：低"),
}
_EVIDENCE = Text("Evidence:", "证据：")
_LINE = Text("line {}: ", "第 {} 行：")
_FIXES = Text("What to do, in order:", "请依次尝试：")
_FACTS = Text("Facts:", "环境信息：")
_NOTE = Text("Note: ", "提示：")
_NOTHING = Text("No failure found.", "未发现故障。")


def _safe(text: str) -> str:
    return mask(printable(text))


def _finding_lines(finding: Finding, language: Language) -> list[str]:
    lines = [
        f"{finding.cause.value} ({_CONFIDENCE[finding.confidence].in_language(language)})",
        f"  {finding.summary.in_language(language)}",
    ]
    if finding.evidence:
        lines.append(f"  {_EVIDENCE.in_language(language)}")
    for evidence in finding.evidence:
        place = "" if evidence.line is None else _LINE.in_language(language).format(evidence.line)
        lines.append(f"    {place}{evidence.text}")
    lines.append(f"  {_FIXES.in_language(language)}")
    return [*lines, *(f"    {n}. {fix.in_language(language)}" for n, fix in enumerate(finding.fixes, 1)), ""]


def as_text(report: Report, language: Language) -> str:
    lines = [line for finding in report.findings for line in _finding_lines(finding, language)]
    lines = lines or [_NOTHING.in_language(language), ""]
    if report.facts:
        lines += [_FACTS.in_language(language), *(f"  {key}: {value}" for key, value in report.facts.items())]
    lines += [_NOTE.in_language(language) + note.in_language(language) for note in report.notes]
    return "\n".join(map(_safe, lines)).rstrip()


def as_json(report: Report, language: Language, ascii_only: bool = False) -> str:
    findings = [
        {
            "cause": finding.cause.value,
            "summary": _safe(finding.summary.in_language(language)),
            "confidence": finding.confidence,
            "evidence": [{"line": evidence.line, "text": _safe(evidence.text)} for evidence in finding.evidence],
            "fix": [_safe(fix.in_language(language)) for fix in finding.fixes],
        }
        for finding in report.findings
    ]
    facts = {_safe(key): _safe(value) for key, value in report.facts.items()}
    notes = [_safe(note.in_language(language)) for note in report.notes]
    return json.dumps({"findings": findings, "facts": facts, "notes": notes}, indent=2, ensure_ascii=ascii_only)
