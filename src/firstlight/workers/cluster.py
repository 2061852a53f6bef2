"""Ranks as Ray actors, in a placement group of a cluster that is joined, or else started on this machine."""

import contextlib
import logging
import os
import site
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from firstlight.children import descendants, end_with_this_process
from firstlight.errors import Cause, StartError
from firstlight.hardware.host import cache_folder
from firstlight.hardware.network import LOOPBACK
from firstlight.workers.base import RankLostError
from firstlight.workers.rank import Rank

PLACEMENT_SECONDS = 30
QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}


class _Actor(Rank):
    def __init__(self, variables: dict[str, str]) -> None:
        super().__init__()
        os.environ.update(variables)

    def locate(self) -> tuple[str, str, str]:
        """Its machine, its Ray node and its address."""
        machine = Path("/proc/sys/kernel/random/boot_id").read_text()
        return machine, ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()


class RayHandle:
    def __init__(self, actor: Any, machine: str, node: str, address: str) -> None:
        self._actor, self.machine, self.node, self.address = actor, machine, node, address

    def call(self, method: str, *arguments: Any) -> "Future[Any]":
        return self._answer(self._actor.perform.remote(method, arguments))

    def pulse(self) -> "Future[int]":
        return self._answer(self._actor.pulse.options(concurrency_group="pulse").remote())

    def close(self) -> None:
        if ray.is_initialized():
            ray.kill(self._actor)

    def _answer(self, reference: Any) -> "Future[Any]":
        def relay(done: "Future[Any]") -> None:
            if error := done.exception():
                reason = f"its process or its Ray node died ({type(error).__name__})"
                answer.set_exception(RankLostError(f"on {self.address} was lost: {reason}"))
            else:
                answer.set_result(done.result())

        answer: Future[Any] = Future()
        reference.future().add_done_callback(relay)
        return answer


@contextlib.contextmanager
def _variables(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


def _stay_on_loopback() -> None:
    """Otherwise Ray learns its own address by routing to a public DNS server. It reads the variable only on import."""
    ray_constants.ENABLE_RAY_CLUSTER = False


def _start_locally() -> None:
    """Even with usage statistics off, Ray asks cloud metadata servers where it runs, unless its home has this file."""
    home = cache_folder() / "ray"
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    _stay_on_loopback()
    private = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with _variables(HOME=str(home), PYTHONUSERBASE=site.getuserbase(), **private):
        ray.init("local", include_dashboard=False, object_store_memory=1 << 28, **QUIET)


def _connect() -> bool:
    """Whether the cluster is firstlight's own."""
    if ray.is_initialized():
        return False
    address = os.environ.get("RAY_ADDRESS") or "auto"
    if address.startswith((f"{LOOPBACK}:", "localhost:")):
        _stay_on_loopback()
    try:
        ray.init(address, **QUIET)
    except Exception as error:  # Ray raises all sorts
        if address == "auto" and isinstance(error, ConnectionError):
            _start_locally()
            return True
        message = f"The Ray cluster at {address} cannot be joined: {' '.join(str(error).split()):.300}"
        raise StartError(Cause.NCCL_COMMUNICATION, message, "check `ray status`, and RAY_ADDRESS") from error
    return False


class Cluster:
    """`handles` are ordered by machine, so that neighbouring ranks share one."""

    def __init__(self, ranks: int, device: str) -> None:
        earlier = descendants()
        own, resources = _connect(), ray.cluster_resources()
        self.uses_gpus = device == "cuda" or (device == "auto" and resources.get("GPU", 0) > 0)
        if self.uses_gpus and resources.get("GPU", 0) < ranks:
            message = f"The parallel sizes need {ranks} GPUs, but the Ray cluster has {resources.get('GPU', 0):g}."
            raise StartError(Cause.NOT_ENOUGH_GPUS, message, "add nodes with `ray start --address`, or lower the sizes")
        bundle = {"GPU": 1.0} if self.uses_gpus else {"CPU": 1 if resources.get("CPU", 0) >= ranks else 0.01}
        self._group = ray.util.placement_group([bundle] * ranks, "PACK" if self.uses_gpus else "SPREAD")
        try:
            self.handles = self._place(ranks, bundle, {"HOME": os.path.expanduser("~")} if own else {})
        except BaseException:
            self.close()
            raise
        if own:  # Ray's agents would outlive a killed parent by a minute
            end_with_this_process(descendants() - earlier)

    def _place(self, ranks: int, bundle: dict[str, float], variables: dict[str, str]) -> list[RayHandle]:
        if not self._group.wait(PLACEMENT_SECONDS):
            message = f"The Ray cluster found no room for {ranks} ranks in {PLACEMENT_SECONDS} seconds."
            raise StartError(Cause.NOT_ENOUGH_GPUS, message, "see what holds its resources with `ray status`")
        kind = ray.remote(concurrency_groups={"pulse": 1})(_Actor)  # type: ignore[call-overload]
        options = {
            "num_cpus": bundle.get("CPU", 0),
            "num_gpus": bundle.get("GPU", 0),
        }
        strategies = [PlacementGroupSchedulingStrategy(self._group, rank) for rank in range(ranks)]
        actors = [kind.options(scheduling_strategy=strategy, **options).remote(variables) for strategy in strategies]
        try:
            places = ray.get([actor.locate.remote() for actor in actors], timeout=10 * PLACEMENT_SECONDS)
        except ray.exceptions.RayError as error:
            message = f"A rank did not start on its Ray node: {str(error).strip().splitlines()[-1]:.300}"
            fix = "install the same firstlight, with the ray extra, on every node"
            raise StartError(Cause.PACKAGE_VERSION_CONFLICT, message, fix) from error
        handles = [RayHandle(actor, *place) for actor, place in zip(actors, places, strict=True)]
        return sorted(handles, key=lambda handle: (handle.machine, handle.node))

    def close(self) -> None:
        if ray.is_initialized():
            ray.util.remove_placement_group(self._group)
