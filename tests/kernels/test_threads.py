"""Many threads on few cores: how work is divided, where threads and weights go, and that none of it changes a bit."""

import contextlib
import json
import math
import os
from array import array

import numpy as np
import pytest

from firstlight import LLM
from firstlight.backends.cpu import memory, tape
from firstlight.hardware import host
from firstlight.hardware.placement import Placement, place_threads
from firstlight.ir import ops
from firstlight.ir.state import blocks_for
from firstlight.runner.batching import BatchBuilder, Draw
from support import checkpoints, configs
from support.kernels import NATIVE, agree, example, load, tiers

THREADS = 64
HAND_OFF_BYTES = 64 << 10  # an op that reads less is done in about the time that sharing it out would take


def write_zeros_in_the_shape_of_qwen3_8b(folder, vocabulary=32768):
    """One layer, in a file that takes no room. A small vocabulary is the harder one to divide."""
    shapes = {"q": (4096, 4096), "k": (1024, 4096), "v": (1024, 4096), "o": (4096, 4096)}
    layer = {f"self_attn.{name}_proj": shape for name, shape in shapes.items()}
    layer |= {"mlp.gate_proj": (12288, 4096), "mlp.up_proj": (12288, 4096), "mlp.down_proj": (4096, 12288)}
    layer |= {"self_attn.q_norm": (128,), "self_attn.k_norm": (128,)}
    layer |= {"input_layernorm": (4096,), "post_attention_layernorm": (4096,)}
    tensors = {f"layers.0.{name}": shape for name, shape in layer.items()}
    header, end = {}, 0
    for name, shape in (tensors | {"embed_tokens": (vocabulary, 4096), "norm": (4096,)}).items():
        offsets = [end, end := end + 2 * math.prod(shape)]
        header[f"model.{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode().ljust(4088)
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(folder / "model.safetensors", 8 + len(text) + end)
    checkpoints.write_tokenizer(folder)
    sizes = configs.shape(1, 4096, 12288, 32, 8) | {"vocab_size": vocabulary, "tie_word_embeddings": True}
    return configs.write_config(folder, configs.QWEN3 | sizes)


def bytes_read(op, context):
    if isinstance(op, ops.Attention):
        return context * op.cache.heads * op.cache.dim * 4
    if isinstance(op, ops.Linear):
        return sum(matrix.size(2) for matrix in op.projection.matrices)
    return sum(4 * value.width for value in op.reads)


def busy_share(tasks):
    """Of the threads' time, if tasks take equally long."""
    return tasks / (math.ceil(tasks / THREADS) * THREADS)


@pytest.mark.slow
def test_no_op_of_a_one_row_step_leaves_a_quarter_of_64_threads_idle(tmp_path):
    folder = write_zeros_in_the_shape_of_qwen3_8b(tmp_path)
    llm = LLM(folder, threads=THREADS, max_model_len=32768, max_num_batched_tokens=16, kv_cache_memory_bytes="200M")
    runner = llm._engines[0].workers.runner
    played, idle, judged = runner.executable.native_ops, [], set()
    for context in (100, 512, 600, 1500, 3000, 4200, 10_000, 32_000):
        builder, table = BatchBuilder(), array("i", range(blocks_for(context)))
        builder.add([5], context - 1, {0: table}, [Draw(temperature=1, top_p=0.9)])
        batch = builder.build()
        runner.step(batch)  # which adds the angles
        for op, jobs in zip(played, runner.executable.count_tasks(batch), strict=True):
            if bytes_read(op, context) >= HAND_OFF_BYTES:
                judged.add(op.name)
                idle += [(op.name, context, jobs)] * (min(map(busy_share, jobs), default=0) < 0.75)
    assert judged == {"linear", "attention", "sample"}
    assert idle == []


@pytest.mark.parametrize("kernel", tiers(NATIVE))
@pytest.mark.parametrize("fp8_cache", [False, True])
@pytest.mark.parametrize(
    "shape", [{"group": 4}, {"group": 7, "dim": 72, "sinks": True}, {"group": 12, "dim": 64, "window": 600}], ids=str
)
def test_every_way_of_dividing_attention_gives_the_same_bits(kernel, shape, fp8_cache):
    case = example(ops.Attention, [[500, 9], [1, 0], [600, 0], [1, 1], [1, 0], [3, 0]], **shape)
    results, ways = [], set()
    for threads in (1, 2, 7, 70):
        executable = load(case, kernel, threads, fp8_cache=fp8_cache)
        results.append([executable.run(batch).outputs["out"] for batch in case.batches])
        ways.add(tuple(executable.count_tasks(case.batches[-2])[-1]))
    assert len(ways) == 4
    for other in results[1:]:
        np.testing.assert_equal(other, results[0])


@pytest.mark.parametrize("kernel", tiers(NATIVE))
def test_a_row_draws_the_same_alone_on_many_threads_as_among_others(kernel):
    logits = np.random.default_rng(0).normal(0, 3, (1, 20_001)).astype(np.float32)
    case = example(ops.Sample, [2], vocabulary=logits.size)
    executable = load(case, kernel, 5)
    for draw in (
        Draw(logprobs=3),
        Draw(temperature=1, top_p=0.8, logprobs=3),
        Draw(temperature=2, top_k=90, logprobs=3),
    ):
        found = []
        for rows in (1, 2):
            builder = BatchBuilder()
            for _ in range(rows):
                builder.add([0], 0, {}, [draw])
            batch = builder.build()
            batch.inputs["logits"] = logits
            drawn = executable.run(batch).samples
            found.append([part[0] for name, part in vars(drawn).items() if isinstance(part, np.ndarray)])
            assert (max(executable.count_tasks(batch)[0]) == 5) == (rows == 1)
        np.testing.assert_equal(*found)


def test_every_task_runs_with_more_threads_than_one_word_of_the_mask_holds():
    agree(example(ops.Norm, [1, 20, 520, 1100, 9], size=16), NATIVE[0], threads=130)


@pytest.fixture
def two_sockets(tmp_path):
    """CPUs n and n + 6 share a core, and cores take turns between two nodes."""
    for cpu in range(12):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}"
        (folder / f"node{cpu % 2}").mkdir(parents=True)
        (folder / "topology").mkdir()
        (folder / "topology/thread_siblings_list").write_text(f"{cpu % 6},{cpu % 6 + 6}")
    return tmp_path


