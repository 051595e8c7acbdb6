"""Frozen weights in MXFP4 or FP8: the RAM that they take, how fast they load, and how fast they are decoded."""

import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

import model
from benchmarks import published, rates, storage
from benchmarks.isolate import isolated, reset_peak
from benchmarks.options import Options, derived
from checkpoint import folder as checkpoint
from checkpoint import writing
from common import host
from engine import state
from engine.device import Device, host_empty
from engine.runner import Runner
from engine.weights import Slots
from layers.quantised import CODES, SCALES, random_bytes
from plan import speed
from runs.start import find_origin

_MODELS = {"openai/gpt-oss-20b": {"num_local_experts": 16}, "Qwen/Qwen3-30B-A3B-FP8": {"num_experts": 64}}


def _with_adapters(o: Options, name: str, folder: Path, **changes: Any) -> Options:
    shape = published.stand_in(name, folder, **changes | {"vocab_size": 512})
    return derived(o, *shape, "--lora_rank=16", "--dtype=bfloat16")


def _publish(o: Options) -> int:
    """Random weights into the stand-in's folder, as such a model is published. Returns how many are packed."""
    origin, generator, n = find_origin(o, {}), torch.Generator().manual_seed(0), 0
    arrangement = checkpoint.Folder(o.init_from).arrangement
    tensors: dict[str, torch.Tensor] = {}
    for unit in model.units(origin.shape):
        for name in unit.frozen:
            pieces, packing = arrangement.names(unit, name), unit.packed.get(name)
            if not packing:
                tensors |= {piece: torch.zeros(shape, dtype=torch.bfloat16) for piece, shape in pieces.items()}
                continue
            n += torch.Size(packing.matrices).numel()
            sizes = packing.byte_shapes("")
            codes, scales = (random_bytes(packing, kind, sizes[kind][0], generator) for kind in (CODES, SCALES))
            if packing.method == "mxfp4":
                tensors[f"{unit.prefix}{name}_blocks"] = codes.view(*packing.tiles, 16)
                tensors[f"{unit.prefix}{name}_scales"] = scales.view(packing.tiles)
                continue
            matrices = codes.view(torch.float8_e4m3fn).view(packing.matrices)
            for piece, matrix, tiles in zip(pieces, matrices, scales.view(torch.float32).view(packing.tiles)):
                tensors |= {piece: matrix.clone(), f"{piece}_scale_inv": tiles.clone()}
    save_file(tensors, Path(o.init_from, "model.safetensors"))
    writing.sync(Path(o.init_from, "model.safetensors"))
    return n


def _load(o: Options) -> dict[str, float]:
    origin, file = find_origin(o, {}), Path(o.init_from, "model.safetensors")
    size, before = file.stat().st_size, reset_peak()
    states = state.allocate(model.units(origin.shape), Device(dtype=o.torch_dtype))
    checkpoint.Folder(o.init_from).load(states)
    peak, buffer, turns = host.peak_memory() - before, host_empty(1 << 26, torch.uint8).numpy().data, []
    for _ in range(o.rounds):
        started = time.perf_counter()
        storage._sequential(file, os.preadv, size - size % len(buffer), buffer, sync=False)
        between = time.perf_counter()
        checkpoint.Folder(o.init_from).load(states)
        turns.append(((size - size % len(buffer)) / (between - started), size / (time.perf_counter() - between)))
    rate = statistics.median(ours for _, ours in turns)
    return {"peak": peak, "rate": rate, "share": statistics.median(ours / disk for disk, ours in turns)}


def run(o: Options) -> dict[str, Any]:
    """Each model is cut to two layers and to six. The other parameters are taken off at 2 bytes each."""
    figures = {}
    for name, changes in _MODELS.items():
        depths = []
        for layers in (2, 6):
            with tempfile.TemporaryDirectory(dir=host.existing(Path(o.out_dir))) as folder:
                cut = _with_adapters(o, name, Path(folder), num_hidden_layers=layers, **changes)
                plain = model.parameters(find_origin(cut, {}).shape) - (packed := isolated(_publish, cut))
                depths.append(isolated(_load, cut) | {"packed": packed, "plain": plain})
        more = {key: depths[1][key] - depths[0][key] for key in ("peak", "packed", "plain")}
        figures[name] = depths[1] | {"bytes_per_parameter": (more["peak"] - 2 * more["plain"]) / more["packed"]}
        print(
            f"measured, {name}: {figures[name]['bytes_per_parameter']:.3f} bytes at the peak for each added packed "
            f"parameter; it loads at {depths[1]['rate'] / 1e9:.2f} GB/s, {depths[1]['share']:.0%} of the disk's rate"
        )
    return figures


def decoding(o: Options) -> None:
    """One block of each model, beside the rate of a plain pass over the device's memory."""
    device = Device(str(o.device), torch.bfloat16)
    plain = rates._device_gbs(device, 1 << (30 if o.on_gpu else 22))
    for name in _MODELS:
        with tempfile.TemporaryDirectory() as folder:
            changes = {} if o.on_gpu else published.tiny(name, 64)
            block = model.units(find_origin(_with_adapters(o, name, Path(folder), **changes), {}).shape)[1]
        slots = Slots([block], state.allocate([block], device), device, Runner(o.on_gpu), stay=(), in_place=False)
        seconds = rates._seconds(device, partial(slots.weights, block, 0), 10)
        gbs = speed.decoding_bytes(block) / seconds / 1e9
        print(f"{name}: {1e3 * seconds:.2f} ms a block, {gbs:.3g} GB/s, {gbs / plain:.0%} of a plain pass")
    device.close()
