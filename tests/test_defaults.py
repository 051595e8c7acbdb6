"""With default settings a run is right or is refused."""

import errno
import fcntl
import json
import math
import os
import re
import shutil
import signal
import threading
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from helpers import ROOT, SMALL, assert_same, flags, log, run, saved
from safetensors.torch import load_file, save_file
from test_accidents import before_step, contents, step_of
from test_objectives import DISTILL, DPO, USUAL, llama, pairs, scored_sequences
from test_prepare import LETTERS, prepared
from test_the_job import chats
from test_zoo import CHATS

import sample
import train
from checkpoint import save
from checkpoint.folder import open_folder
from common import host, locks
from common.errors import Refusal
from data import loader
from engine import disk
from runs import plot

TUNE = ["--init_from=source", "--dataset=set", "--threads=1"]


def recorded(out_dir="out"):
    return open_folder(f"{out_dir}/latest").state["settings"]


def assert_refused_without_a_trace(words, message):
    before = contents()
    with pytest.raises(Refusal, match=message):
        train.main(words)
    assert contents() == before


@pytest.fixture
def forty_chats():
    llama("source", 0)
    prepared(chats(50), "in.jsonl", "--val_fraction=0.2", tokenizer=LETTERS)
    return len(loader.Dataset("set").split("train", 128, 264))


@pytest.mark.parametrize(
    ("words", "rate"),
    [
        ("", "2e-05"),
        ("--lora_rank=2", "0.0002"),
        ("--objective=distill --teacher=source", "2e-05"),
        ("--objective=dpo", "1e-06"),
        ("--objective=dpo --lora_rank=2", "1e-05"),
        ("--random_init", "0.003"),
        ("--learning_rate=3e-3", "0.003"),
    ],
)
def test_the_rate_follows_the_job(words, rate, capsys):
    llama("source", 0)
    train.main([*TUNE, "--dry_run", *words.split()])
    assert re.search(rf"learning rate of {rate}\b", " ".join(capsys.readouterr().out.split()))


def test_a_fine_tune_takes_a_few_epochs_reaches_its_rate_and_keeps_its_defaults(forty_chats):
    train.main(TUNE)
    assert len(log(key="lr")) == math.ceil(3 * forty_chats / 8) and max(log(key="lr")) == 2e-5
    before, warm_up = log(), recorded()["warmup_iters"]
    train.main(TUNE)
    assert log() == before
    train.main([*TUNE, "--max_iters=40"])
    assert recorded()["warmup_iters"] == warm_up == 1 and step_of() == 40


def test_a_run_of_the_last_release_keeps_the_defaults_that_it_had():
    shutil.copytree(ROOT / "tests/stored/runs/base", "out")
    began = json.loads(next(Path("out").glob("*/nanomega.json")).read_text())["init_from"]
    words = flags(init_from=began, dataset=CHATS, batch_size=2, decay_lr=False, max_iters=3)
    train.main(words)
    assert [recorded()[name] for name in ("learning_rate", "block_size", "eval_iters")] == [0.01, 64, 0]
    assert step_of() == 3


@pytest.mark.parametrize("more", [[], ["--eval_only"], ["--epochs=1"]])
def test_a_published_model_needs_a_data_set(more, capsys):
    llama("source", 0)
    assert_refused_without_a_trace(["--init_from=source", *more], "--dataset=stdlib")
    train.main(["--init_from=source", "--dry_run", *more])
    assert "no data set is named" in capsys.readouterr().out
    train.main(["--init_from=source", "--max_iters=0"])


