"""Preparation beside the tokenizer's own batch rate; its memory and the loader's against the input's size; padding."""

import json
import resource
import statistics
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.isolate import isolated, reset_peak
from benchmarks.options import Options
from common import host
from data import loader, prepare, tokenizer
from plan.fit import gb

_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _write(path: Path, nbytes: float, chats: bool) -> None:
    """Stretches of Python's own source, with log-normal lengths: a median of 1,000 characters, and sigma 0.9."""
    text = "".join(p.read_text(errors="ignore") for p in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    random = np.random.default_rng(0)
    with open(path, "w") as file:
        while file.tell() < nbytes:
            start = random.integers(len(text) - 10**5)
            cut = "#" + text[start : start + 8 + int(random.lognormal(np.log(1000), 0.9))]
            record = (
                {"prompt": cut[: len(cut) // 3], "completion": cut[len(cut) // 3 :] + "."} if chats else {"text": cut}
            )
            print(json.dumps(record), file=file)


def _prepare(path: Path, name: str) -> dict[str, float]:
    loaded, started = tokenizer.Text(name), time.perf_counter()  # the rival is not charged for loading either
    with mock.patch.object(tokenizer, "Text", return_value=loaded):
        prepare.build([str(path)], path.with_suffix(""), prepare.Options(tokenizer=name))
    workers = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    return {"seconds": time.perf_counter() - started, "peak": host.peak_memory(), "worker_peak": workers}


def _tokenizer_alone(path: Path, name: str) -> float:
    """Seconds for the tokenizer's own batch call on all cores, with the records already in memory."""
    records = [json.loads(line) for line in path.read_text().splitlines()]

    def batches() -> Iterator[list[Any]]:
        return (records[i : i + 1000] for i in range(0, len(records), 1000))

    codec = tokenizer.gpt2_encoding(tokenizer.fetch(name)) if name == "gpt2" else tokenizer.load(tokenizer.fetch(name))
    if name != "gpt2":
        codec.model_max_length = 10**9  # or it warns of the long records
    started = time.perf_counter()
    for batch in batches():
        if name == "gpt2":
            codec.encode_ordinary_batch([r["text"] for r in batch], num_threads=host.cores())
        elif "text" in batch[0]:
            [e.ids for e in codec.backend_tokenizer.encode_batch_fast([r["text"] for r in batch])]
        else:
            roles = {"prompt": "user", "completion": "assistant"}
            codec.apply_chat_template([[{"role": roles[k], "content": v} for k, v in r.items()] for r in batch])
    return time.perf_counter() - started


def _load(folder: Path) -> dict[str, float]:
    before, real, computed = reset_peak(), 0, 0
    split = loader.Dataset(str(folder)).split("train", 2048, 2**31)
    for step in range(200):
        rows = split.take(64 * step, 64, seed=0)
        real, computed = real + rows.tokens, computed + sum(batch.x.numel() for batch in rows.batches(16))
    return {"growth": host.peak_memory() - before, "real": real / computed}


def run(o: Options) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    print(f"measured on {host.cores()} cores")
    with tempfile.TemporaryDirectory(dir=host.existing(Path(o.out_dir))) as folder:
        path = Path(folder) / "input.jsonl"
        for name, kind in (("gpt2", "documents"), (_CHAT_MODEL, "documents"), (_CHAT_MODEL, "conversations")):
            _write(path, o.size / (1 if name == "gpt2" else 4), kind == "conversations")
            turns = [
                (isolated(_prepare, path, name)["seconds"], isolated(_tokenizer_alone, path, name))
                for _ in range(o.rounds)
            ]
            figures[f"{name} {kind}"] = share = statistics.median(alone / ours for ours, alone in turns)
            rate = path.stat().st_size / statistics.median(ours for ours, _ in turns)
            print(f"{name}, {kind}: {rate / 1e6:.1f} MB/s, {share:.0%} of the tokenizer's batch rate")
        figures["real_tokens"] = isolated(_load, path.with_suffix(""))["real"]
        print(f"{figures['real_tokens']:.1%} of the tokens computed are real, at 64 conversations a step")
        for size in (o.size, 10 * o.size):
            _write(path, size, chats=False)
            figures[gb(size)] = r = isolated(_prepare, path, "gpt2") | isolated(_load, path.with_suffix(""))
            print(
                f"{gb(size)} of input: preparation peaks at {gb(r['peak'])}, a worker at {gb(r['worker_peak'])}; "
                f"the loader adds {gb(r['growth'])}"
            )
    return figures
