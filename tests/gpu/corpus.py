"""Data sets of Python's own source, which every machine has. Each call writes a new one, with no stored scores."""

import argparse
import json
import random
from pathlib import Path

from helpers import ROOT
from machine import run_main

from data import prepare

_TEXT = Path(argparse.__file__).read_text()
_TOKENIZER = ROOT / "tests/stored/format1/data/tokenizer"  # It has a token for each byte, and a chat template.


def _prepared(folder, records, *flags):
    path = folder / "records.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    run_main(prepare.main, folder, path, "--out=data", f"--tokenizer={_TOKENIZER}", "--val_fraction=0.2", *flags)
    return f"--dataset={folder / 'data'}"


def _exchange(chance, mean_length):
    """A question and a reply, whose length is log-normal."""
    start = chance.randrange(len(_TEXT) // 2)
    reply = _TEXT[start : start + 1 + int(mean_length * chance.lognormvariate(-0.4, 0.9))]
    return [{"role": "user", "content": "Code?"}, {"role": "assistant", "content": f"#{reply}"}]


def documents(folder):
    return _prepared(folder, ({"text": _TEXT[start : start + 2000]} for start in range(0, len(_TEXT), 2000)))


def conversations(folder, mean_length, n=200):
    chance = random.Random(0)
    return _prepared(folder, ({"messages": _exchange(chance, mean_length)} for _ in range(n)))


def pairs(folder, mean_length):
    chance = random.Random(0)
    records = ({side: _exchange(chance, mean_length) for side in ("chosen", "rejected")} for _ in range(100))
    return _prepared(folder, records, "--pairs")
