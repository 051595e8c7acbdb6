"""Where runs meet: one is restarted, another is its base, a third looks at it, and their folder is moved."""

import contextlib
import json
import os
import random
import re
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, SMALL, assert_same, finish, flags, log, run, saved, start
from safetensors.torch import load_file, save_file
from test_accidents import Killed, before_step, contents, kill, step_of
from test_carried import make as make_with_vision
from test_objectives import pairs
from test_pretrained import make as make_dense
from test_pretrained import our_logits

import sample
import train
from checkpoint.folder import open_folder
from checkpoint.outdir import OutDir
from common.errors import Refusal
from data import loader
from engine import disk
from engine.device import host_empty
from runs import build

LORA = dict(lora_rank=2, learning_rate=0.02)
SLOW_DECLINE = dict(learning_rate=8, weight_decay=0, warmup_iters=60, lr_decay_iters=99, max_iters=24, eval_interval=2)
X = torch.arange(24).view(2, 12)


def loss_of(model, dataset="tokens"):
    shutil.rmtree("look", ignore_errors=True)
    return run(dataset, "look", init_from=model, eval_only=True)[0]["val_loss"]


def tensor_files(out_dir):
    """Of each link's checkpoint."""
    links = [link for link in Path(out_dir).iterdir() if link.is_symlink()]
    files = [path for link in links for pattern in ("*.safetensors", "*/*.state") for path in link.glob(pattern)]
    return {path.relative_to(out_dir): path.read_bytes() for path in files}


def test_a_base_stays_while_its_adapters_need_it(tokens, capsys):
    run(tokens, "full", max_iters=3)
    run(tokens, "lora", init_from="full/latest", **LORA)
    base, loss = Path("full/latest").resolve(), log("lora", "val_loss")[-1]
    run(tokens, "full")
    told = re.search(rf"{base.name} stays \(.* MB\).* in .*lora; .* remove (\S+)", capsys.readouterr().out)
    assert loss_of("lora/latest") == loss and not (base / "optimizer").exists()
    run(tokens, "lora", init_from="full/latest", **LORA, max_iters=7)  # as a scheduler would
    assert "full/latest has changed" in capsys.readouterr().err and step_of("lora/latest") == 7
    run(tokens, "full", overwrite=True, n_layer=1)
    run(tokens, "lora", init_from="full/latest", **LORA, max_iters=8)
    assert loss_of("lora/latest") == log("lora", "val_loss")[-1]
    Path(told[1]).unlink()
    run(tokens, "full", n_layer=1, max_iters=7)
    assert not base.exists()


def test_a_base_that_a_copy_made_a_folder_of_stays_too(tokens):
    run(tokens, "first", max_iters=3)
    shutil.copytree("first", "full", ignore=shutil.ignore_patterns("step-*"))
    run(tokens, "lora", init_from="full/latest", **LORA)
    run(tokens, "full")
    assert loss_of("lora/latest") == log("lora", "val_loss")[-1]


@pytest.mark.parametrize("settings", [SLOW_DECLINE, dict(max_iters=8, eval_interval=2, always_save_checkpoint=False)])
@pytest.mark.parametrize("accident", ["kill", "signal"])
@pytest.mark.every_other
def test_however_often_a_run_is_restarted_it_ends_with_the_same_checkpoints(accident, settings, tokens, monkeypatch):
    """It is killed in every step once, or stopped wherever the whole run saves."""
    with contextlib.suppress(Refusal):
        run(tokens, "whole", **settings)
    assert Path("whole/diverged").exists() == (settings is SLOW_DECLINE) and step_of("whole/latest") > 2
    last = settings["max_iters"]
    for step in [*(range(1, last + 1) if accident == "kill" else range(2, last, 2)), None]:
        with monkeypatch.context() as patch, contextlib.suppress(Killed, SystemExit, Refusal):
            if step:
                before_step(patch, step, kill if accident == "kill" else lambda: os.kill(os.getpid(), signal.SIGTERM))
            run(tokens, **settings)
    assert tensor_files("out") == tensor_files("whole") and log() == log("whole")


def test_a_slow_decline_does_not_pass_a_few_steps_at_a_time(tokens):
    with pytest.raises(Refusal):
        run(tokens, "whole", **SLOW_DECLINE)
    for steps in range(2, 25, 2):
        with contextlib.suppress(Refusal):
            run(tokens, **SLOW_DECLINE | dict(max_iters=steps))
    assert tensor_files("out") == tensor_files("whole")


