"""The host state's two planes, the kernel, and how the kernel gets built."""

import ctypes
import mmap
import os
import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_same, everything

import cpu_adam
from benchmarks.reference import tensors
from cpu_adam import AdamW
from engine import state
from engine.device import Device, host_empty
from engine.state import Planes
from layers.unit import Unit

DTYPES = [torch.float32, torch.bfloat16]


def states_of(shapes, dtype):
    unit = Unit("unit", shapes, None, lambda name, n, generator: torch.randn(n, generator=generator))
    state.initialise(states := state.allocate([unit], Device(dtype=dtype)), 0)
    return states


def train(shapes, dtype, steps, threads=1):
    states, generator = states_of(shapes, dtype), torch.Generator().manual_seed(1)
    theirs = {name: t.requires_grad_() for name, t in tensors(states).items()}
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in theirs.values()]
    optimizer, layout = torch.optim.AdamW(groups, 1e-3, (0.9, 0.999)), states["unit"].layout
    for _ in range(steps):
        grad = torch.zeros(layout.size, dtype=dtype)
        for name, g in layout.bind(grad).items():
            theirs[name].grad = g.normal_(generator=generator).float() * 0.5
        cpu_adam.update(states["unit"], grad, 0.5, AdamW(1e-3, 0.9, 0.999, weight_decay=0.1), threads)
        optimizer.step()
    return states, theirs, optimizer


def test_split_and_join_are_exact():
    """Every high half with the low halves where rounding turns, and every low half with seeded high ones."""
    halves, edges = np.arange(1 << 16, dtype=np.uint32), np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    some = np.random.default_rng(0).integers(1 << 16, size=64, dtype=np.uint32)
    bits = np.concatenate([(halves[:, None] << 16 | edges).ravel(), (some[:, None] << 16 | halves).ravel()])
    values = torch.from_numpy(bits.view(np.float32))
    values = values[values.isfinite()]
    planes = Planes(torch.empty(len(values), dtype=torch.bfloat16), torch.empty(len(values), dtype=torch.int16))
    planes.write(values)
    assert torch.equal(planes.read().view(torch.int32), values.view(torch.int32))
    no_tie = values.view(torch.int32) & 0xFFFF != 0x8000
    assert torch.equal(planes.weight[no_tie], values.bfloat16()[no_tie])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_the_update_equals_torch_adamw(dtype, fused, seed, monkeypatch):
    assert cpu_adam.kernel()
    if not fused:
        monkeypatch.setattr(cpu_adam, "kernel", lambda: None)
    size = random.Random(seed).randrange
    steps = 320 if seed == 0 else 5
    states, theirs, optimizer = train({"b": (size(1, 300),), "w": (size(1, 40), size(1, 40))}, dtype, steps)
    for name, p in theirs.items():  # each step may round the weight, of about 1, the other way
        torch.testing.assert_close(tensors(states)[name], p, rtol=0, atol=1e-6 * steps**0.5)
        torch.testing.assert_close(tensors(states, "m")[name], optimizer.state[p]["exp_avg"], rtol=0, atol=2e-7)
        torch.testing.assert_close(tensors(states, "v")[name], optimizer.state[p]["exp_avg_sq"], rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_thread_count_gives_the_same_bits(dtype):
    one, *many = (everything(train({"w": (1031, 997), "b": (300_001,)}, dtype, 2, n)[0]) for n in (1, 2, 3, 64))
    for other in many:
        assert_same(other, one)


def test_any_chunking_gives_the_same_bits():
    def update(edges):
        w, g, m, v = torch.rand(4, 1001, generator=torch.Generator().manual_seed(0))
        for a, b in zip(edges, edges[1:]):
            pointers = (t if t is None else t[a:].data_ptr() for t in (w, None, g, m, v))
            cpu_adam.kernel()(*pointers, b - a, 7, 1, 0.3, *AdamW(1e-2, weight_decay=0.1))
        return w, m, v

    assert_same(update([0, 1001]), update([0, 1, 4, 21, 699, 703, 1001]))


def test_small_updates_do_not_vanish_in_bfloat16():
    results = []
    for dtype in DTYPES:
        states = states_of({"w": (128,)}, dtype)
        before = tensors(states)["w"]
        for _ in range(1000):
            cpu_adam.update(states["unit"], torch.ones(128, dtype=dtype), 1.0, AdamW(1e-6), 1)
        results.append(before - tensors(states)["w"])
    assert_same(*results)
    assert results[1].mean() == pytest.approx(1e-3, rel=0.05)


def test_sizes_are_64_bit():
    """A step past 2^32 must not wrap around to 0, whose bias correction divides by zero."""
    assert cpu_adam.kernel().argtypes[5:7] == [ctypes.c_int64] * 2
    w, g, m, v = torch.ones(8), *torch.zeros(3, 8)
    pointers = (t if t is None else t.data_ptr() for t in (w, None, g, m, v))
    cpu_adam.kernel()(*pointers, 8, 2**32, 1, 1.0, *AdamW(0.5, weight_decay=1.0))
    assert w.tolist() == [0.5] * 8


@pytest.mark.slow
def test_the_kernel_reaches_past_element_2_to_the_31():
    """Each plane is one stretch of memory mapped over and over, but for its last, so gigabytes take megabytes."""
    stretch, libc = 1 << 22, ctypes.CDLL(None)
    n = 2**31 + stretch

    def plane(dtype, value):
        tensor, size = host_empty(n, dtype), stretch * dtype.itemsize
        os.ftruncate(fd := os.memfd_create("stretch"), size)
        for at in range(tensor.data_ptr(), tensor[-stretch:].data_ptr(), size):
            shared_and_fixed, read_and_write = mmap.MAP_SHARED | 0x10, mmap.PROT_READ | mmap.PROT_WRITE
            libc.mmap(ctypes.c_void_p(at), ctypes.c_size_t(size), read_and_write, shared_and_fixed, fd, ctypes.c_long())
        os.close(fd)
        tensor[-stretch:] = value
        return tensor

    hi, lo, g = plane(torch.bfloat16, 1), plane(torch.int16, 0), plane(torch.bfloat16, 2)
    m, v = plane(torch.float32, 0), plane(torch.float32, 0)
    rule = AdamW(0.25, weight_decay=1.0)
    cpu_adam.kernel()(*(t.data_ptr() for t in (hi, lo, g, m, v)), n - 8, 1, 2, 1.0, *rule)
    weights = Planes(hi[-stretch:], lo[-stretch:]).read()
    torch.testing.assert_close(weights, torch.tensor([0.5] * (stretch - 8) + [1.0] * 8))


def test_initial_weights_do_not_depend_on_the_dtype_and_no_block_repeats():
    a, b = (tensors(states_of({"w": (3 << 20,)}, dtype))["w"] for dtype in DTYPES)
    assert torch.equal(a, b) and len(set(a[:: 1 << 20].tolist())) == 3


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "nanomega"


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_there_is_a_warning(compiler, cold_cache, monkeypatch, capsys):
    monkeypatch.setenv("CXX", compiler)
    assert cpu_adam.kernel.__wrapped__() is None
    assert "apt install g++" in capsys.readouterr().err


@pytest.mark.slow
def test_cold_builds_at_once_and_a_key_that_covers_the_cpu(cold_cache, monkeypatch):
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda _: cpu_adam.kernel.__wrapped__(), range(3)))
    assert len(list(cold_cache.iterdir())) == 1
    monkeypatch.setattr("common.host.cpu_features", lambda: "another CPU")
    assert cpu_adam.kernel.__wrapped__() and len(list(cold_cache.iterdir())) == 2


