"""Several ranks, as real processes on loopback."""

import os
import signal
import socket
from pathlib import Path

import pytest
import torch
from helpers import ROOT, SMALL, TINY, assert_near, assert_same, finish, flags, log, run, saved, start, wait_for_steps

from common.errors import Refusal
from configure.settings import Settings
from engine import state
from engine.device import Device
from engine.ranks import Ranks
from plan.machine import machine_for

CHATS = ROOT / "tests/stored/format1/data"  # conversations of uneven length, with uneven masks
RUN = dict(gradient_accumulation_steps=3, dropout=0.1, grad_clip=0.2, block_size=96, vocab_size=257, threads=1)


def torchrun(n, **settings):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc_per_node={n}"]
    code, out, err = finish(start("train.py", *flags(**SMALL | dict(dataset=CHATS) | settings), launcher=launcher))
    assert code == 0, err
    return out


@pytest.mark.parametrize(
    "more", [dict(clip_mode="global", tie_embeddings=True), dict(clip_mode="running", state_dir="scratch")]
)
@pytest.mark.slow
@pytest.mark.every_other
def test_two_then_three_ranks_then_one_equal_one_process(more):
    settings = RUN | more | dict(eval_interval=2)
    whole = run(CHATS, "whole", **settings)
    assert torchrun(2, **settings, max_iters=2).count("validation loss") == 2  # only one rank speaks
    torchrun(3, **settings, max_iters=4, recompute="all")
    for ours, theirs in zip(run(CHATS, **settings), whole, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-5)
    assert_near(saved("out/latest"), saved("whole/latest"), 1e-4)


@pytest.mark.slow
def test_two_ranks_give_the_same_bits_whatever_they_keep():
    for recompute in ("auto", "all"):
        torchrun(2, **RUN, out_dir=recompute, recompute=recompute, max_iters=3, eval_iters=0)
    assert_same(saved("auto/latest"), saved("all/latest"))


@pytest.mark.slow
def test_damage_is_found_whatever_the_ranks_that_saved_and_that_resume():
    torchrun(2, **RUN, max_iters=1, eval_iters=0)
    content = bytearray((path := Path("out/latest/optimizer/block1.state")).read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)
    with pytest.raises(AssertionError, match="block1.state is damaged"):
        torchrun(3, **RUN)


def test_each_rank_holds_its_shard(monkeypatch):
    def weights(rank, size):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(size))
        state.initialise(states := state.allocate(TINY.units(), Device(ranks=Ranks())), 0)
        return states["block0"].weight

    whole, shards = weights(0, 1), [weights(rank, 3) for rank in range(3)]
    assert all(len(shard) - state.ALIGN < len(whole) / 3 <= len(shard) for shard in shards)
    assert_same(torch.cat(shards)[: len(whole)], whole)


@pytest.mark.slow
def test_a_killed_rank_ends_the_job_and_the_checkpoint_stays_whole():
    """Without torchrun, which would end the survivor itself."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        shared = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(server.getsockname()[1]), WORLD_SIZE="2")
    words = flags(**SMALL | RUN | dict(max_iters=10**6), dataset=CHATS)
    first, second = (start("train.py", *words, env=os.environ | shared | {"RANK": rank}) for rank in "01")
    try:
        wait_for_steps(first, 5)
    finally:
        second.send_signal(signal.SIGKILL)
    code, _, err = finish(first)
    assert code == 1 and "lost touch" in err and "Traceback" not in err
    reached = int(Path("out/latest").resolve().name.split("-")[1])
    run(CHATS, **RUN, max_iters=reached + 1)
    assert len(log(key="loss")) == reached + 1


def test_ranks_may_not_share_a_gpu(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(Refusal, match="would put 2 ranks on one GPU"):
        machine_for(Settings(device="cuda:0"), Ranks())