@pytest.mark.parametrize("save", [True, False])
@pytest.mark.slow
@pytest.mark.every_other
def test_a_run_that_ends_diverged_does_not_exit_with_0(save, tokens):
    code, _, err = finish(start("train.py", *flags(**SMALL | SLOW_DECLINE, dataset=tokens, save=save)))
    assert code == 1 and err.splitlines()[-1].startswith("error: the run has ended diverged")


def test_an_untrained_step_0_replaces_no_trained_model(tokens):
    run(tokens)
    before = tensor_files("out")
    with pytest.raises(Refusal, match="diverged"):
        run(tokens, overwrite=True, always_save_checkpoint=False, learning_rate=30, grad_clip=0)
    assert before.items() <= tensor_files("out").items()


@pytest.mark.parametrize("change", [dict(eval_iters=1), dict(batch_size=1), dict(block_size=8), "val.bin"])
def test_the_best_is_replaced_only_by_what_is_better_on_the_same_examples(change, tokens):
    """The model learns some of the validation text and then overfits; and the later sequences are harder."""
    ids = np.array([*b"The keeper", *[200] * 7] * 9, np.uint16)
    ids.tofile(tokens / "val.bin")
    usual = dict(always_save_checkpoint=False, min_lr=0.1, eval_interval=1)
    run(tokens, **usual, max_iters=9)
    best = Path("out/best").resolve()
    if change == "val.bin":
        np.where(ids == 200, 201, ids)[3:].tofile(tokens / "val.bin")
    change = {} if change == "val.bin" else change
    its_loss = run(tokens, "look", init_from=best, eval_only=True, **change)[0]["val_loss"]
    run(tokens, **usual, max_iters=10, **change)
    assert log(key="val_loss")[-1] > its_loss and Path("out/best").resolve() == best
    assert open_folder("out/latest").state["progress"]["best_val_loss"] == its_loss


def test_evaluating_the_best_again_changes_no_bit_of_the_run(tokens):
    usual = dict(always_save_checkpoint=False, dtype="bfloat16")
    run(tokens, "whole", **usual)
    run(tokens, **usual, max_iters=4)
    run(tokens, **usual, eval_iters=1)
    assert_same(saved("out/latest"), saved("whole/latest"))


def test_a_second_job_goes_by_what_it_sees_under_the_lock(tokens, monkeypatch):
    real = OutDir.lock

    def after_the_first_has_ended(out, stack):
        monkeypatch.setattr(OutDir, "lock", real)
        run(tokens, max_iters=9)
        real(out, stack)

    monkeypatch.setattr(OutDir, "lock", after_the_first_has_ended)
    with pytest.raises(Refusal, match="no step left to take with max_iters=6"):
        run(tokens)
    assert step_of() == 9 == len(log(key="loss"))


def test_freeze_never_drops_a_trained_adapter(tokens):
    make_dense("qwen3")
    run(tokens, init_from="source", **LORA)
    for more in (LORA, dict(eval_only=True)):
        with pytest.raises(Refusal, match="would drop what the adapter out/latest has learned on .*0.self_attn.q_proj"):
            run(tokens, "more", init_from="out/latest", freeze="*.0.*q_proj*", **more)
    run(tokens, "merged", init_from="out/latest", freeze="*q_proj*", dtype="bfloat16", max_iters=0)
    run(tokens, "plain", init_from="out/latest", dtype="bfloat16", max_iters=0)
    merged, plain = ({n: t for f in Path(out).glob("*.safetensors") for n, t in load_file(f).items()}
        for out in ("merged/latest", "plain/latest"))  # fmt: skip
    assert_same(merged, plain)


def test_a_target_that_is_all_frozen_resumes(tokens):
    make_dense("qwen3")
    usual = dict(init_from="source", lora_targets="q_proj,o_proj", freeze="*o_proj*", **LORA)
    run(tokens, **usual, max_iters=3)
    assert run(tokens, **usual) == run(tokens, "whole", **usual)


def test_tensors_that_start_at_zero_may_grow(tokens, capsys):
    run(tokens, qkv_bias=True, freeze="*weight")
    assert step_of() == 6 and not capsys.readouterr().err


@pytest.mark.parametrize("change", [dict(seed=1), dict(block_size=8), dict(batch_size=3)])
def test_a_reshuffle_gets_a_warning(change, tokens, capsys):
    run(tokens, max_iters=3)
    run(tokens, **change)
    out, err = capsys.readouterr()
    ((name, value),) = change.items()
    assert (f"another {name} shuffles the data anew" in err) == (name != "batch_size")
    assert re.search(rf"goes on with .*{name}={value} \(it had", out)


