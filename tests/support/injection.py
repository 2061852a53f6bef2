"""Makes kernels misbehave in every Python process that a test starts, with no hook in the product."""

import os

FAULTS = {
    "raises": "raise RuntimeError(os.environ.get('INJECTED_MESSAGE', 'Error Internal'))",
    "crashes": "os.kill(os.getpid(), signal.SIGILL)",
    "dies on token 329": "1 / int(329 not in batch.tokens)",
    "hangs": "time.sleep(600)",
    "is wrong": "result.outputs.update({name: values * 1.1 for name, values in result.outputs.items()})",
}
SOURCE = """
import os, signal, time
from firstlight.backends import dispatch

load = dispatch.load

def load_faulty(program, target, kernels, *rest, **options):
    executable = load(program, target, kernels, *rest, **options)
    if kernels.get({slot!r}) in {names!r}:
        run = executable.run

        def run_faulty(batch):
            result = run(batch)
            {fault}
            return result

        executable.run = run_faulty
    return executable

dispatch.load = load_faulty
"""


def faulty_environment(folder, slot, names, fault, **variables):
    (folder / "sitecustomize.py").write_text(SOURCE.format(slot=slot, names=names, fault=FAULTS[fault]))
    return os.environ | {"PYTHONPATH": str(folder), "FIRSTLIGHT_CACHE": str(folder / "cache"), **variables}
