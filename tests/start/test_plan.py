import json

import pytest

from firstlight import LLM, SamplingParams
from firstlight.cli.main import main
from firstlight.hardware import host
from support import checkpoints, configs
from support.accuracy import random_prompts
from support.same_bits import fingerprint

GIB = 2**30


@pytest.fixture
def plan(tmp_path, capsys):
    def run(model, *flags):
        folder = configs.write_config(tmp_path, model) if isinstance(model, dict) else model
        status = main(["plan", str(folder), "--json", *flags])
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)

    return run


def test_the_arithmetic_of_a_healthy_vllm_start_on_two_a10s(plan):
    """vLLM 0.10 logged 0.566 GiB of weights a rank, and 291,552 tokens in 15.57 GiB."""
    flags = ["--gpus", "4xA10", "-tp", "2", "--gpu-memory-utilization", "0.8", "--max-model-len", "4096"]
    result = plan(configs.QWEN3_06B, *flags)
    assert result["weight_bytes_per_device"] / GIB == pytest.approx(0.566, rel=0.02)
    assert result["kv_cache_tokens"] == pytest.approx(291_552, rel=0.02)
    same_cache = plan(configs.QWEN3_06B, *flags, "--kv-cache-memory-bytes", "15.57G")
    assert same_cache["kv_cache_tokens"] == pytest.approx(291_552, abs=64)
    assert same_cache["max_concurrency"] == pytest.approx(71.18, abs=0.02)


def test_llama_405b_fits_eight_h800s_only_in_fp8(plan):
    result = plan(configs.LLAMA_405B_FP8, "--gpus", "8xH800", "-tp", "8", "--gpu-memory-utilization", "0.9")
    assert result["weight_bytes_per_device"] * 8 == pytest.approx(487e9, rel=0.005)
    assert result["kv_cache_bytes_per_device"] * 8 == result["kv_cache_tokens"] * 504 * 1024
    assert result["max_model_len"] == 131072
    assert {name.split(".")[0] for name in result["kernels"].values()} == {"torch", "triton"}
    assert "error[gpu-out-of-memory]" in plan(configs.LLAMA_405B, "--gpus", "8xH800")
    assert "error[not-enough-gpus]" in plan(configs.LLAMA_405B_FP8, "--gpus", "4xH800", "-tp", "8")


def test_kernels_follow_the_gpu(plan):
    assert plan(configs.QWEN3_32B_FP8, "--gpus", "RTX PRO 6000")["kernels"]["linear_fp8"] == "triton.w8a8"
    assert plan(configs.QWEN3_32B_FP8, "--gpus", "2xA100-40GB")["kernels"]["linear_fp8"] == "triton.w8a16"
    assert plan(configs.QWEN3_06B, "--gpus", "T4")["dtype"] == "float16"
    assert "error[dtype-unsupported]" in plan(configs.QWEN3_06B, "--gpus", "T4", "--dtype", "bfloat16")


def test_the_suggested_yarn_override_works(plan, monkeypatch):
    flags = ["--gpus", "RTX-PRO-6000", "--max-model-len", "64000"]
    refusal = plan(configs.QWEN3_32B_FP8, *flags)
    assert refusal.startswith(
        "error[max-model-len-too-large]: --max-model-len is 64,000, but this model has only 40,960"
    )
    override = refusal.split("--hf-overrides '")[1].split("'")[0]
    assert json.loads(override)["rope_scaling"]["original_max_position_embeddings"] == 32768
    assert plan(configs.QWEN3_32B_FP8, *flags, "--hf-overrides", override)["max_model_len"] == 64000
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    assert "poor output" in plan(configs.QWEN3_32B_FP8, *flags)["notices"][0]


def test_the_context_is_the_longest_that_fits(plan):
    fitted = plan(configs.QWEN3_06B, "--kv-cache-memory-bytes", "1G")
    longest = fitted["max_model_len"]
    assert longest == pytest.approx(GIB / (112 * 1024), rel=0.01)
    assert f"{longest:,} tokens, the longest that fits" in fitted["notices"][0]
    refusal = plan(configs.QWEN3_06B, "--kv-cache-memory-bytes", "1G", "--max-model-len", str(longest + 1))
    assert "error[kv-cache-too-small]" in refusal
    assert f"--max-model-len {longest}," in refusal


