"""The native code under sanitizers, on Arm, and on x86 CPUs with fewer instructions than this one."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from firstlight.backends.backend import Target
from firstlight.backends.chains import PRODUCT_SLOTS
from firstlight.backends.cpu import abi
from firstlight.ir import ops
from firstlight.ir.blocks import dense_rows
from firstlight.probing.cases import probe_case, standard_examples
from support import emulation
from support.kernels import PRODUCTS, agree, example
from support.strategies import SCHEMES

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
CROSS_COMPILER = "aarch64-linux-gnu-g++"


def build(folder, *options):
    cmake = shutil.which("cmake", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    subprocess.run([cmake, "-S", ROOT, "-B", folder, "-DFIRSTLIGHT_STRICT=ON", *options], check=True)
    subprocess.run([cmake, "--build", folder, "--parallel", str(os.cpu_count())], check=True)
    return folder / abi.LIBRARY_NAME


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing) or platform.machine() != "x86_64", reason=f"needs x86-64 and {programs}")


def test_odd_shapes_are_clean_under_sanitizers_and_so_is_amx_on_stand_ins(tmp_path):
    absent = ";".join(name for name in abi.INSTRUCTION_SETS if f"cpu.{name}" not in [*PRODUCTS, "cpu.amx"])
    library = build(
        tmp_path, "-DFIRSTLIGHT_SANITIZE=ON", "-DFIRSTLIGHT_AMX_STAND_INS=ON", f"-DFIRSTLIGHT_UNCHECKED={absent}"
    )
    runtimes = [subprocess.getoutput(f"c++ -print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    variables = {"FIRSTLIGHT_LIBRARY": str(library), "LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    tests = [Path(__file__).with_name(name) for name in ("test_ops.py", "test_products.py", "test_sampling.py")]
    tests.append(ROOT / "tests/adapters/test_adapter_kernels.py")
    chosen = "(cpu. or borrows) and not follow"
    command = [sys.executable, "-m", "pytest", "-p", "support.guarded_memory", "-svv", "-k", chosen, *tests]
    result = subprocess.run(command, env=os.environ | variables, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:] + result.stdout[-3000:]
    assert platform.machine() != "x86_64" or "test_linear[cpu.amx] PASSED" in result.stdout


def emulated_cases():
    yield from (probe_case(item) for own in standard_examples(Target()).values() for item in own)
    for encoding in ("float", "fp8", "int8", "int4", *(scheme.to_json() for scheme in SCHEMES)):
        yield example(ops.Linear, [1, 3, 7, 50], inputs=1100, outputs=[37], encoding=encoding, group=24, bias=True)
    yield example(ops.Rope, [[515, 1], [1, 2]], key_heads=1, group=3, dim=24, window=260)


@needs(CROSS_COMPILER, "qemu-aarch64")
def test_arm_under_qemu(tmp_path, monkeypatch):
    system = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", f"-DCMAKE_CXX_COMPILER={CROSS_COMPILER}"]
    emulator = ["qemu-aarch64", "-cpu", "max", "-L", "/usr/aarch64-linux-gnu"]
    with emulation.library_under(emulator, CROSS_COMPILER, build(tmp_path, *system), tmp_path, monkeypatch):
        for case in emulated_cases():
            is_product = case.program.slots[0] in PRODUCT_SLOTS
            for kernel in ("cpu.neon", "cpu.dot", "cpu.i8mm")[: 3 if is_product else 1]:
                agree(case, kernel)
                if is_product:
                    agree(case, kernel, int8_inputs=True)


def without_subnormal_halves(scheme, codes, grids):
    """While denormals are flushed, qemu 7.2 reads these as zeros. The hardware's vcvtph2ps does not."""
    least = np.finfo(np.float16).tiny
    normal = [np.copysign(np.maximum(abs(grid), least), grid) if grid.dtype == np.float16 else grid for grid in grids]
    return dense_rows(scheme, codes, normal)


@needs("qemu-x86_64")
@pytest.mark.parametrize(("cpu", "sets"), [("Nehalem", ["plain"]), ("Haswell", ["avx2", "plain"])])
def test_older_x86_cpus_under_qemu(tmp_path, monkeypatch, cpu, sets):
    monkeypatch.setattr("firstlight.ir.examples.dense_rows", without_subnormal_halves)
    with emulation.library_under(["qemu-x86_64", "-cpu", cpu], "c++", abi.library_path(), tmp_path, monkeypatch):
        assert [name for name in abi.INSTRUCTION_SETS if abi.kernel_set(name)] == sets
        for case in emulated_cases():
            agree(case, f"cpu.{sets[0]}")
