"""What the tests on the null GPU share: starting a process on it, and judging what that did."""

import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import published
import pytest
from helpers import ROOT, finish, flags, start

from configure import settings
from data import prepare

WORKSPACES = 2e8  # cuBLAS keeps 32 MB for each thread and stream, and the allocator rounds up
SMALL = flags(n_layer=2, n_embd=256, n_head=4, n_kv_head=2, n_hidden=512, vocab_size=512, batch_size=4, block_size=256)


def on_card(script, *words, gb=80, **card):
    """`card` has more of the null GPU's settings, such as sm=89."""
    env = os.environ | {f"NULL_GPU_{name.upper()}": str(value) for name, value in (card | {"gb": gb}).items()}
    return finish(start(script, *words, env=env), seconds=1500)


def succeed(script, *words, **card):
    code, out, err = on_card(script, *words, **card)
    assert code == 0, err[-4000:]
    return out


def probe(*words, root=ROOT, **card):
    """What two steps of train.py do on the device. The words may change any of these settings."""
    Path("tokens").mkdir(exist_ok=True)
    for split in ("train", "val"):
        np.zeros(2**20 + 1, np.uint16).tofile(f"tokens/{split}.bin")
    usual = flags(dataset="tokens", host_memory_gb=5000, max_iters=2, eval_iters=0, save=False)
    configs = [word for word in words if word.endswith(".py")]
    rest = [word for word in words if word not in configs]
    succeed(root / "tests/cuda/probe.py", "figures.json", *configs, *usual, *rest, **card)
    return json.loads(Path("figures.json").read_text())


def faults(figures, tight=False, portable_head_size=0):
    """The promises that a run has broken.

    The portable kernel's key gradients are batched products as wide as a head, so only wider ones are quadratic.
    """
    steady = figures["steps"][1:]
    compiled = [step for step in steady if not step["graphs"]]
    late = set(range(len(figures["steps"]) // 2, len(figures["steps"]))) - {
        0,
        figures.get("first step with a lone sequence"),
    }
    pauses = [when for when in ("between steps", "between passes") if when in figures]
    broken = {
        "over the plan": figures["peak"] > figures["planned"] or figures["reserved"] > figures["budget"],
        "far under the plan": tight and figures["peak"] < 0.85 * figures["planned"],
        "uncounted memory": any(figures[when] > figures[f"planned {when}"] + WORKSPACES for when in pauses),
        "a sync in a layer": any(step["syncs"] for step in compiled),
        "a sync between layers": any(step["other_syncs"] or step["device_syncs"] for step in compiled),
        "a copy that is not pinned": any(step["pageable_copies"] for step in compiled if not step["syncs"]),
        "quadratic attention": figures["widest_batched_product"] > max(255, portable_head_size),
        "compiles in the steady state": any(figures["steps"][i]["graphs"] for i in late),
        "more than two graphs": max(figures["graphs"].values(), default=0) > 2,
    }
    return {fault for fault, found in broken.items() if found}


def stand_in(config, **changes):
    """For a config that starts from a published model: that model's shape, with nothing to download."""
    name = settings.read([f"configure/{config}.py"])[0].init_from
    return [] if name == "scratch" else published.stand_in(name, Path("shape"), **changes)


def conversations(n=400, scale=1):
    """From two tokens to over a thousand, times `scale`."""
    lengths = random.Random(0)
    replies = ["x" * int(scale * lengths.choice((1, 1, 8)) * lengths.lognormvariate(3, 1.3) + 1) for _ in range(n)]
    turns = [[{"role": "user", "content": ""}, {"role": "assistant", "content": reply}] for reply in replies]
    Path("chats.jsonl").write_text("\n".join(json.dumps({"messages": messages}) for messages in turns))
    Path("bare.jinja").write_text("{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
    tokenizer = ROOT / "tests/stored/format1/data/tokenizer"
    prepare.main(["chats.jsonl", "--out=chats", f"--tokenizer={tokenizer}", "--chat_template=bare.jinja"])
    return "--dataset=chats"


def fork(name, old, new):
    shutil.copytree(ROOT, "fork", ignore=shutil.ignore_patterns(".*", "docs", "stored", "out", "out-*", "*.bin"))
    text = Path("fork", name).read_text()
    assert text.count(old) == 1
    Path("fork", name).write_text(text.replace(old, new))
    return Path("fork").absolute()


def only(cases, *always):
    """All of the cases for `make full-check`, and those that are named for `make cuda-check` too."""
    return [case if case in always else pytest.param(case, marks=pytest.mark.exhaustive) for case in cases]