def test_a_windowed_layer_stops_growing_at_its_window(plan, family):
    def per_sequence(context):
        pools = plan(family("gemma4 unified"), "--max-model-len", str(context))["state"]
        return {pool["window"]: pool["bytes_per_sequence"] for pool in pools}

    short, long = per_sequence(128), per_sequence(2048)
    assert (long[21], long[None]) == (short[21], 16 * short[None])
    assert short[21] == 3 * 16 * (2 * 2 + 1) * 2 * 32 * 2  # three blocks of two layers' heads, and a spare head


def test_a_long_sequence_runs_in_a_cache_that_holds_only_its_window(tmp_path):
    folder = checkpoints.write_random(tmp_path, "mistral", sliding_window=40)
    settings = {"max_model_len": 2048, "max_num_batched_tokens": 32, "kv_cache_memory_bytes": "150K"}
    llm, params = LLM(folder, **settings), SamplingParams(seed=0, max_tokens=40, logprobs=0, ignore_eos=True)
    assert llm._engines[0].scheduler.limits.blocks == {40: 7}
    found, expected = (item.generate(random_prompts([2000]), params, use_tqdm=False)[0] for item in (llm, LLM(folder)))
    assert fingerprint(found) == fingerprint(expected)


def test_the_table_names_each_kind_of_state(family, capsys):
    for name, words in (("gpt-oss", "window of 19 tokens: "), ("qwen3.5", "recurrent state: ")):
        assert main(["plan", str(family(name))]) == 0
        assert words in capsys.readouterr().out


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4 edge"])
@pytest.mark.parametrize("stages", ["1", "2"])
def test_pools_stay_within_the_cache_and_the_suggested_context_fits(plan, family, name, stages):
    flags = ["--kv-cache-memory-bytes", "600K", "-pp", stages]
    assert 0 < plan(family(name), *flags)["kv_cache_bytes_per_device"] <= 600 * 1024
    refusal = plan(family(name), *flags, "--max-model-len", "2048")
    longest = int(refusal.split("--max-model-len ")[1].split(",")[0])
    assert plan(family(name), *flags, "--max-model-len", str(longest))["kv_cache_bytes_per_device"] <= 600 * 1024
    assert "kv-cache-too-small" in plan(family(name), *flags, "--max-model-len", str(longest + 1))


def test_working_memory_counts_each_threads_scratch(plan, tiny):
    few, many = (plan(tiny, "--threads", count)["working_bytes_per_device"] for count in ("1", "33"))
    assert many - few > 32 * 2**20


def test_sizes_that_cannot_split_list_those_that_can(plan):
    assert "use one of these sizes: 1, 2, 4, 8, 16\n" in plan(configs.QWEN3_06B, "--gpus", "4xA10", "-tp", "3")


def test_a_config_alone_gives_the_sizes_that_the_headers_give(plan, tiny, tmp_path):
    folder, _ = checkpoints.write_fp8(tiny, tmp_path, "channel")
    stored, declared = plan(folder), plan(json.loads((folder / "config.json").read_text()))
    assert stored["weight_bytes_per_device"] == declared["weight_bytes_per_device"]
    assert all(name.startswith("cpu.") for name in stored["kernels"].values())


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/app",
            "sys/fs/cgroup/pod/app/memory.max": "max",
            "sys/fs/cgroup/pod/memory.max": "1000",
            "sys/fs/cgroup/pod/memory.current": "900",
            "sys/fs/cgroup/pod/memory.stat": "active_file 100\ninactive_file 200",
            "sys/fs/cgroup/pod/cpu.max": "150000 100000",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "900",
            "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 300",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "150000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
        },
    ],
)
def test_cgroup_limits(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert host.available_memory(tmp_path) == (400, "under the cgroup's limit")
    assert (host.cpu_quota(tmp_path), host.usable_cores(tmp_path)) == (1.5, 1)


@pytest.mark.parametrize("dtype", ["half", "float32"])
def test_without_pytorch_another_type_gets_the_native_kernels_and_a_notice(plan, monkeypatch, dtype):
    monkeypatch.setattr("firstlight.startup.devices.find_spec", lambda _: None)
    found = plan(configs.QWEN3_06B, "--device", "cpu", "--dtype", dtype)
    assert found["dtype"] == "bfloat16"
    assert sum("needs PyTorch" in notice for notice in found["notices"]) == 1
