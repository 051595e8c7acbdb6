"""Runs a Python command on the null GPU:  python tests/cuda/null_gpu.py train.py --device=cuda ...

It needs a CUDA 13 build of torch. The choice of kernels, the caching allocator, Inductor, Triton and ptxas are then
real. values.py adds values. It says nothing about races, timings, NCCL, or whether cuDNN accepts a graph.
"""

import ctypes
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

SOURCE = Path(__file__).with_suffix(".cpp")


def counter(name):
    """One of the null GPU's counts so far, in a process that runs on it."""
    read = getattr(ctypes.CDLL(None), f"null_gpu_{name}")
    read.restype = ctypes.c_int64
    return read()


def environment():
    """The variables that put a process on the null GPU, which is built inside the virtual environment if need be."""
    folder = Path(sys.prefix, "null-gpu")
    library = folder / "libcuda.so.1"
    if not library.exists() or library.stat().st_mtime < SOURCE.stat().st_mtime:
        packages = Path(sysconfig.get_path("purelib"))
        headers = [f"-I{packages}/nvidia/cu13/include", f"-I{packages}/triton/backends/nvidia/include"]
        folder.mkdir(exist_ok=True)
        build = ["g++", "-O1", "-shared", "-fPIC", *headers, f"-Wl,-soname,{library.name}"]
        subprocess.run([*build, SOURCE, "-o", library, "-ldl"], check=True)
        for alias in (folder / "libcuda.so", folder / "libnvidia-ml.so.1"):
            alias.unlink(missing_ok=True)
            alias.symlink_to(library.name)
    return os.environ | {
        "LD_PRELOAD": str(library),
        "LD_LIBRARY_PATH": str(folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        "NANOMEGA_SELF_CHECK": "warn",  # no value is right here
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),  # its made-up timings must never tune a real GPU's kernels
        "TRITON_CACHE_DIR": str(folder / "triton"),
    }


if __name__ == "__main__":
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment())