def test_a_killed_build_leaves_nothing_in_the_way(cold_cache, monkeypatch, tmp_path):
    script = tmp_path / "cxx"
    script.write_text(
        '#!/bin/sh\nif [ "$1" != --version ] && mkdir once; then\n'
        'for last; do :; done; echo half > "$last"; kill -9 $$; fi\n'
        'exec g++ "$@"\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    assert cpu_adam.kernel.__wrapped__() is None
    assert cpu_adam.kernel.__wrapped__()


@pytest.mark.skipif(
    not shutil.which("aarch64-linux-gnu-g++") or not shutil.which("qemu-aarch64"), reason="no Arm tools"
)
def test_on_aarch64_the_kernel_is_vectorised_and_gives_the_same_bits():
    n, rule = 600_011, AdamW(1e-2, weight_decay=0.1)
    Path("main.cpp").write_text(f"""#include "{ROOT}/cpu_adam.cpp"
        #include <cstdio>
        float f[4][{n}]; int16_t h[3][{n}];
        int main() {{
            fread(f, 1, sizeof f, stdin), fread(h, 1, sizeof h, stdin);
            adamw_step(f[0], 0, f[1], f[2], f[3], {n}, 3, 2, 0.5, {", ".join(map(str, rule))});
            adamw_step(h[0], h[1], h[2], f[2], f[3], {n}, 4, 2, 0.5, {", ".join(map(str, rule))});
            fwrite(f, 1, sizeof f, stdout), fwrite(h, 1, sizeof h, stdout);
        }}""")
    build = ["aarch64-linux-gnu-g++", *cpu_adam._FLAGS, "-static", "-fopt-info-vec-optimized", "main.cpp", "-o", "main"]
    notes = subprocess.run(build, check=True, capture_output=True, text=True).stderr
    source = (ROOT / "cpu_adam.cpp").read_text().splitlines()
    loops = [i for i, line in enumerate(source, 1) if "i < n; i++" in line]
    assert len(loops) == 2 and all(f"cpu_adam.cpp:{line}:" in notes for line in loops)
    generator = torch.Generator().manual_seed(0)
    f, h = torch.rand(4, n, generator=generator), torch.randn(3, n, generator=generator).bfloat16().view(torch.int16)
    theirs = subprocess.run(
        ["qemu-aarch64", "main"], input=f.numpy().tobytes() + h.numpy().tobytes(), capture_output=True
    )
    for step, planes in ((3, (f[0], None, *f[1:])), (4, (*h, *f[2:]))):
        cpu_adam.kernel()(*(t if t is None else t.data_ptr() for t in planes), n, step, 2, 0.5, *rule)
    assert theirs.stdout == f.numpy().tobytes() + h.numpy().tobytes()


@pytest.mark.skipif(not os.path.exists("/proc/self/numa_maps"), reason="this kernel has no NUMA support")
def test_host_memory_asks_for_huge_pages_and_interleaving():
    tensor = host_empty(1 << 22, torch.uint8)

    def entry(file):
        lines = Path("/proc/self", file).read_text().replace("\nVmFlags", " VmFlags").splitlines()
        starts = [(i, line.split()[0].partition("-")[0]) for i, line in enumerate(lines) if ":" not in line.split()[0]]
        at = max(i for i, start in starts if int(start, 16) <= tensor.data_ptr())
        return next(line for line in lines[at:] if file == "numa_maps" or "VmFlags" in line)

    assert " hg" in entry("smaps") or not Path("/sys/kernel/mm/transparent_hugepage").exists()
    if "Seccomp:\t2" not in Path("/proc/self/status").read_text():  # containers filter the call
        assert "interleave" in entry("numa_maps")