def test_block_size_follows_the_conversations_within_the_context():
    llama("source", 0)
    records = [{"prompt": f"<{i}>", "completion": "a" * (2500 if i == 7 else 100 + 2 * i)} for i in range(200)]
    prepared(records, tokenizer=LETTERS)
    once = [*TUNE, "--max_iters=1", "--eval_iters=0", "--overwrite"]
    train.main(once)
    lengths = loader.sequence_lengths("set", 10**6)
    assert recorded()["block_size"] == 576 and (lengths <= 576).mean() >= 0.99
    train.main([*once, "--block_size=128"])
    assert recorded()["block_size"] == 128
    with pytest.raises(Refusal, match="would fit with --batch_size=1"):
        train.main([*once, "--gpu_memory_gb=0.004"])
    config = json.loads(Path("source/config.json").read_text())
    Path("source/config.json").write_text(json.dumps(config | {"max_position_embeddings": 300}))
    train.main(once)
    assert recorded()["block_size"] == 300


@pytest.mark.parametrize("change", [dict(learning_rate=1e-4), dict(seed=1), dict(max_iters=3), dict(dtype="bfloat16")])
def test_a_finished_run_is_not_taken_for_another(change, tokens):
    whole = run(tokens)
    assert_refused_without_a_trace(flags(**SMALL | change, dataset=tokens), "no step left .*--overwrite=True")
    assert run(tokens) == whole == run(tokens, log_interval=3, keep_checkpoints=2)


def test_eval_only_takes_all_the_rows():
    theirs = llama("source", 0)
    prepared(chats(300), "in.jsonl", "--val_fraction=0.7", tokenizer=LETTERS)
    split = loader.Dataset("set").split("val", 128, 264)
    sequences = split.take(0, len(split), 0)
    logits = torch.cat([theirs(torch.tensor(x)[None]).logits[0] for x, _ in sequences.items])
    wanted = torch.nn.functional.cross_entropy(logits, torch.cat([torch.tensor(y) for _, y in sequences.items]))
    for batch_size in (1, 5):
        train.main([*TUNE, "--eval_only", f"--batch_size={batch_size}"])
    assert log(key="val_loss") == pytest.approx([wanted.item()] * 2, rel=1e-5) and len(split) > 160


