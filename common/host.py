"""What this machine has to offer: cores, memory and disks, within the limits of its control groups."""

import atexit
import contextlib
import functools
import math
import os
import platform
import re
import resource
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

RAM_BACKED = ("tmpfs", "ramfs", "devtmpfs")  # file systems
_ROOT = Path("/")


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _field(text: str, name: str) -> int:
    found = re.search(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else 0


def _groups(controller: str) -> Iterator[Path]:
    """Yields this process's control groups and their ancestors, version 2 and version 1."""
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = _ROOT / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (top / part for part in (group, *group.parents))


def cores() -> int:
    """Counts the cores that this process may use. OMP_NUM_THREADS does not count, as launchers set it to 1."""
    n = len(os.sched_getaffinity(0))
    for group in _groups("cpu"):
        version_1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        quota, period = _read(group / "cpu.max").split() or version_1
        if quota.isdigit():
            n = min(n, math.ceil(int(quota) / int(period)))
    return n


def limit_openmp_spinning() -> None:
    """Call this before importing torch. Idle OpenMP threads would spin for milliseconds, which ruins a shared core."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")


def _slurm_allocation() -> int:
    """Returns the bytes that this job was given on this node, or 0. Some clusters enforce that without a cgroup."""
    names = ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE")
    per_node, per_cpu, cpus = (int(os.environ.get(name) or 0) for name in names)
    return (per_node or per_cpu * cpus) * 2**20


def free_memory() -> int:
    """Returns the bytes of RAM that this process can still take. The page cache counts as free."""
    free = _field(_read(_ROOT / "proc/meminfo"), "MemAvailable") * 1024
    if allocated := _slurm_allocation():
        free = min(free, allocated - 1024 * _field(_read(_ROOT / "proc/self/status"), "RssAnon"))
    limits = (("max", "current", ""), ("high", "current", ""), ("limit_in_bytes", "usage_in_bytes", "total_"))
    for group in _groups("memory"):
        for limit, usage, total in limits:
            if (most := _read(group / f"memory.{limit}")).isdigit():
                stat = _read(group / "memory.stat")
                cache = _field(stat, f"{total}inactive_file") + _field(stat, f"{total}active_file")
                free = min(free, int(most) - int(_read(group / f"memory.{usage}") or 0) + cache)
    return free


def peak_memory() -> int:
    """Returns the most RAM that this process has held, in bytes."""
    peak = _field(_read(_ROOT / "proc/self/status"), "VmHWM")  # gVisor may not have it
    return 1024 * (peak or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


@functools.cache
def numa_nodes() -> list[int]:
    """Lists the nodes of this process's cores. That leaves out memory without cores, such as a GH200's GPU."""
    cpus = (_ROOT / f"sys/devices/system/cpu/cpu{cpu}" for cpu in os.sched_getaffinity(0))
    return sorted({int(node.name[4:]) for cpu in cpus for node in cpu.glob("node[0-9]*")})


def cpu_features() -> str:
    lines = re.findall(r"^(?:flags|Features|model name|CPU part)\s*:.*", _read(_ROOT / "proc/cpuinfo"), re.MULTILINE)
    return "\n".join([platform.machine(), *platform.libc_ver(), *sorted(set(lines))])


def cpu_name() -> str:
    found = re.search(r"^model name\s*: (.*)", _read(_ROOT / "proc/cpuinfo"), re.MULTILINE)
    return found[1] if found else platform.machine()


def existing(path: Path) -> Path:
    """Returns `path`, or the nearest folder above it that exists."""
    return next(p for p in (path.resolve(), *path.resolve().parents) if p.exists())


def file_system(path: Path) -> str:
    number = existing(path).stat().st_dev
    mounts = _read(Path("/proc/self/mountinfo"))
    found = re.search(rf"^\d+ \d+ {os.major(number)}:{os.minor(number)} .* - (\S+)", mounts, re.MULTILINE)
    return found[1] if found else "unknown"


def cache_dir() -> Path:
    """The kernel and the default data set are kept here. It is temporary if the usual folder is read-only."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nanomega"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        folder = Path(tempfile.mkdtemp(prefix="nanomega-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def volunteer_for_the_oom_killer() -> None:
    """If memory runs out, the system should end this process and no other."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
