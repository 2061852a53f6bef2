import json

import pytest

from firstlight import LLM
from firstlight.backends.backend import Target
from firstlight.backends.chains import PRODUCT_SLOTS
from firstlight.probing import selection
from firstlight.probing.cases import standard_examples
from support import checkpoints
from support.injection import faulty_environment
from support.kernels import NATIVE, PRODUCTS
from support.servers import run, serving

SLOTS = standard_examples(Target())
needs_two = pytest.mark.skipif(len(NATIVE) < 2, reason="this CPU runs only one kernel set")


@needs_two
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("raises", "RuntimeError: Error Internal"),
        ("crashes", "it crashed: its process was killed by SIGILL"),
        ("hangs", "it hung for 3 seconds"),
        ("is wrong", "wrong numbers: out has"),
    ],
)
def test_a_faulty_kernel_is_passed_over_with_its_reason(tiny, tmp_path, fault, reason):
    environment = faulty_environment(tmp_path, "linear", PRODUCTS[:1], fault, FIRSTLIGHT_PROBE_SECONDS="3")
    with serving(tiny, env=environment) as server:
        assert f"{PRODUCTS[0]} for linear: {reason}" in server.log
        assert f"{PRODUCTS[1]}: " in server.log
        assert json.loads(run("plan", tiny, "--json", env=environment).stdout)["kernels"]["linear"] == PRODUCTS[1]
        assert server.post("/v1/completions", {"prompt": "a"}).status_code == 200


def test_when_no_kernel_works_every_reason_is_given(tiny, tmp_path):
    folder, _ = checkpoints.write_fp8(tiny, tmp_path, "block")
    result = run("serve", folder, "--port", "0", env=faulty_environment(tmp_path, "linear_fp8", NATIVE, "raises"))
    assert result.stderr.startswith("error[fp8-kernel-unsupported]: ")
    assert result.stderr.count("Error Internal") == len(NATIVE)


@needs_two
def test_a_failure_is_not_remembered(tiny, tmp_path):
    environment = faulty_environment(tmp_path, "norm", NATIVE[:1], "raises")
    before = json.loads(run("plan", tiny, "--json", env=environment).stdout)
    after = json.loads(run("plan", tiny, "--json", env=environment | {"PYTHONPATH": ""}).stdout)
    assert (before["kernels"]["norm"], after["kernels"]["norm"]) == (NATIVE[1], NATIVE[0])


def test_a_pass_is_remembered(monkeypatch):
    first = selection.judge(SLOTS, Target())
    monkeypatch.setattr(selection.Prober, "failure", lambda *_: pytest.fail("probed again"))
    assert selection.judge(SLOTS, Target()) == first


def test_a_model_is_probed_at_its_own_shapes_and_a_new_shape_again(tmp_path, monkeypatch):
    probed, failure = [], selection.Prober.failure

    def noting(prober, kernel, examples):
        probed.extend((example.op, json.loads(example.shape)) for example in examples)
        return failure(prober, kernel, examples)

    monkeypatch.setattr(selection.Prober, "failure", noting)
    for size in (88, 104):
        probed.clear()
        LLM(checkpoints.write_random(tmp_path / str(size), "qwen3", head_dim=size, num_hidden_layers=1))
        assert [shape["dim"] for op, shape in probed if op in ("rope", "attention")] == [size, size]
    assert "sample" not in dict(probed)


def test_selftest_runs_every_kernel_and_can_fail(tmp_path):
    healthy = run("selftest")
    partial_sets = set(PRODUCTS) - {*NATIVE, "torch.plain"}
    expected = len(SLOTS) * len(NATIVE) + len(PRODUCT_SLOTS) * len(partial_sets)
    assert (healthy.returncode, healthy.stdout.count("passed")) == (0, expected)
    faulty = run("selftest", env=faulty_environment(tmp_path, "attention", NATIVE[-1:], "is wrong"))
    assert (faulty.returncode, "wrong numbers" in faulty.stdout) == (1, True)