def with_special_tokens(folder, *names, template=None):
    """The bytes, and then those tokens from the id 256 on."""
    table = json.loads(Path(LETTERS, "tokenizer.json").read_text())
    table["added_tokens"] = [
        table["added_tokens"][0] | {"id": 256 + i, "content": name} for i, name in enumerate(names)
    ]
    table["model"]["vocab"].pop("<end>", None)
    Path(folder, "tokenizer.json").write_text(json.dumps(table))
    Path(folder, "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))


@pytest.mark.parametrize(
    ("names", "template", "refused"),
    [(["<pad>", "<end>"], None, True), (["<user>"], "<user>", True), (["<reserved>"], None, False), ([], None, False)],
)
def test_special_tokens_must_mean_the_same_to_the_model(names, template, refused, forty_chats):
    with_special_tokens("source", *names, template=template)
    if refused:
        assert_refused_without_a_trace(TUNE, "the data's <end> has the id 256, which is <.*--tokenizer=source")
    else:
        train.main([*TUNE, "--max_iters=1"])


def test_special_tokens_must_mean_the_same_to_the_teacher_where_the_data_holds_them(tokens):
    llama("source", 0), llama("teacher", 1)
    with_special_tokens("source", "<end>")
    with_special_tokens("teacher", "<reserved>")
    words = flags(**SMALL | DISTILL | dict(max_iters=1))
    assert_refused_without_a_trace([*words, f"--dataset={CHATS}"], "the data's <end> has the id 256")
    train.main([*words, f"--dataset={tokens}"])


def test_a_flag_for_the_shape_of_a_published_model_is_refused(forty_chats):
    assert_refused_without_a_trace([*TUNE, "--rope_theta=1e6"], "rope_theta=1000000.0 would have no effect")
    train.main([*TUNE, "--rope_theta=1e4", "--dry_run"])


def test_a_failed_first_save_stops_the_run(tokens, monkeypatch):
    def over_the_quota(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(os, "pwritev", over_the_quota)
    with pytest.raises(Refusal, match="step 3 could not be saved.*so it stops"):
        run(tokens)
    assert len(log(key="loss")) == 3


def test_a_wrecked_model_replaces_no_checkpoint_however_low_dpos_loss_is():
    llama("source", 0)
    records = [dict(prompt=f"{i}?", chosen="yes", rejected="no" * 12) for i in range(24)]
    both = [
        dict(prompt=record["prompt"], completion=record[side]) for record in records for side in ("chosen", "rejected")
    ]
    prepared(both, tokenizer=LETTERS)
    run("set", "tuned", **USUAL | dict(max_iters=40, learning_rate=0.02))
    prepared(records, "in.jsonl", "--pairs", tokenizer=LETTERS)
    usual = DPO | dict(init_from="tuned/latest")
    run("set", **usual | dict(max_iters=2, learning_rate=1e-6))
    with pytest.raises(
        Refusal, match="ended diverged"
    ):  # the decay wipes the model out, and the longer reply sinks more
        run("set", **usual | dict(max_iters=20, learning_rate=1e-3, weight_decay=300))
    assert step_of() == 2 and log(key="loss")[-1] < 0.01
    assert log(key="chosen_loss")[-1] > log(key="chosen_loss")[0] + 1.5


def test_the_best_is_evaluated_again_under_another_beta():
    llama("source", 0)
    usual = DPO | dict(eval_iters=9, always_save_checkpoint=False, max_iters=3)
    run(pairs(), **usual)
    best = Path("out/best").resolve()
    its_loss = run("set", "look", **usual | dict(init_from=best, dpo_beta=0.01), eval_only=True)[0]["val_loss"]
    run("set", **usual | dict(max_iters=4, dpo_beta=0.01))
    assert min(log(key="val_loss")[:2]) < log(key="val_loss")[-1] < its_loss and step_of("out/best") == 4


@pytest.mark.parametrize("objective", ["dpo", "distill", "overwritten"])
def test_a_reference_or_a_teacher_is_held(objective):
    llama("source", 0)
    first = dict(init_from="source", block_size=96, eval_iters=0, max_iters=1)
    run(CHATS, "out" if objective == "overwritten" else "first", **first)
    usual = DISTILL | dict(teacher="first/latest") if objective == "distill" else DPO | dict(init_from="first/latest")
    usual |= dict(init_from="out/latest", overwrite=True) if objective == "overwritten" else {}
    dataset = shutil.copytree(CHATS, "chats") if objective == "distill" else pairs()
    run(dataset, **usual | dict(max_iters=1, batch_size=1))
    run(CHATS, "first", **first | dict(max_iters=2))
    before = scored_sequences(dataset)
    train.main(["--init_from=resume", "--max_iters=3"])
    assert step_of() == 3 and scored_sequences(dataset) > before


def test_scores_belong_to_all_of_a_models_weights(tokens):
    llama("source", 0)
    sizes = dict(hidden_size=64, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, vocab_size=20_000)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained("teacher")
    usual = DISTILL | dict(max_iters=1)
    run(tokens, **usual)
    weights = load_file("teacher/model.safetensors")
    weights["model.embed_tokens.weight"][ord("e")] += 1  # no sample of the files falls on this row
    shutil.copytree("teacher", "other")
    save_file(weights, "other/model.safetensors", {"format": "pt"})
    assert run(tokens, "second", **usual | dict(teacher="other")) != log()
    assert len({open_folder(f"{out}/latest").state["scorer"]["model"][0] for out in ("out", "second")}) == 1
    shutil.copy("other/model.safetensors", "teacher")
    with pytest.raises(Refusal, match="gone or has changed"):
        train.main(["--init_from=resume", "--max_iters=3"])


def test_weights_alone_keep_their_first_reference():
    llama("source", 0)
    usual = DPO | dict(max_iters=3, eval_iters=9, save_optimizer=False)
    last = run(pairs(), **usual)[-1]
    again = usual | dict(init_from="out/latest")
    assert run("set", "look", **again, eval_only=True)[0]["val_reward_margin"] == last["val_reward_margin"] > 0
    assert run("set", **again, overwrite=True)[0]["val_reward_margin"] == last["val_reward_margin"]
    assert run("set", "second round", **again)[0]["val_reward_margin"] == pytest.approx(0, abs=1e-6)
    assert_refused_without_a_trace(flags(**SMALL | usual, dataset="set", eval_only=True), "records no reference")


def test_older_weights_alone_do_not_become_their_own_reference():
    llama("source", 0)
    usual = DPO | dict(max_iters=2, eval_iters=9, save_optimizer=False)
    run(pairs(), **usual)
    run(CHATS, "tuned", init_from="source", block_size=96, eval_iters=0, max_iters=1, save_optimizer=False)
    for file in ("out/latest/reference.json", "out/latest/mathematics.json", "tuned/latest/mathematics.json"):
        os.remove(file)
    again = usual | dict(init_from="out/latest")
    assert_refused_without_a_trace(flags(**SMALL | again, dataset="set", overwrite=True), "does not record")
    assert run("set", "second round", **again)[0]["val_reward_margin"] == pytest.approx(0, abs=1e-6)
    after_tuning = run("set", "tuned", **usual | dict(init_from="tuned/latest", overwrite=True))
    assert after_tuning[0]["val_reward_margin"] == pytest.approx(0, abs=1e-6)


def test_dropout_is_refused_beside_a_reference():
    llama("source", 0)
    assert_refused_without_a_trace(flags(**SMALL | DPO, dataset=pairs(), dropout=0.1), "--dropout=0")


def test_a_save_opens_each_file_once_and_from_several_machines_writes_through(tokens, monkeypatch):
    opened, real, write = [], os.open, save.write
    monkeypatch.setattr(
        os, "open", lambda path, flags, *rest, **more: opened.append((path, flags)) or real(path, flags, *rest, **more)
    )
    monkeypatch.setattr("checkpoint.tensors.AT_ONCE", 64)

    def as_one_of_two_machines(folder, states, files, ranks, *rest):
        monkeypatch.setattr(ranks, "local_size", 0)
        write(folder, states, files, ranks, *rest)

    run(tokens, "whole", max_iters=1)
    large = [(path, flags) for path, flags in opened if str(path).endswith((".safetensors", ".state"))]
    assert set(Counter(path for path, _ in large).values()) == {2}  # once past the page cache, and once through it
    assert not any(flags & os.O_DSYNC for _, flags in large)
    monkeypatch.setattr(save, "write", as_one_of_two_machines)
    run(tokens, max_iters=1)
    assert sum(bool(flags & os.O_DSYNC) for _, flags in opened) == len(large) // 2
    assert_same(saved("out/latest"), saved("whole/latest"))


def test_without_flock_a_live_run_is_kept_out_and_a_killed_one_restarts(tokens, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(locks, "_BEAT", 0.1)
    with locks.locked(Path("out/.lock"), ""):
        left_by_a_kill = Path("out/.lock").read_bytes()
        with pytest.raises(Refusal, match="another run is using"):
            run(tokens)
    assert left_by_a_kill and not Path("out/.lock").read_bytes()
    Path("out/.lock").write_bytes(left_by_a_kill)
    run(tokens)
    assert step_of() == 6

    inside = []

    def contend():
        with locks.locked(Path("other/.lock"), "", wait=True):
            inside.append(1)
            threading.Event().wait(0.3)
            inside.append(-1)

    threads = [threading.Thread(target=contend) for _ in range(3)]
    for join in (False, True):
        for thread in threads:
            thread.join() if join else thread.start()
    assert inside == [1, -1] * 3


def test_the_plan_counts_every_limit_on_ram(tokens, tmp_path, monkeypatch, capsys):
    files = {"proc/meminfo": "MemAvailable: 9000000 kB", "proc/self/cgroup": "0::/job"}
    files |= {"sys/fs/cgroup/job/memory.high": "3000000000", "sys/fs/cgroup/job/memory.current": "1000"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "_ROOT", tmp_path)
    assert host.free_memory() == 3 * 10**9 - 1000
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "720")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "2")
    assert host.free_memory() == 1440 * 2**20
    words = flags(dataset=tokens, n_embd=512, n_layer=10, vocab_size=256, block_size=16, dry_run=True)
    train.main(words)
    with pytest.raises(Refusal, match="lacks .* of host memory"):
        train.main([*words, "--out_dir=/dev/shm/nanomega-absent"])
    train.main([*words, "--out_dir=/dev/shm/nanomega-absent", "--host_memory_gb=1.5"])


@pytest.mark.parametrize(("ending", "code"), [("end", 0), ("signal", 0), ("error", 1), ("divergence", 1)])
def test_wandb_learns_how_a_run_ended(ending, code, tokens, monkeypatch):
    codes = []
    stand_in = SimpleNamespace(log=lambda row: None, finish=lambda exit_code=0: codes.append(exit_code))
    monkeypatch.setattr("runs.report.Report._start_wandb", lambda _: stand_in)
    accidents = {"signal": lambda: os.kill(os.getpid(), signal.SIGTERM), "error": lambda: 1 / 0}
    before_step(monkeypatch, 2, accidents.get(ending, lambda: None))
    try:
        run(tokens, wandb_log=True, **dict(learning_rate=30, grad_clip=0) if ending == "divergence" else {})
    except (SystemExit, ZeroDivisionError, Refusal):
        assert ending != "end"
    assert codes == [code]


def test_a_read_only_data_set_keeps_its_scores_and_further_ones_go_to_the_cache(monkeypatch, capsys):
    llama("source", 0)
    whole = run(pairs(), "whole", **DPO | dict(max_iters=4))
    shutil.rmtree("set/scores")
    run("set", **DPO | dict(max_iters=2))
    next(Path("set").glob("scores/*/.lock")).unlink()
    before, real = contents("set"), os.access
    monkeypatch.setattr(os, "access", lambda path, mode: real(path, mode) and "/set" not in str(Path(path).absolute()))
    capsys.readouterr()
    run("set", "again", **DPO | dict(max_iters=2))
    assert not re.search(r"^scoring [\d,]+ tokens", capsys.readouterr().out, re.M)
    assert run("set", **DPO | dict(max_iters=4)) == whole and contents("set") == before


def test_state_dir_works_without_fallocate(tokens, monkeypatch):
    whole = run(tokens, "whole", grad_clip=0)
    libc = SimpleNamespace(fallocate=lambda *_: -1)
    lacking = SimpleNamespace(CDLL=lambda *_, **__: libc, c_int64=int, get_errno=lambda: errno.EOPNOTSUPP)
    monkeypatch.setattr(disk, "ctypes", lacking)
    assert run(tokens, grad_clip=0, state_dir="scratch") == whole


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("empty", "val.bin is empty"),
        (dict(vocab_size=100), "beyond the vocabulary"),
        (dict(dataset=CHATS, vocab_size=264), "a trained token within"),
        (dict(lora_rank=2), "adapters need a base"),
        (dict(state_dir="/dev/shm/nanomega", grad_clip=0), "RAM-backed"),
    ],
)
def test_a_dry_run_refuses_what_the_run_would(more, message, tokens):
    if more == "empty":
        (tokens / "val.bin").write_bytes(b"")
    words = flags(**SMALL | dict(dataset=tokens) | ({} if more == "empty" else more), dry_run=True)
    assert_refused_without_a_trace(words, message)


def test_a_dry_run_says_how_to_make_missing_data(capsys):
    train.main(["--dataset=notes", "--dry_run"])
    assert "python data/prepare.py FILES --out=data/notes" in capsys.readouterr().out


def test_odd_names_in_a_plot_and_threads_in_sampling(tokens):
    names = ["_first", r"a$\b$"]
    for name in names:
        run(tokens, name, max_iters=1)
    plot.main([*names, "--out=both.svg"])
    assert all(f"{name}: val_loss" in Path("both.svg").read_text() for name in names)
    sample.main(["--out_dir=_first", "--tokenizer=bytes", "--max_new_tokens=1", "--threads=3"])
    assert torch.get_num_threads() == 3
