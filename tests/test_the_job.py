"""A fine-tune from its plan to its picture: the counts, the schedules, mixing, and further validation sets."""

import json
import random
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from helpers import ROOT, SMALL, TEXT, flags, log, run
from test_prepare import LETTERS, prepared
from test_ranks import torchrun

import train
from common.errors import Refusal
from configure import settings
from configure.settings import Settings
from data import loader, prepare, tokenizer
from runs import plot


def write(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def chats(n, seed=0):
    chance = random.Random(seed)
    return [{"prompt": f"<{i}>", "completion": "a" * chance.randint(1, 60)} for i in range(n)]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_a_dry_run_counts_the_steps_and_tokens_of_the_real_one(seed, capsys):
    chance = random.Random(seed)
    prepared(chats(chance.randint(5, 20), seed) if seed % 3 else [{"text": TEXT[:700]}], tokenizer=LETTERS)
    usual = dict(dataset="set", vocab_size=257, n_layer=1, block_size=64, eval_iters=0, save=False)
    usual |= chance.choice([dict(gradient_accumulation_steps=2), dict(step_tokens=chance.randint(64, 300))])
    usual |= dict(epochs=chance.choice([0.4, 1, 2.3])) if chance.random() < 0.7 else dict(max_iters=7)
    capsys.readouterr()
    run_or_plan = flags(**SMALL | usual)
    train.main([*run_or_plan, "--dry_run"])
    steps, tokens = re.search(
        r"(\d+) steps? on .*? ([\d,]+) tokens", " ".join(capsys.readouterr().out.split()).partition(" run ")[2]
    ).groups()
    torchrun(2, **usual) if seed == 1 else train.main(run_or_plan)
    assert (int(steps), int(tokens.replace(",", ""))) == (len(log()), sum(log(key="tokens")))


def test_the_plan_says_what_is_cut_and_what_defeats_itself(capsys):
    turns = [{"role": role, "content": "x" * 30} for role in ("user", "assistant") * 3]
    prepared([{"messages": turns}, *chats(1)], tokenizer=LETTERS)
    words = flags(
        dataset="set", eval_iters=0, warmup_iters=50, block_size=64, epochs=2, min_lr=1, machine="H200", dry_run=True
    )
    train.main(words)
    out, err = (" ".join(text.split()) for text in capsys.readouterr())
    assert "of 2 conversations are longer" in out and "replies lost: 2, and cut short: " in out
    assert "0 evaluations and 1 save" in out and "in all" in out
    assert "outlasts the run's 1" in err and "min_lr=1 is above" in err and "more than all the data" in err
    train.main(["configure/chat.py", "--init_from=scratch", "--dataset=absent", "--dry_run"])
    assert "2 epochs on absent" in capsys.readouterr().out


@pytest.mark.parametrize("schedule", ["cosine", "linear", "wsd"])
@pytest.mark.parametrize("steps", [10, 37])
def test_after_the_warm_up_a_schedule_is_transformers(schedule, steps):
    """Their warm-up starts at a rate of 0, and ours, as nanoGPT's, one step further on."""
    s = Settings(schedule=schedule, max_iters=steps, warmup_ratio=0.1, learning_rate=1.0, min_lr=0.0)
    warmup, optimizer = -(-steps // 10), torch.optim.SGD([torch.zeros(1)], 1.0)
    if schedule == "wsd":
        theirs = transformers.get_wsd_schedule(optimizer, warmup, -(-steps // 5), steps, decay_type="linear")
    else:
        theirs = transformers.get_scheduler(schedule, optimizer, warmup, steps)
    ours = [train.learning_rate(s, done) for done in range(steps)]
    assert ours[warmup:] == pytest.approx([theirs.lr_lambdas[0](done) for done in range(warmup, steps)])
    assert ours[:warmup] == pytest.approx([(done + 1) / (warmup + 1) for done in range(warmup)])


def test_a_schedule_resumes_exactly_and_the_later_warm_up_counts(tokens):
    usual = dict(schedule="wsd", warmup_ratio=0.5)
    run(tokens, max_iters=3, **usual)
    train.main(["--init_from=resume", "--max_iters=6"])
    assert log() == run(tokens, "whole", **usual) and log(key="lr").index(3e-3) == 3
    assert settings.read(["--warmup_ratio=0.5", "--warmup_iters=7"])[0].warmup_end == 7


def numbers_in(split):
    text = bytes(
        i
        for i in torch.from_file(
            f"set/{split}.bin", size=Path(f"set/{split}.bin").stat().st_size // 2, dtype=torch.int16
        ).tolist()
        if i < 256
    )
    return Counter(re.findall(rb"<(d?)(\d+)>", text))


@pytest.mark.parametrize("weights", [(1, 1), (3, 0.5), (0.25, 2.5), (0, 1)])
def test_weights_give_exact_counts_and_no_record_is_in_both_splits(weights):
    inputs = [write("a.jsonl", chats(200)), write("b.jsonl", [{"text": f"<d{i}>"} for i in range(100)])]
    prepare.main(
        [*inputs, "--out=set", f"--tokenizer={LETTERS}", "--val_fraction=0.2", f"--weights={weights[0]},{weights[1]}"]
    )
    trained, held = numbers_in("train"), numbers_in("val")
    assert not trained.keys() & held.keys() and set(held.values()) == {1}
    for kind, n, weight in zip((b"", b"d"), (200, 100), weights):
        counts = [count for key, count in trained.items() if key[0] == kind]
        left = n - sum(key[0] == kind for key in held)
        assert abs(left - 0.8 * n) <= 3 * (0.16 * n) ** 0.5 and sum(counts) == int(weight * left + 0.5)
        assert set(counts) <= {int(weight), int(weight) + 1}


def test_a_long_document_among_conversations_is_trained_on_whole():
    Path("book.txt").write_text(TEXT)
    prepare.main(
        [
            write("a.jsonl", chats(3)),
            "book.txt",
            "--out=set",
            f"--tokenizer={LETTERS}",
            "--weights=1,1",
            "--val_fraction=0",
        ]
    )
    split = loader.Dataset("set").split("train", 128, 257)
    documents = [y for _, y in split.take(0, len(split), 0).items if y.min() >= 0]
    assert sorted(i for y in documents for i in y) == sorted([*TEXT.encode()[1:], 256]) and not split.note


def test_further_validation_sets(tokens):
    prepared(chats(20), "in.jsonl", "--val_fraction=0.2", tokenizer=LETTERS)
    Path("old.txt").write_text(TEXT)
    prepare.main(["old.txt", "--out=sets/old", f"--tokenizer={LETTERS}", "--val_fraction=1"])
    usual = dict(vocab_size=257, block_size=96)
    run("set", **usual, more_val="sets/old/,set")
    assert log(key="val_loss_set") == log(key="val_loss")
    (alone,) = run("sets/old", "alone", **usual, init_from="out/latest", eval_only=True)
    assert alone["val_loss"] == pytest.approx(log(key="val_loss_old")[-1], rel=1e-6)
    with pytest.raises(Refusal, match="sets/old is a set for evaluation only"):
        run("sets/old", "other", **usual)
    Path("letters").mkdir()
    for name, data in tokenizer.of_characters({c: i for i, c in enumerate(sorted(set(TEXT)))}).items():
        Path("letters", name).write_bytes(data)
    prepare.main(["old.txt", "--out=odd", "--tokenizer=letters", "--val_fraction=1"])
    with pytest.raises(Refusal, match=r"odd \(more_val\) was made with another tokenizer"):
        run("set", "other", **usual, more_val="odd")


@pytest.mark.parametrize(
    ("weights", "message"),
    [("1,-1", "negative"), ("1", "1 numbers for 2"), ("1,x", "takes numbers"), ("nan,1", "below")],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(Refusal, match=f"--weights .*{message}"):
        prepare.main([write("a.jsonl", chats(3)), write("b.jsonl", chats(3)), "--out=set", f"--weights={weights}"])


def test_the_picture_has_every_curve_of_logs_that_are_torn_or_just_begun(tokens):
    run(tokens, more_val=tokens)
    with open("out/log.jsonl", "ab") as file:
        file.write(b'{"iter": 7, "loss": null}\n{"iter": 8, "lo')
    Path("new").mkdir()
    Path("new/log.jsonl").touch()
    curves = plot._curves(Path("out"))
    assert {name: len(values) for name, values in curves.items()} == dict(loss=6, lr=6, val_loss=3, val_loss_tokens=3)
    plot.main(["out", "new", "--out=both.svg"])
    assert "out: val_loss_tokens" in Path("both.svg").read_text()
    with pytest.raises(Refusal, match="no absent/log.jsonl"):
        plot.main(["absent"])


def test_the_readme_is_short():
    assert len((ROOT / "README.md").read_text().splitlines()) <= 150


def test_a_fraction_of_one_long_document_is_its_start():
    assert len(prepared(TEXT * 5, "in.txt", "--weights=1.4")) == round(1.4 * 5 * len(TEXT))


@pytest.mark.parametrize("step", ["--batch_size=4", "--step_tokens=256"])
def test_the_tokens_of_a_million_epochs_are_estimated(step, monkeypatch, capsys):
    prepared(chats(5), tokenizer=LETTERS)
    orders, shuffled = [], loader._shuffled
    monkeypatch.setattr(loader, "_shuffled", lambda *args: orders.append(None) or shuffled(*args))
    train.main(["--dataset=set", "--block_size=64", "--max_iters=1000000", "--eval_iters=0", step, "--dry_run"])
    assert "1,000,000 steps" in capsys.readouterr().out and len(orders) < 5000
