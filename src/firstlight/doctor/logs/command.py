"""The command that a log was started with, and how to change it."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass

LAUNCH = re.compile(
    r"(?:^|(?<=[$#%:>!`：] )|(?<=[$!`：]))(?:sudo )?(?:[A-Z][A-Z\d_]{1,60}=\S{0,200} +){0,12}(?:nohup |uv run )?"
    r"(?:(?:[\w./~-]{0,200}/)?(?:(?:vllm|firstlight|sglang) serve(?= |$)"
    r"|python[\d.]* +(?:-u +)?-m +[\w.]{0,20}(?:vllm|sglang|firstlight)\.[\w.]*(?:server|bench\w+))"
    r"|(?:docker|podman) run )"
)
CONTINUATION = re.compile(r"(?:--|[–—−])[a-z]|-[a-z]{1,2} |```")
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|[^\s"'])+""")
_SAFE = re.compile(r"""(?:[\w@%+=:,./~*${}-]|"[^"`(]*"|'[^']*')+""")
_ALIASES = {
    "-tp": "--tensor-parallel-size",
    "--tp": "--tensor-parallel-size",
    "--tp-size": "--tensor-parallel-size",
    "-q": "--quantization",
    "--model-path": "--model",
    "--context-length": "--max-model-len",
    "--mem-fraction-static": "--gpu-memory-utilization",
    "--max-running-requests": "--max-num-seqs",
    "--json-model-override-args": "--hf-overrides",
    "--disable-cuda-graph": "--enforce-eager",
}
SGLANG_FLAGS = {usual: own for own, usual in _ALIASES.items() if own.startswith("--")}


def _flag(word: str) -> str:
    name = word.partition("=")[0].replace("_", "-")
    return _ALIASES.get(name, name)


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "Command | None":
        """None where the text holds something that would not be safe to offer for pasting."""
        words = []
        for word in _WORD.findall(text.replace("```auto", " ").replace("```", " ")):
            if word in ("|", "||", "&", "&&", ";", "#", "INFO", "WARNING", "ERROR") or re.match(r"[12&]>|>\S", word):
                break
            if word not in ("\\", ">"):
                words.append(re.sub(r"^[–—−]-?(?=[a-z])", "--", word.rstrip("\\`")))
        if words[-1:] and ">" in text.split()[-2:-1] and not words[-1].startswith("-"):
            words.pop()  # a redirection's file
        return cls(tuple(words)) if all(_SAFE.fullmatch(word) for word in words) else None

    def value(self, flag: str) -> str | None:
        for word, following in zip(self.words, [*self.words[1:], ""], strict=True):
            if _flag(word) == flag:
                return (word.partition("=")[2] or following).strip("\"'")
            if flag == "--model" and word == "serve" and following[:1] not in ("-", ""):
                return following.strip("\"'")
        return None

    def changed(self, changes: Mapping[str, str | None]) -> "Command":
        """Set flags and variables. An empty value is a switch, and None removes the flag."""
        words = list(self.words)
        run = words.index("run") + 1 if {"docker", "podman"} & set(words) and "run" in words else 0
        for name, value in changes.items():
            if not name.startswith("-"):
                setting = f"{name}={shlex.quote(value or '')}"
                if any(word.startswith(f"{name}=") for word in words):
                    words = [setting if word.startswith(f"{name}=") else word for word in words]
                else:
                    words[run:run] = ["-e", setting] if run else [setting]
                continue
            spelled = SGLANG_FLAGS.get(name, name) if "sglang" in str(self) else name
            new = [] if value is None else [spelled, shlex.quote(value)] if value else [spelled]
            at = next((index for index, word in enumerate(words) if _flag(word) == _flag(name)), None)
            if at is None:
                at = run if name == "--ipc=host" else len(words)
                words[at:at] = new
            else:
                has_value = "=" not in words[at] and words[at + 1 :] and not words[at + 1].startswith("-")
                words[at : at + 1 + bool(has_value)] = new
        return Command(tuple(words))

    def __str__(self) -> str:
        return " ".join(self.words)
