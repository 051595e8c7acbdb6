"""Runs that an earlier release saved open and continue. The expected losses are how that release went on with them."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, log
from test_recipes import BUILDING_GEMMA, GEMMA, SETTING, fork, in_fork

import train
from common.errors import Refusal

STORED = ROOT / "tests/stored"
EXPECTED = json.loads((STORED / "runs/expected.json").read_text())
FINGERPRINTED = json.loads((STORED / "fingerprinted/expected.json").read_text())


@pytest.fixture(autouse=True)
def stored_runs():
    shutil.copytree(STORED / "runs", ".", dirs_exist_ok=True)
    shutil.copytree(STORED / "format1/data", "data")
    shutil.copytree(STORED / "pairs", "pairs", ignore=shutil.ignore_patterns("scores"))
    shutil.move("scores", "pairs/scores")


def resuming(name, steps=4):
    return ["--init_from=resume", f"--out_dir={name}", f"--max_iters={steps}"]


@pytest.mark.parametrize("name", ["bridged", "experts", "base", "dpo"])
def test_a_stored_run_continues(name):
    train.main(resuming(name))
    assert log(name, "loss") == pytest.approx(EXPECTED[name], rel=1e-5)


def test_a_stored_base_stays_for_its_adapter_when_its_own_run_goes_on():
    (base,) = Path("base").glob("step-2-*")
    train.main(resuming("base"))
    assert (base / "model-block0.safetensors").exists() and not (base / "optimizer").exists()
    train.main(resuming("experts"))
    assert log("experts", "loss") == pytest.approx(EXPECTED["experts"], rel=1e-5)


def test_a_run_from_random_weights_finds_its_stored_scores(capsys):
    (scores,) = Path("pairs/scores").iterdir()
    train.main(resuming("dpo", steps=2))
    assert "scoring" not in capsys.readouterr().out
    train.main(resuming("dpo"))
    assert list(Path("pairs/scores").iterdir()) == [scores]


@pytest.mark.slow
def test_a_forks_run_continues_in_that_fork_and_is_refused_elsewhere():
    with pytest.raises(Refusal, match="a fork whose model is the class Gemma"):
        train.main(resuming("fork"))
    Path("fork").rename("forked-run")
    fork(SETTING, GEMMA, BUILDING_GEMMA)
    in_fork("train.py", *resuming("forked-run"))
    assert log("forked-run", "loss") == pytest.approx(EXPECTED["fork"], rel=1e-5)


def test_an_adapter_with_saved_modules_a_reference_and_a_fingerprint_continues(capsys):
    """It is a branch under DPO, on the checkpoint of format 1."""
    shutil.copytree(STORED / "format1/checkpoint", "first")
    shutil.copytree(STORED / "fingerprinted/modules", "modules")
    shutil.copytree(STORED / "fingerprinted/scores", "pairs/scores", dirs_exist_ok=True)
    train.main(resuming("modules"))
    assert log("modules", "loss") == pytest.approx(FINGERPRINTED["modules"], rel=1e-5)
    assert "scoring" not in capsys.readouterr().out


@pytest.mark.slow
def test_a_marked_checkpoint_continues_in_its_fork():
    shutil.copytree(STORED / "fingerprinted/marked", "marked")
    Path("fork").rename("forked-run")
    fork(SETTING)
    in_fork("train.py", *resuming("marked"))
    assert log("marked", "loss") == pytest.approx(FINGERPRINTED["marked"], rel=1e-5)
