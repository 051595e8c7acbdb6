"""Says what a result came from: the code, the libraries and the machine."""

import contextlib
import subprocess
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from common import host

_PROJECT = Path(__file__).parent.parent


def _git(*words: str) -> str | None:
    """An installed copy has no repository of its own, though it may lie inside another."""
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "--no-optional-locks", f"--git-dir={_PROJECT / '.git'}", *words]
        return subprocess.run(command, cwd=_PROJECT, capture_output=True, check=True, text=True).stdout.strip()
    return None


def record(device: str) -> dict[str, Any]:
    changes = _git("status", "--porcelain")
    return {
        "git_commit": _git("rev-parse", "HEAD"),
        "git_changed": None if changes is None else bool(changes),
        "torch": str(torch.__version__),
        "transformers": version("transformers"),
        "gpu": torch.cuda.get_device_name(device) if device != "cpu" and torch.cuda.is_available() else None,
        "cpu": host.cpu_name(),
        "cores": host.cores(),
    }
