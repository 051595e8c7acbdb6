"""Whether torch can use this machine's GPU, and compile for it. What stands in the way is named, with its cure."""

import ctypes
import os
import re
import shutil
import sysconfig
import warnings
from pathlib import Path
from typing import Any

import torch

from common.errors import Refusal

_NO_DEVICE, _STUB_LIBRARY = 100, 34  # of the driver's errors, those that mean that there is no GPU to use
_OR_THE_CPU = "--device=cpu runs without the GPU"


def count() -> int:
    with warnings.catch_warnings(action="ignore"):  # _refuse_unusable has the clearer message
        return torch.cuda.device_count() if torch.cuda.is_available() else 0


def choose(device: str | None, dtype: Any, elsewhere: bool = False) -> tuple[str, Any, bool]:
    """Fills in the defaults for the device and the dtype, and says whether compiling is worth it.

    `elsewhere` says that a plan is wanted for another machine's GPU.
    """
    if device and not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        raise Refusal(f"device must be cpu, cuda or cuda:N, not {device!r}")
    if elsewhere and device != "cpu":
        return device or "cuda", dtype or "bfloat16", True
    present = count()
    if not present and device != "cpu":
        _refuse_unusable()
    device = device or ("cuda" if present else "cpu")
    if device == "cpu":
        return device, dtype or "float32", False
    index = int(device.partition(":")[2] or 0)
    if index >= present:
        raise Refusal(
            f"device={device}, but torch {torch.__version__} sees {present or 'no'} CUDA devices; use --device=cpu, "
            "or for a dry run give --machine or --gpu_memory_gb to plan for one"
        )
    _refuse_without_kernels(index)
    if torch.cuda.get_device_capability(index) >= (8, 0):
        return device, dtype or "bfloat16", True
    if dtype == "bfloat16":
        raise Refusal(f"{torch.cuda.get_device_name(index)} has no bfloat16; use --dtype=float32")
    return device, "float32", False


def _refuse_unusable() -> None:
    """When torch sees no GPU, this asks NVIDIA's driver whether there is one all the same."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return
    error = driver.cuInit(0)
    if error in (_NO_DEVICE, _STUB_LIBRARY):
        return
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    major, minor = version.value // 1000, version.value % 1000 // 10
    if not torch.version.cuda:
        why = f"torch {torch.__version__} was built without CUDA. Install a CUDA build of it"
    elif 0 < major < int(torch.version.cuda.split(".")[0]):
        why = (
            f"its driver is too old: that has CUDA {major}.{minor}, and torch {torch.__version__} needs "
            f"{torch.version.cuda}. Update the driver, or install a torch that was built for CUDA {major}"
        )
    else:
        why = f"CUDA does not start (the driver answers {error}). See what nvidia-smi says; an update needs a reboot"
    raise Refusal(f"there is a GPU, but {why}; {_OR_THE_CPU}")


def _refuse_without_kernels(index: int) -> None:
    """A build of torch has no code for GPUs older than those that it lists."""
    major, minor = torch.cuda.get_device_capability(index)
    built_for = [int(name[3:].rstrip("af")) for name in torch.cuda.get_arch_list() if name.startswith("sm_")]
    if 10 * major + minor < min(built_for, default=0):
        raise Refusal(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)}, which is "
            f"sm_{major}{minor}. Install a torch that was built for CUDA 12; {_OR_THE_CPU}"
        )


def refuse_without_compiler() -> None:
    """torch.compile builds a Python extension at its first call."""
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise Refusal(
            "compiling needs Python's headers, and Python.h is missing. Install them (apt install python3-dev, "
            "dnf install python3-devel), or give --compile=False"
        )
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise Refusal("compiling needs a C compiler. Install gcc or point CC at one, or give --compile=False")