@pytest.mark.parametrize(
    ("threads", "cpus", "nodes"),
    [
        (6, range(12), ((0, 2, 4), (1, 3, 5))),
        (3, [0, 1, 2], ((0, 2), (1,))),
        (2, [1, 3, 7, 9], ((1, 3),)),
        (4, range(12), ()),  # others may be using the machine
        (12, range(12), ()),
        (3, [0, 2, 4], ()),
    ],
)
def test_threads_that_have_all_the_cores_get_one_each_node_by_node(two_sockets, threads, cpus, nodes):
    assert place_threads(threads, list(cpus), two_sockets) == Placement(nodes)


def test_each_node_touches_the_share_of_a_matrix_that_its_threads_start_on(two_sockets, monkeypatch):
    touched = {}
    monkeypatch.setattr(memory, "_touch_from", lambda cpus, part: touched.update({cpus: (part.ctypes.data, len(part))}))
    panels = memory.SpreadArena(place_threads(3, [0, 1, 2], two_sockets)).zeros((6, 1 << 18), np.float32)
    assert touched == {(0, 2): (panels.ctypes.data, 4 << 20), (1,): (panels[4].ctypes.data, 2 << 20)}


@pytest.mark.skipif(len(host.allowed_cpus()) < 2, reason="needs two CPUs")
def test_workers_are_pinned_and_the_caller_gets_its_cpus_back(monkeypatch):
    first, second, *_ = allowed = host.allowed_cpus()
    monkeypatch.setattr(tape, "place_threads", lambda *_: Placement(((first,), (second,))))
    case, before = example(ops.Linear, [3], inputs=1024, outputs=[512]), set(os.listdir("/proc/self/task"))
    agree(case, NATIVE[0])
    executable = load(case, NATIVE[0])
    executable.run(case.batches[0])
    masks = []
    for thread in set(os.listdir("/proc/self/task")) - before:
        with contextlib.suppress(ProcessLookupError):  # one that touched memory, and was just ending
            masks.append(os.sched_getaffinity(int(thread)))
    assert {second} in masks
    assert host.allowed_cpus() == allowed
