"""The values that fill a fix in: the log's facts, numbers from its messages, and what follows from them."""

import json
import math
import re
from collections.abc import Iterable

_FIRST_CUDA = {(8, 9): "11.8", (9, 0): "12.0", (10, 0): "12.8", (10, 3): "12.9", (11, 0): "13.0", (12, 0): "12.8"}
_FIRST_CUDA[12, 1] = "12.9"
_TORCH_BUILDS = {"12.8": ("2.7", "cu128"), "12.9": ("2.9", "cu130"), "13.0": ("2.9", "cu130")}
_DRIVER_FOR_CUDA = {"11.8": 520, "12.0": 525, "12.1": 530, "12.4": 550, "12.6": 560, "12.8": 570, "12.9": 575}
_DRIVER_FOR_CUDA["13.0"] = 580
_PINNED_TORCH = {"0.5.3": "2.3.1", "0.5.4": "2.4.0", "0.8.5": "2.6.0", "0.9.1": "2.7.0", "0.10.0": "2.7.1"}
_PINNED_TORCH |= {"0.11.0": "2.8.0", "0.12.0": "2.9.0", "0.15.1": "2.9.1", "0.16.0": "2.9.1"}
_PINNED_TORCH_RANGES = ((18, 19, "2.10.0"), (20, 26, "2.11.0"), (28, 32, "2.13.0"))


class Values(dict[str, str]):
    text = ""  # the messages and tracebacks behind the finding

    def shows(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.text))

    def version(self, key: str) -> tuple[int, ...]:
        """Empty when it is unknown."""
        match = re.match(r"\d{1,9}(?:\.\d{1,9}){0,2}", self.get(key, ""))
        return tuple(map(int, match[0].split("."))) if match else ()

    def below(self, key: str, *version: int) -> bool:
        return () < self.version(key) < version

    def number(self, key: str) -> float:
        """Zero when it is unknown."""
        return float(self[key]) if re.fullmatch(r"\d{1,12}(?:\.\d+)?", self.get(key, "")) else 0


def _builds(values: Values) -> None:
    capability, vllm = values.version("capability"), values.version("vllm")
    if len(capability) == 2 and (first_cuda := _FIRST_CUDA.get((capability[0], capability[1]))):
        values["first_cuda"] = first_cuda
        if first_cuda in _TORCH_BUILDS:
            values["first_torch"], values["torch_build"] = _TORCH_BUILDS[first_cuda]
    ranged = (torch for low, high, torch in _PINNED_TORCH_RANGES if vllm[1:] and low <= vllm[1] <= high)
    if pinned := _PINNED_TORCH.get(".".join(map(str, vllm))) or next(ranged, None):
        values["pinned_torch"] = pinned
    if code := int(values.number("driver_code")):
        values["driver_cuda"] = f"{code // 1000}.{code % 1000 // 10}"
    if driver := _DRIVER_FOR_CUDA.get(values.get("needed_cuda", "")):
        values["needed_driver"] = str(driver)


def _sizes(values: Values) -> None:
    free, total = values.number("free"), values.number("total")
    if total and free / total > 0.1:
        values["free_share"] = f"{math.floor(free / total * 100 - 1) / 100:.2f}"
    if 0 < (share := values.number("gpu_memory_utilization")) < 0.95:
        values["higher_share"] = f"{min(0.95, max(0.9, share + 0.05)):.2f}"
    if (asked := values.number("asked")) > (limit := values.number("limit")) > 0:
        yarn = {"rope_type": "yarn", "factor": math.ceil(asked / limit), "original_max_position_embeddings": int(limit)}
        key = "rope_scaling" if values.below("vllm", 0, 11, 1) or values["engine"] == "SGLang" else "rope_parameters"
        values["yarn"] = json.dumps({key: yarn})
    heads, ways = int(values.number("heads")), int(values.number("ways"))
    if heads and 1 < ways <= 4096:
        values["fitting_ways"] = str(max(size for size in range(1, ways) if heads % size == 0))
    if 0 < (port := int(values.number("port"))) < 65535:
        values["next_port"] = str(port + 1)


def derive(facts: dict[str, str], captures: Iterable[str], messages: str, context: str) -> Values:
    values = Values(facts)
    values.text = f"{messages}\n{context}"
    for pattern in captures:
        if match := re.search(pattern, messages):
            values.update({name: value[:200] for name, value in match.groupdict().items() if value})
    sglang = ("vllm" not in facts and "sglang" in facts) or values.shows(r"sglang|sgl_kernel|mem.fraction.static")
    values["engine"], values["package"] = ("SGLang", "sglang") if sglang else ("vLLM", "vllm")
    release = facts.get(values["package"], "")
    values["requirement"] = values["package"] + (f"=={release}" if re.fullmatch(r"[\d.]+(post\d)?", release) else "")
    if python := re.search(r"python(3\.\d+)", values.text):
        values["python"] = python[1]
    _builds(values)
    _sizes(values)
    return values
