"""Real Ray clusters, pinned to loopback, with usage statistics, the dashboard and cloud look-ups off."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from support.accuracy import Judge, check_served, random_prompts
from support.ranks import all_end, children, listening_hosts
from support.servers import serving

ON_RAY = ["--distributed-executor-backend", "ray", "--tensor-parallel-size", 2]


@pytest.fixture
def environment():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # short, since it holds Unix sockets
        yield {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
            "RAY_TMPDIR": folder
        }


TWO_NODES = """
import sys
from ray.cluster_utils import Cluster
cluster, sizes = Cluster(), {"num_cpus": 1, "object_store_memory": 100_000_000}
cluster.add_node(include_dashboard=False, **sizes)
second = cluster.add_node(**sizes)
print("ready", cluster.address, second.all_processes["raylet"][0].process.pid, flush=True)
sys.stdin.read()
"""


def kill_with_children(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@contextlib.contextmanager
def two_nodes(environment):
    """Yields the cluster's address, and the process that the second node's others descend from."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", TWO_NODES], env=environment, **pipes) as process:
        try:
            _, address, second = next(line for line in process.stdout if line.startswith("ready")).split()
            yield address, int(second)
        finally:
            kill_with_children(process.pid)


@pytest.mark.slow
def test_two_nodes_serve_a_sharded_model_and_losing_one_is_explained(tiny, environment):
    Path(environment["RAY_TMPDIR"], "ray_bootstrap_config.yaml").write_text("{}")  # or Ray looks up cloud metadata
    environment |= {"HOME": environment["RAY_TMPDIR"], "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    environment |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled://"}
    environment["RES_OPTIONS"] = "attempts:0"  # PyTorch's store would ask the resolver for its peers' names
    with (
        two_nodes(environment) as (address, second),
        serving(tiny, *ON_RAY, env=environment | {"RAY_ADDRESS": address}) as server,
    ):
        assert "2 ranks on 2 Ray nodes" in server.log
        check_served(server, Judge(tiny), random_prompts([5, 70]), new_tokens=15)
        kill_with_children(second)
        assert server.process.wait(90) == 1
        assert "error: The engine stopped. Rank " in server.log
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_without_a_cluster_one_starts_on_loopback_and_ends_with_the_server(tiny, environment):
    with serving(tiny, *ON_RAY, env=environment) as server:
        assert server.post("/v1/completions", {"prompt": "a"}).status_code == 200
        processes = children(server)
        assert listening_hosts(processes) == {"127.0.0.1"}
        server.process.kill()
        assert all_end(processes)