@pytest.mark.parametrize(
    ("more", "named"),
    [
        (dict(init_from="out/latest"), r"learning_rate=2e-05 \(it had 0.0001\)"),
        (dict(init_from="out/latest", learning_rate=1e-5), r"learning_rate=1e-05 \(it had 0.0001\)"),
        ({}, r"learning_rate=0.003 \(it had 0.0001\)"),
    ],
)
def test_only_the_run_that_a_command_describes_is_continued(more, named, tokens):
    run(tokens, max_iters=3, learning_rate=1e-4)
    before = contents()
    with pytest.raises(Refusal, match=f"another run than this command describes, which has {named}.*init_from=resume"):
        run(tokens, **more)
    assert contents() == before
    assert len(run(tokens, init_from="out/latest", learning_rate=1e-4)) == 9


def test_a_run_that_began_from_its_own_best_is_continued_by_its_own_command(tokens):
    run(tokens, always_save_checkpoint=False)
    usual = dict(init_from="out/best", always_save_checkpoint=False)
    run(tokens, **usual, overwrite=True, max_iters=4)
    run(tokens, **usual, max_iters=5)
    assert step_of() == 5 == len(log(key="loss"))


def test_a_source_is_known_by_its_content(tokens):
    make_dense("qwen3")
    run(tokens, init_from="source", max_iters=3)
    Path("source").rename("renamed")
    assert len(run(tokens, init_from="renamed", max_iters=4)) == 7
    assert len(run(tokens, init_from="source", max_iters=5)) == 9  # it is gone, and no longer needed
    shutil.copytree("renamed", "source")
    weights = load_file("renamed/model.safetensors")
    save_file({name: t + 1e-3 for name, t in weights.items()}, "source/model.safetensors")
    with pytest.raises(Refusal, match="source has changed since the run in out began"):
        run(tokens, init_from="source")


@pytest.mark.parametrize("reader", ["sample", "train", "adapter"])
def test_a_checkpoint_is_whole_for_as_long_as_it_is_read(reader, tokens, monkeypatch):
    run(tokens, max_iters=3)
    expected, real = loss_of("out/latest"), build.load

    def once_the_run_has_saved_again(*args, **options):
        monkeypatch.setattr(build, "load", real)
        run(tokens)
        return real(*args, **options)

    monkeypatch.setattr(build, "load", once_the_run_has_saved_again)
    if reader == "sample":
        sample.main(["--tokenizer=bytes", "--max_new_tokens=1", "--device=cpu"])
    else:
        more = LORA if reader == "adapter" else {}
        assert run(tokens, "new", init_from="out/latest", max_iters=1, **more)[0]["val_loss"] == expected
    assert step_of() == 6
    run(tokens, max_iters=7)
    assert len(list(Path("out").glob("step-*"))) == 1 + (reader == "adapter")


@pytest.mark.parametrize("how", ["moved", "copied"])
def test_a_folder_of_runs_works_where_it_is(how, tokens, monkeypatch):
    def work(steps):
        run("tokens", "tuned", init_from="full/latest", max_iters=steps)
        run("tokens", "lora", init_from="full/latest", max_iters=steps, **LORA)

    shutil.copytree(tokens, "project/tokens")
    monkeypatch.chdir("project")
    run("tokens", "full")
    work(3)
    monkeypatch.chdir("..")
    shutil.copytree("project", "deeper/there", symlinks=True)
    if how == "moved":  # and other data and another model have taken the old place
        shutil.rmtree("project")
        shutil.copytree(tokens, "project/tokens")
        np.ones(999, np.uint16).tofile("project/tokens/train.bin")
    monkeypatch.chdir("deeper/there")
    assert open_folder("lora/latest").base.path == Path("full/latest").resolve()
    work(4)
    train.main(["--init_from=resume", "--out_dir=full", "--max_iters=7"])
    state = open_folder("full/latest").state
    assert state["data"]["folder"] == str(Path("tokens").resolve()) and state["progress"]["rows"] == 14
    assert loss_of("lora/latest") == log("lora", "val_loss")[-1] and step_of("tuned/latest") == 4


