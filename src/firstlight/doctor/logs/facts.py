"""Versions, hardware and settings that a log mentions."""

import re
from dataclasses import dataclass

from firstlight.doctor.logs.command import Command
from firstlight.hardware.gpu_catalogue import find_gpu_model

_VERSION = r"v?(\d{1,2}\.\d{1,3}(?:\.\d+)?(?:\.?(?:post|rc|dev)\d+)?(?:\+\w{1,20})?)"
_IS = r"(?: version|版本)? *(?:==|[:：=])? *"
_GPU = (
    r"(?<![\w/.-])(RTX ?PRO ?6000|RTX ?6000 Ada|RTX ?A6000|RTX ?[2-5]0[5-9]0|Thor|Orin|GB10|G?[BH][23]00|[AH][18]00"
    r"|V100|H20|A10G?|A[34]0|L40S?|L20|L4|T4)(?![a-zA-Z\d])"
)
HARDWARE = ("gpu", "capability", "driver")
SETTINGS = ("model", "dtype", "quantization", "max_model_len", "tensor_parallel_size", "gpu_memory_utilization", "port")
_RTX_SERIES = {"20": "7.5", "30": "8.6", "40": "8.9", "50": "12.0"}


@dataclass(frozen=True, eq=False)
class Source:
    """Where a fact is stated. What a program printed (`sure`) overrides what a person wrote."""

    key: str
    cues: str  # between bars: words that make a line worth searching
    pattern: re.Pattern[str]
    sure: bool


def _source(key: str, cues: str, pattern: str, sure: bool = False) -> Source:
    return Source(key, cues, re.compile(pattern, 0 if key == "gpu" else re.IGNORECASE), sure)


def _setting(key: str, names: str, value: str) -> Source:
    pattern = rf"""(?<![\w-])(?:{names})["']? ?[:=] ?["']?(?:torch\.)?(?!None|null|auto)({value})"""
    return _source(key, names, pattern)


SOURCES = (
    _source("vllm", "API server version|LLM engine (v", rf"(?:server version |engine \(){_VERSION}", sure=True),
    _source("vllm", "vllm", rf"vllm(?:-openai)?{_IS}{_VERSION}"),
    _source("sglang", "sglang", rf"sglang{_IS}{_VERSION}"),
    _source("torch", "pytorch|torch", rf"\b(?:py)?torch{_IS}{_VERSION}(?! doc)|(?<=[^ -~])pytorch{_VERSION}"),
    _source("triton", "triton", rf"\btriton{_IS}{_VERSION}"),
    _source("transformers", "transformers", rf"(?<!-)\btransformers{_IS}{_VERSION}"),
    _source("cuda", "used to build PyTorch", r"CUDA used to build PyTorch *: *(\d+\.\d)", sure=True),
    _source("cuda", "cuda", r"(?<![a-z+/_-])cuda:? ?(1[1-3]\.\d)\b"),
    _source("cuda", "cu1", r"(?<![a-z/])cu(1[1-3]\d)\b"),
    _source("driver", "driver version|libcuda.so.", r"(?:driver version *: *|libcuda\.so\.)(\d{3}\.\d+(?:\.\d+)?)"),
    _source("gpu", "rtx|thor|orin|nvidia|tesla|gb10|h100|h200|h800|h20|a100|a800|a10|v100|b200|b300|l40|t4", _GPU),
    _source(
        "capability",
        "capability",
        r"(?:with CUDA|of cuda|of compute|has compute|current|device|- compute) capability:? "
        r"(?:\(CC\) |sm_)?(\d+\.?\d)",
        sure=True,
    ),
    _source("capability", "gpu-name", r"(?:gpu-name[= ]|Value ')sm_(\d{2,3})", sure=True),
    _source("libcuda_directory", "'-lcuda'", r"'-L(/(?:usr/)?lib(?:64|/\w+-linux-gnu|/wsl/lib)?)'"),
    _source("platform", "detected platform", r"Automatically detected platform (\w{1,20})"),
    _setting("model", "model|model_path", r"[\w/~.-]{2,200}(?=[\"'])"),
    _setting("dtype", "dtype", r"b?float\d\d|half"),
    _setting("quantization", "quantization", r"[\w-]{2,30}"),
    _setting("max_model_len", "max_model_len|max_seq_len|context_length", r"\d{1,9}"),
    _setting("tensor_parallel_size", "tensor_parallel_size|tp_size", r"\d{1,4}"),
    _setting("gpu_memory_utilization", "gpu_memory_utilization|mem_fraction_static", r"[01]\.\d{1,4}"),
)


class Facts:
    """What is known of one attempt to start."""

    def __init__(self, before: "Facts | None" = None) -> None:
        # Between attempts people change packages and flags, but seldom the machine.
        self._inherited = {key: value for key, value in before.known().items() if key in HARDWARE} if before else {}
        self._stated: dict[str, str] = {}
        self._sure: dict[str, str] = {}
        self.command_text = ""

    def read(self, source: Source, text: str) -> None:
        store = self._sure if source.sure else self._stated
        if source.key not in store and (match := source.pattern.search(text)):
            value = match[match.lastindex or 0]
            dotless = source.key in ("cuda", "capability") and "." not in value
            store[source.key] = f"{value[:-1]}.{value[-1]}" if dotless else value

    @property
    def command(self) -> Command | None:
        command = Command.parse(self.command_text) if self.command_text else None
        return command if command and re.search("vllm|sglang|firstlight", str(command)) else None

    def known(self) -> dict[str, str]:
        known = self._stated | self._sure
        if command := self.command:
            flags = {key: command.value("--" + key.replace("_", "-")) for key in SETTINGS}
            known |= {key: value for key, value in flags.items() if value}
        if "gpu" in known and "capability" not in known:
            if model := find_gpu_model(known["gpu"]):
                known["capability"] = "{}.{}".format(*model.capability)
            elif series := re.match(r"RTX ?([2-5]0)", known["gpu"]):
                known["capability"] = _RTX_SERIES[series[1]]
        return self._inherited | known
