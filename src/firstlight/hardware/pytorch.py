"""What an interpreter's PyTorch is, learnt without importing it into this process."""

import re
from dataclasses import dataclass
from pathlib import Path

from firstlight.errors import Cause
from firstlight.hardware.child import Failure, run_probe
from firstlight.hardware.compatibility import driver_runs, runs_on
from firstlight.hardware.fatbin import gpu_code
from firstlight.hardware.gpu_catalogue import Capability
from firstlight.hardware.gpus import Driver, Gpu, gpu_from_facts
from firstlight.hardware.interpreter import Interpreter

CUDA_LIBRARY = re.compile(r"lib(cu(dart|blas|dnn|fft|rand|solver|sparse|pti|file)|nv(rtc|JitLink|shmem|Tools)|nccl)")
# The first that matches the failure's text names it.
_IMPORT_FAILURES = {
    r"(GLIBCXX|CXXABI|GLIBC)_[\d.]+' not found": Cause.SYSTEM_LIBRARY_TOO_OLD,
    r"undefined symbol: _*(nccl|nv|cu)": Cause.CUDA_LIBRARY_CONFLICT,
    r"undefined symbol: _Z\w*?(3c10|2at|5torch)": Cause.TORCH_ABI_MISMATCH,
    CUDA_LIBRARY.pattern + r"\S* (cannot open|not found)": Cause.CUDA_RUNTIME_MISSING,
    r"SIGILL": Cause.CPU_INSTRUCTION_UNSUPPORTED,
    r"ModuleNotFoundError|cannot import name|(?i:numpy)": Cause.PACKAGE_VERSION_CONFLICT,
}


def import_cause(failure: Failure) -> Cause | None:
    return next((cause for pattern, cause in _IMPORT_FAILURES.items() if re.search(pattern, failure.detail)), None)


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: str | None
    hip: str | None
    archs: tuple[str, ...]  # empty if there are none, or if they could not be learnt
    failure: Failure | None  # of `import torch`; the fields above then come from its files
    loaded: tuple[Path, ...] = ()  # the shared libraries in a process that has imported it
    gpus: tuple[Gpu, ...] = ()

    @property
    def lacks_cuda(self) -> bool:
        return not self.cuda and not self.archs

    def lacks_code_for(self, capability: Capability) -> bool:
        """False where the build's architectures are not known."""
        return bool(self.archs) and not runs_on(self.archs, capability)

    def is_too_new_for(self, driver: Driver) -> bool:
        """A build that has listed the GPUs runs on the driver, whatever their versions say."""
        return not self.gpus and not driver_runs(driver.cuda_major, self.cuda or "")


def _assigned(source: str, name: str) -> str | None:
    found = re.search(rf"""^{name}\b[^=\n]*= *['"]([^'"\n]+)""", source, re.MULTILINE)
    return found[1] if found else None


def find_torch(interpreter: Interpreter, ask_gpus: bool = False, seconds: float = 20) -> TorchBuild | None:
    """None if it is not installed. `ask_gpus` starts CUDA in the child, to list the GPUs as PyTorch sees them."""
    package = interpreter.packages.get("torch")
    if package is None:
        return None
    answer = run_probe("pytorch", [interpreter.executable], ["gpus"] if ask_gpus else [], seconds)
    facts, source = answer.facts, package.source("version.py")
    version = facts.get("version") or _assigned(source, "__version__") or package.version or "unknown"
    cuda, hip = (facts.get(name) or _assigned(source, name) for name in ("cuda", "hip"))
    if not cuda and (tag := re.search(r"\+cu(\d+)(\d)\b", version)):
        cuda = f"{tag[1]}.{tag[2]}"
    library = package.file("lib/libtorch_cuda.so")
    archs = tuple(facts.get("archs") or (gpu_code(library) if library else ()))
    failure = Failure("error", facts["error"].strip()[:500]) if "error" in facts else answer.failure
    return TorchBuild(
        version,
        str(cuda) if cuda else None,
        str(hip) if hip else None,
        archs,
        None if facts.get("imported") else failure,
        tuple(map(Path, facts.get("loaded", ()))),
        tuple(map(gpu_from_facts, facts.get("gpus", ()))),
    )