def test_a_run_that_has_moved_without_its_data_takes_no_other_at_the_old_path(tokens):
    run(tokens, max_iters=3)
    Path("out").rename("moved")
    np.ones(999, np.uint16).tofile(tokens / "train.bin")
    with pytest.raises(Refusal, match="has moved, and the data .* --dataset"):
        train.main(["--init_from=resume", "--out_dir=moved", "--max_iters=6"])


def test_an_adapter_of_the_last_release_finds_a_base_that_has_moved_with_it(tokens):
    stored = ROOT / "tests/stored/format1"
    shutil.copytree(stored / "checkpoint", "there/base")
    shutil.copytree(stored / "adapter", "there/lora/latest")
    config = json.loads((path := Path("there/lora/latest/adapter_config.json")).read_text())
    path.write_text(json.dumps(config | {"base_model_name_or_path": "/no/longer/here/base"}))
    assert our_logits("there/lora/latest", X).isfinite().all()


def test_an_evaluation_is_of_the_model_asked_for_and_stays_out_of_the_runs_log(tokens):
    run(tokens, "base", max_iters=2)
    before = run(tokens, init_from="base/latest")
    shutil.copytree(tokens, "other")
    np.arange(99, dtype=np.uint16).tofile("other/val.bin")
    asked = [("base/latest", tokens), ("resume", "other"), ("out/latest", tokens)]
    with contextlib.ExitStack() as stack:
        OutDir("out", None).lock(stack)  # the run is still going
        assert all(run(data, init_from=model, eval_only=True) == before for model, data in asked)
    lines = [json.loads(line) for line in Path("out/evaluations.jsonl").read_text().splitlines()]
    expected = [loss_of("base/latest"), loss_of("out/latest", "other"), before[-1]["val_loss"]]
    assert [(line["init_from"], line["val_loss"]) for line in lines] == [*zip(dict(asked), expected)]


@pytest.mark.parametrize("fault", ["missing", "changed"])
def test_a_lost_base_is_named_with_the_way_to_point_at_it(fault, tokens):
    make_dense("qwen3")
    run(tokens, init_from="source", **LORA)
    Path("source").rename("elsewhere")
    if fault == "changed":
        shutil.copytree("elsewhere", "source")
        save_file({n: t * 2 for n, t in load_file("elsewhere/model.safetensors").items()}, "source/model.safetensors")
    with pytest.raises(Refusal, match="model that was at .*source.*base_model_name_or_path in out/latest/adapter_c"):
        loss_of("out/latest")
    config = json.loads((path := Path("out/latest/adapter_config.json")).read_text())
    path.write_text(json.dumps(config | {"base_model_name_or_path": "elsewhere"}))
    assert loss_of("out/latest") == log(key="val_loss")[-1]


def test_a_runs_folder_in_place_of_a_checkpoint_gets_a_hint(tokens):
    run(tokens, max_iters=0)
    for command in (sample.main, lambda words: train.main([*words, "--out_dir=new"])):
        with pytest.raises(Refusal, match="out is a run's folder, and its checkpoint is out/latest"):
            command(["--init_from=out"])


def test_a_merge_prepares_no_data_and_leaves_the_context_alone(tokens, monkeypatch):
    run(tokens, "base", max_iters=0)
    run(tokens, init_from="base/latest", **LORA)
    monkeypatch.setattr(loader, "Dataset", None)
    for _ in range(2):
        train.main(["--init_from=out/latest", "--max_iters=0", "--save_optimizer=False", "--out_dir=m", "--overwrite"])
    assert open_folder("m/latest").config["max_position_embeddings"] == 16
    torch.testing.assert_close(our_logits("m/latest", X), our_logits("out/latest", X), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "word",
    ["out_dir=", "epochs=1e308", "batch_size=99999999999", "n_layer=1000000", "host_memory_gb=1e308", "n_embd=1e30"],
)
def test_absurd_settings_are_refused_at_once(word):
    started = time.process_time()
    with pytest.raises(Refusal, match=word.partition("=")[0]):
        train.main([f"--{word}"])
    assert time.process_time() - started < 5 and not list(Path().iterdir())


def test_the_plans_disk_counts_what_is_carried(tokens, monkeypatch):
    make_with_vision("qwen3_5")
    needed = []
    monkeypatch.setattr(OutDir, "check_room", lambda _, room: needed.append(room))
    run(tokens, init_from="source", max_iters=1, dtype="bfloat16", freeze="*embed_tokens*")
    files = [*Path("out/latest").glob("*.safetensors"), *Path("out/latest").glob("*/*.state")]
    assert needed == [2 * sum(t.nbytes for file in files for t in load_file(file).values())]


