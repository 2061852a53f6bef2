import subprocess
import sys

import pytest

from firstlight.doctor.machine import examine
from firstlight.errors import Cause, StartError
from firstlight.hardware.child import Failure
from firstlight.hardware.interpreter import find_interpreter
from firstlight.hardware.pytorch import find_torch
from support.machines import build_library


def test_this_environment_is_healthy_and_nothing_heavy_is_imported():
    script = (
        "import sys; from firstlight.doctor.machine import examine\n"
        "print(examine(None).findings, {'torch', 'numpy', 'firstlight.engine'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "() set()\n"


@pytest.mark.parametrize(
    ("on_import", "cause", "seen"),
    [
        ("raise ImportError('libcudnn.so.9: cannot open shared object file')", Cause.CUDA_RUNTIME_MISSING, "libcudnn"),
        ("raise ImportError('undefined symbol: ncclCommRegister')", Cause.CUDA_LIBRARY_CONFLICT, "ncclCommRegister"),
        ("import no_such_module", Cause.PACKAGE_VERSION_CONFLICT, "no_such_module"),
        ("import os; os.kill(os.getpid(), 4)", Cause.CPU_INSTRUCTION_UNSUPPORTED, "SIGILL"),
        ("import ctypes; ctypes.string_at(0)", Cause.UNKNOWN, "SIGSEGV"),
        ("import os; os.write(1, b'\\xff'); os._exit(0)", Cause.UNKNOWN, "without an answer"),
    ],
)
def test_an_import_that_fails(env, on_import, cause, seen):
    env.add_torch(on_import=on_import)
    report = examine(env.python)
    (found,) = report.findings
    assert found.cause is cause
    assert seen in found.evidence[0].text
    assert report.facts["torch cuda"] == "13.0"


def test_an_import_that_hangs(env):
    env.add_torch(on_import="import signal; signal.pause()")
    torch = find_torch(find_interpreter(env.python), seconds=0.5)
    assert (torch.version, torch.failure) == ("2.9.0+cu130", Failure("timeout", "0.5 seconds"))


def test_torch_without_its_runtime_is_one_finding(env, tmp_path):
    runtime = build_library(tmp_path / "libcudart.so.11.0")
    library = build_library(env.site / "torch/lib/libtorch_global_deps.so", needs=[runtime])
    env.add_torch("2.7.0+cu118", "11.8", on_import=f"import ctypes; ctypes.CDLL({str(library)!r})")
    (found,) = examine(env.python).findings
    assert found.cause is Cause.CUDA_RUNTIME_MISSING
    assert "torch==2.7.0 --index-url https://download.pytorch.org/whl/cu118" in found.fixes[0].en


def test_an_interpreter_that_crashes_as_it_starts(env):
    env.write("broken.pth", "import os; os.abort()")
    (found,) = examine(env.python).findings
    assert "SIGABRT" in found.evidence[0].text


def test_nothing_is_written_and_the_working_folder_is_not_imported(env, tmp_path, monkeypatch):
    env.add_torch(on_import="print('noise', end='')")
    (tmp_path / "json.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    before = set(tmp_path.rglob("*"))
    report = examine(str(env.folder))
    assert (report.findings, report.facts["torch"]) == ((), "2.9.0+cu130")
    assert set(tmp_path.rglob("*")) == before


def test_firstlight_without_its_kernels(env):
    env.add_package("firstlight", "0.1.0")
    assert [found.cause for found in examine(env.python).findings] == [Cause.COMPILER_MISSING]
    build_library(env.site / "firstlight/backends/cpu/libfirstlight_kernels.so")
    assert examine(env.python).findings == ()


@pytest.mark.parametrize("python", ["", "/no/such/python", "/etc", "/bin/true", "/bin/false", __file__])
def test_a_wrong_python(python):
    with pytest.raises(StartError, match="--python") as raised:
        examine(python)
    assert raised.value.cause is Cause.BAD_ARGUMENT
