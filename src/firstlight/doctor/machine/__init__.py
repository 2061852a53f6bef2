"""The doctor without a log: it examines a machine and a Python environment before anything fails."""

from firstlight.doctor.finding import Finding, Report, Text
from firstlight.doctor.machine.basics import check_firstlight, check_interpreter, check_shared_memory
from firstlight.doctor.machine.driver import check_driver, check_gpu_use
from firstlight.doctor.machine.extensions import check_extensions
from firstlight.doctor.machine.pytorch import check_torch_build, check_torch_import
from firstlight.doctor.machine.survey import survey
from firstlight.doctor.machine.triton import check_compiler, check_libcuda_link, check_ptxas

# In the order in which a start would meet them.
_CHECKS = (
    check_interpreter,
    check_driver,
    check_torch_import,
    check_torch_build,
    check_extensions,
    check_compiler,
    check_libcuda_link,
    check_ptxas,
    check_shared_memory,
    check_gpu_use,
    check_firstlight,
)


def examine(python: str | None) -> Report:
    """Examine this machine with the environment of `python`, or with our own."""
    machine = survey(python)
    remarks = [remark for check in _CHECKS for remark in check(machine)]
    return Report(
        findings=tuple(remark for remark in remarks if isinstance(remark, Finding)),
        facts=machine.facts(),
        notes=tuple(remark for remark in remarks if isinstance(remark, Text)),
    )
