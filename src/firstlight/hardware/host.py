"""The cores and memory that this process may really use."""

import math
import os
import platform
import re
import resource
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup and its ancestors, any of which may set a limit. Both cgroup versions."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (own, *own.parents))


def cpu_quota(root: Path = ROOT) -> float:
    """The cores' worth of time that cgroups allow."""
    quota = math.inf
    for folder in _cgroup_folders("cpu", root):
        words = _read(folder / "cpu.max").split() or [_read(folder / f"cpu.cfs_{n}_us") for n in ("quota", "period")]
        if len(words) == 2 and all(word.isdigit() for word in words):
            quota = min(quota, int(words[0]) / int(words[1]))
    return quota


def allowed_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def physical_cores(cpus: list[int], root: Path = ROOT) -> list[list[int]]:
    """The given logical CPUs, grouped by the core that they share."""
    cores: dict[str, list[int]] = {}
    for cpu in cpus:
        siblings = _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings or str(cpu), []).append(cpu)
    return list(cores.values())


def cores_by_node(cpus: list[int], root: Path = ROOT) -> list[list[list[int]]]:
    """The physical cores of each NUMA node that has any of the given CPUs."""
    nodes: dict[str, list[list[int]]] = {}
    for core in physical_cores(cpus, root):
        node = next(root.glob(f"sys/devices/system/cpu/cpu{core[0]}/node*"), root).name
        nodes.setdefault(node, []).append(core)
    return list(nodes.values())


def split_cpus(cpus: list[int], ranks: int, root: Path = ROOT) -> list[tuple[int, ...]]:
    """Whole cores for each rank, within one NUMA node where the ranks divide so. Empty if there are too few."""
    groups = cores_by_node(cpus, root)
    if ranks % len(groups) or min(map(len, groups)) < ranks // len(groups):
        groups = [[core for group in groups for core in group]]
    each = ranks // len(groups)
    shares = [group[len(group) * at // each : len(group) * (at + 1) // each] for group in groups for at in range(each)]
    return [tuple(cpu for core in share for cpu in core) if all(shares) else () for share in shares]


def usable_cores(root: Path = ROOT) -> int:
    """One thread a physical core, within the affinity mask and the quota: a throttled thread stalls the rest."""
    return max(1, int(min(len(physical_cores(allowed_cpus(), root)), cpu_quota(root))))


def _cgroup_room(folder: Path) -> float:
    limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
    if not limit.isdigit():
        return math.inf
    used = _read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes") or "0"
    stats = dict(line.split()[:2] for line in _read(folder / "memory.stat").splitlines())
    # The kernel drops cached files before it kills anything.
    cached = sum(int(stats.get(f"total_{key}", stats.get(key, 0))) for key in ("active_file", "inactive_file"))
    return max(0, int(limit) - max(0, int(used) - cached))


def _kibibytes(path: str, name: str) -> int | None:
    found = re.search(rf"^{name}:\s*(\d+) kB", _read(ROOT / path), re.MULTILINE)
    return int(found[1]) << 10 if found else None


def _address_space_room() -> float:
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return (
        math.inf if limit == resource.RLIM_INFINITY else max(0, limit - (_kibibytes("proc/self/status", "VmSize") or 0))
    )


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def available_memory(root: Path = ROOT) -> tuple[int, str]:
    """The bytes that this process can still take, and what limits them."""
    limits = [
        (_kibibytes("proc/meminfo", "MemAvailable") or physical_memory(), "on this machine"),
        (_address_space_room(), "under ulimit -v"),
        *((_cgroup_room(folder), "under the cgroup's limit") for folder in _cgroup_folders("memory", root)),
    ]
    room, source = min(limits)
    return int(room), source


def cpu_facts(root: Path = ROOT) -> dict[str, str]:
    first_cpu = _read(root / "proc/cpuinfo").split("\n\n", 1)[0]
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first_cpu.splitlines())}


def cpu_name() -> str:
    return cpu_facts().get("model name") or platform.machine()


def cache_folder() -> Path:
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("FIRSTLIGHT_CACHE") or Path(shared) / "firstlight")