def test_writes_to_any_place_in_a_file(monkeypatch):
    monkeypatch.setattr(disk, "_BOUNCE", 8192)
    monkeypatch.setattr(disk, "_thread", type(disk._thread)())
    chance, expected = np.random.default_rng(0), bytearray(1 << 17)
    Path("file").write_bytes(expected)
    memory = host_empty(1 << 16, torch.uint8).random_().numpy()
    output = disk.Output(Path("file"), len(expected), from_several_machines=False)
    for _ in range(200):
        at, n, shift = (int(chance.integers(1, 7) * 4096 + chance.choice([0, 0, 0, 256, 6])) for _ in range(3))
        output.write(memory[shift : shift + n], at)
        expected[at : at + n] = memory[shift : shift + n].tobytes()
    output.close()
    assert Path("file").read_bytes() == expected


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
@pytest.mark.every_other
def test_no_sequence_of_accidents_among_several_runs_loses_what_was_reported(seed, tokens, monkeypatch):
    """Each run's last reported checkpoint gives the loss that it gave, wherever the folder of them all now is."""
    chance, real_save, home = random.Random(seed), OutDir.save, Path.cwd()
    shutil.copytree(tokens, "project/tokens")
    monkeypatch.chdir("project")
    starts = {"full": dict(keep_optimizers=2), "tuned": dict(init_from="full/latest")}
    starts |= {"lora": dict(init_from="full/latest", **LORA), "lora2": dict(init_from="tuned/best", **LORA)}
    starts |= {"dpo": dict(init_from="full/latest", objective="dpo", dataset="set", block_size=64)}
    starts |= {"student": dict(objective="distill", teacher="full/latest"), "branch": dict(branch_from="full/latest")}
    reported, at_risk = {}, {}

    def evaluation(name):
        if "objective" not in starts[name]:
            return loss_of(OutDir(name, None).newest())
        shutil.rmtree(f"{starts[name].get('dataset', 'tokens')}/scores", True)  # the scorer must still be there
        train.main(flags(init_from="resume", out_dir=name, eval_only=True, eval_iters=2))
        return json.loads(Path(name, "evaluations.jsonl").read_text().splitlines()[-1])["val_loss"]

    def save(out, states, progress, files, save_as, record, links):
        if "diverged" not in links:
            at_risk[out.path.name] = log(out.path, "val_loss")[-1]  # it may become whole, and not be reported
        message = real_save(out, states, progress, files, save_as, record, links)
        if message.startswith("saved"):
            reported[out.path.name] = at_risk.pop(out.path.name)
        return message

    def dying(call, countdown):
        def changed(*args, **options):
            countdown[0] -= 1
            return call(*args, **options) if countdown[0] > 0 else kill()

        return changed

    monkeypatch.setattr(OutDir, "save", save)
    pairs()
    run("tokens", "full", n_layer=1, vocab_size=264, max_iters=2)
    for turn in range(24):
        name = chance.choice([*starts, "full", "full"])
        accident = chance.choice(["none", "none", "kill", "divergence", "move"])
        overwrite = chance.random() < 0.25 and accident != "divergence"
        settings = dict(
            n_layer=1,
            vocab_size=264,
            dataset="tokens",
            max_iters=4 + 2 * turn,
            eval_interval=2,
            overwrite=overwrite,
            grad_clip=1,
        )
        settings |= dict(learning_rate=3e-3, always_save_checkpoint=name != "tuned") | starts[name]
        if accident == "divergence":
            settings |= dict(learning_rate=1e6, grad_clip=0)
        with monkeypatch.context() as patch, contextlib.suppress(Killed, Refusal):
            countdown = [chance.randint(1, 70)]
            for call in ["fsync", "rename", "replace", "unlink", "symlink", "rmdir"] * (accident == "kill"):
                patch.setattr(os, call, dying(getattr(os, call), countdown))
            run(out_dir=name, **settings)
        if accident == "move":
            here, there = Path.cwd(), home / f"place{turn}" / "project"
            shutil.copytree(here, there, symlinks=True)
            monkeypatch.chdir(there)
            shutil.rmtree(here)
        for name in reported:
            loss = evaluation(name)
            assert pytest.approx(loss, rel=1e-5) in (reported[name], at_risk.get(name)), (turn, name)
            reported[name] = loss
    assert len(reported) >= 5 and reported.keys() & {"dpo", "student"}
