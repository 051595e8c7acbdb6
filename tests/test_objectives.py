"""DPO and distillation, against their definitions under autograd and against TRL; and the scores that they rest on."""

import json
import math
import random
import re
import shutil
from pathlib import Path

import peft
import published
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import ROOT, assert_near, assert_same, flags, log, run, saved
from test_prepare import LETTERS, prepared
from test_ranks import torchrun
from test_zoo import CHATS, make, quantise, reopen, stored
from torch.utils._python_dispatch import TorchDispatchMode

import train
from common.errors import Refusal
from data import loader, prepare, scores
from layers import objectives
from runs import scoring

USUAL = dict(init_from="source", block_size=64, learning_rate=1e-3, decay_lr=False, eval_iters=0, max_iters=10)
DPO = USUAL | dict(objective="dpo", dpo_beta=0.3, batch_size=1, gradient_accumulation_steps=3)
DISTILL = USUAL | dict(objective="distill", teacher="teacher", teacher_top_k=5, block_size=96, batch_size=3)
RECIPES = re.findall(r"```python\n(@objective.*?)```", (ROOT / "docs/objectives.md").read_text(), re.DOTALL)


def turn(role, content):
    return {"role": role, "content": content}


def llama(folder, seed, vocab_size=264):
    torch.manual_seed(seed)
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
    config = transformers.LlamaConfig(vocab_size=vocab_size, initializer_range=0.2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return reopen(folder)


def pairs(n=24, *words):
    chance = random.Random(0)
    records = [
        dict(prompt=f"{i}?", chosen="yes" * chance.randint(1, 6), rejected="no" * chance.randint(1, 9))
        for i in range(n)
    ]
    prepared(records, "in.jsonl", "--pairs", "--val_fraction=0.25", *words, tokenizer=LETTERS)
    return "set"


def padded(sequences):
    x, y = ([torch.tensor(sequence[side]) for sequence in sequences] for side in (0, 1))
    return torch.nn.utils.rnn.pad_sequence(x, True), torch.nn.utils.rnn.pad_sequence(y, True, -100)


def log_chances(theirs, x, y):
    return -F.cross_entropy(theirs(x).logits.mT, y, reduction="none")


def assert_ten_steps_equal(theirs, dataset, block_size, loss_of):
    trained = [p for p in theirs.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(
        [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in trained], 1e-3, (0.9, 0.95)
    )
    split = loader.Dataset(str(dataset)).split("train", block_size, 264)
    assert len(log()) == 10
    for i, ours in enumerate(log()):
        loss = loss_of(*padded(split.take(3 * i, 3, 1337).items))
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)


def definitions(name, chances, reference, y):
    n, total, gain = (y >= 0).sum(1), chances.sum(1), (chances - reference).sum(1)
    if name == "dpo":
        return -F.logsigmoid(0.3 * (gain[::2] - gain[1::2])).mean()
    if name == "ipo":
        return ((gain[::2] / n[::2] - gain[1::2] / n[1::2] - 1 / 0.6) ** 2).mean()
    odds = torch.logit((total / n).exp())
    return (-total[::2] / n[::2] - 0.3 * F.logsigmoid(odds[::2] - odds[1::2])).mean()


@pytest.fixture
def recipes(monkeypatch):
    assert len(RECIPES) == 3 and all(len(recipe.splitlines()) <= 10 for recipe in RECIPES)
    exec("\n".join(RECIPES), names := dict(vars(objectives)))
    yield
    for name in ("ipo", "orpo", "confident"):
        del names["OBJECTIVES"][name]


@pytest.mark.parametrize(
    ("name", "cut"),
    [("dpo", {}), ("dpo", dict(batch_size=3, gradient_accumulation_steps=1, tile_size=20)), ("ipo", {}), ("orpo", {})],
)
def test_an_objective_over_pairs_equals_its_definition(name, cut, recipes):
    theirs, reference = llama("source", 0), reopen("source")
    run(pairs(), **DPO | cut | dict(objective=name))

    def loss_of(x, y):
        return definitions(name, log_chances(theirs, x, y), log_chances(reference, x, y).detach(), y)

    assert_ten_steps_equal(theirs, "set", 64, loss_of)
    assert_near(stored("out/latest"), dict(theirs.named_parameters()), 1e-4)
    assert Path("set/scores").exists() == (name != "orpo")
    if name == "dpo":
        first, *_, last = log()
        assert first["loss"] == pytest.approx(math.log(2), abs=1e-7) and last["ranked_rightly"] == 1
        assert last["reward_margin"] == pytest.approx(last["reward_chosen"] - last["reward_rejected"], rel=1e-5)


def test_tokens_can_be_weighed_by_their_own_probability(recipes):
    theirs = llama("source", 0)
    run(CHATS, **USUAL | dict(block_size=96), objective="confident", batch_size=1, gradient_accumulation_steps=3)

    def loss_of(x, y):
        chances = log_chances(theirs, x, y)[y >= 0]
        return -(chances.detach().exp() * chances).mean()

    assert_ten_steps_equal(theirs, CHATS, 96, loss_of)


def test_dpo_with_adapters_equals_trl():
    import datasets
    import trl

    llama("source", 0)
    usual = DPO | dict(lora_rank=4)
    run(pairs(), "start", **usual | dict(max_iters=0))
    run("set", **usual)
    theirs = peft.PeftModel.from_pretrained(reopen("source"), "start/latest", is_trainable=True)
    codec = transformers.AutoTokenizer.from_pretrained(LETTERS, pad_token="<end>", eos_token="<end>")
    options = trl.DPOConfig("trl", beta=0.3, use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False)
    unused = datasets.Dataset.from_list([dict(prompt="a", chosen="b", rejected="c")])
    trainer = trl.DPOTrainer(theirs, reopen("source"), args=options, train_dataset=unused, processing_class=codec)

    def loss_of(x, y):
        """TRL has all the chosen sequences first, and each with its last token."""
        order = [0, 2, 4, 1, 3, 5]
        ids, trained = F.pad(x, (0, 1)), F.pad(y >= 0, (1, 0))
        ids = torch.where(trained, F.pad(y, (1, 0)), ids)[order]
        batch = dict(input_ids=ids, attention_mask=torch.ones_like(ids), completion_mask=trained[order].long())
        return trainer.compute_loss(theirs, batch)

    assert_ten_steps_equal(theirs, "set", 64, loss_of)


@pytest.mark.parametrize(("vocab_size", "k"), [(264, 5), (260, 5), (272, 999)])
def test_distillation_equals_its_definition(vocab_size, k):
    """The vocabularies may be padded differently."""
    theirs, teacher = llama("source", 0), llama("teacher", 1, vocab_size)
    shutil.copytree(CHATS, "chats")
    run("chats", **DISTILL | dict(teacher_top_k=k, batch_size=1, gradient_accumulation_steps=3))

    def loss_of(x, y):
        p, q = (it(x).logits[y >= 0][:, : min(264, vocab_size)].double().softmax(1) for it in (teacher, theirs))
        top, ids = p.detach().topk(min(k, 264))
        buckets = [
            it if k > 264 else F.pad(it, (0, 1)) + F.pad(1 - it.sum(1, True), (k, 0)) for it in (top, q.gather(1, ids))
        ]
        return (buckets[0] * (buckets[0] / buckets[1]).log()).sum(1).mean()

    assert_ten_steps_equal(theirs, "chats", 96, loss_of)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_as_its_own_teacher_or_reference_is_no_different_even_with_dropout_in_the_run(dtype, tokens):
    make("qwen3_moe")
    first, *_ = run(tokens, **DISTILL | dict(teacher="source", max_iters=1, eval_iters=1, dropout=0.1), dtype=dtype)
    assert abs(first["val_loss"]) < 1e-7
    first, *_ = run(pairs(), "dpo", **DPO | dict(max_iters=1), dtype=dtype)
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-7)


@pytest.mark.parametrize("case", ["fp8", "low halves", "merged"])
def test_the_reference_is_loaded_as_the_student_is(case):
    make("qwen3_moe")
    pairs()
    usual = DPO | dict(max_iters=1, dtype="bfloat16")
    if case == "fp8":
        quantise("fp8")
    else:
        run("set", "first", **usual, lora_rank=2 * (case == "merged"))
        usual |= dict(init_from="first/latest") | (dict(dtype="float32", lora_rank=2) if case == "low halves" else {})
    assert run("set", **usual)[0]["loss"] == pytest.approx(math.log(2), abs=1e-7)


def test_each_teacher_has_scores_of_its_own_also_in_an_evaluation():
    llama("source", 0)
    run(shutil.copytree(CHATS, "chats"), "lora", **USUAL | dict(block_size=96, max_iters=2), lora_rank=2)
    shutil.copytree("lora/latest", "stronger")
    config = json.loads((path := Path("stronger/adapter_config.json")).read_text())
    path.write_text(json.dumps(config | {"lora_alpha": 8}))
    last = run("chats", **DISTILL | dict(teacher="lora/latest", max_iters=1, eval_iters=1))[-1]
    for more in ([], ["--teacher=stronger"]):
        train.main(["--init_from=resume", "--eval_only", "--eval_iters=1", *more])
    same, other = (json.loads(line)["val_loss"] for line in Path("out/evaluations.jsonl").read_text().splitlines())
    assert same == pytest.approx(last["val_loss"], rel=1e-4) and other != pytest.approx(same, rel=0.2)


@pytest.mark.parametrize("objective", ["dpo", "distill"])
@pytest.mark.slow
def test_ranks_epochs_step_tokens_and_evaluation(objective):
    llama("source", 0), llama("teacher", 1)
    dataset = pairs() if objective == "dpo" else shutil.copytree(CHATS, "chats")
    usual = (DPO if objective == "dpo" else DISTILL) | dict(eval_iters=2, eval_interval=2)
    usual |= dict(dataset=dataset, step_tokens=200, epochs=1.5)
    torchrun(2, **usual)
    shutil.rmtree(f"{dataset}/scores")
    for ours, expected in zip(log(), run(**usual, out_dir="one"), strict=True):
        assert ours == pytest.approx(expected, rel=1e-4, abs=1e-5)
    assert max(log(key="tokens")) <= 200 and log(key="val_loss")[-1] < log(key="val_loss")[0]
    assert objective == "distill" or log(key="val_ranked_rightly")[-1] == 1


def scored_sequences(dataset):
    return sum(path.stat().st_size for path in Path(dataset).glob("scores/*/index.bin")) // 24


@pytest.mark.parametrize(
    "start", [dict(init_from="scratch", vocab_size=264), dict(lora_rank=2), dict(dtype="bfloat16")], ids=str
)
def test_a_run_keeps_its_first_reference_and_scores_only_what_it_visits(start, monkeypatch, capsys):
    llama("source", 0)
    usual = DPO | start | dict(max_iters=5)
    whole = run(pairs(), "whole", **usual)
    shutil.rmtree("set/scores")
    run("set", **usual | dict(max_iters=1))
    assert scored_sequences("set") == 6

    add, calls = scores.Scores.add, []
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(scoring, "_PASS_ON_CPU", 1)
        patch.setattr(
            scores.Scores,
            "add",
            lambda *args: calls.pop().throw(KeyboardInterrupt) if calls else calls.append(_ for _ in [add(*args)]),
        )
        run("set", **usual)
    with open(next(Path("set").glob("scores/*/index.bin")), "ab") as index:
        index.write(b"torn")
    assert scored_sequences("set") == 12
    train.main(["--init_from=resume", "--max_iters=5"])
    assert log() == whole and scored_sequences("set") == 30
    assert_same(stored("out/latest"), stored("whole/latest"))
    capsys.readouterr()
    assert run("set", "again", **usual) == whole and not re.search(
        "^scoring [\\d,]+ tokens", capsys.readouterr().out, re.M
    )


def test_bad_input_is_refused_by_name(tokens):
    llama("source", 0), llama("teacher", 1)
    for dataset, settings, message in (
        (pairs(), USUAL, "set holds pairs, which objective=cross_entropy cannot use"),
        (CHATS, DPO, "objective=dpo needs pairs.*--pairs=True"),
        ("set", DPO | dict(objective="dop"), "did you mean dpo"),
        (tokens, USUAL | dict(teacher="teacher"), "a teacher needs objective=distill"),
    ):
        with pytest.raises(Refusal, match=message):
            run(dataset, **settings)
    table = json.loads(Path(LETTERS, "tokenizer.json").read_text())
    table["model"]["vocab"] |= {"a": 98, "b": 97}
    Path("teacher/tokenizer.json").write_text(json.dumps(table))
    with pytest.raises(Refusal, match="the teacher teacher has another tokenizer"):
        run(shutil.copytree(CHATS, "chats"), **DISTILL)

    run("set", **DPO | dict(max_iters=2))
    (folder,) = Path("set/scores").iterdir()
    for name, message in (("scores.bin", "are damaged"), ("about.json", "belong to another model or other data")):
        good = (folder / name).read_bytes()
        (folder / name).write_bytes(good.replace(b'"data": "', b'"data": "0') if "json" in name else b"\1" + good)
        with pytest.raises(Refusal, match=f"{folder} {message}"):
            run("set", "other", **DPO)
        (folder / name).write_bytes(good)
    before = saved("out/latest")
    llama("source", 5)
    with pytest.raises(Refusal, match="more data must be scored by .*source.*gone or has changed"):
        train.main(["--init_from=resume", "--max_iters=4"])
    assert_same(saved("out/latest"), before)


ASK, GOOD, BAD = [turn("system", "S"), turn("user", "Q")], turn("assistant", "A"), turn("assistant", "B")
SHAPES = [
    dict(system="S", prompt="Q", chosen="A", rejected="B"),
    dict(system="S", question="Q", chosen="A", rejected="B"),
    dict(prompt=ASK, chosen=[GOOD], rejected=[BAD]),
    dict(chosen=[*ASK, GOOD], rejected=[*ASK, BAD]),
    dict(prompt="Q", chosen=[*ASK, GOOD], rejected=[*ASK, BAD], messages=[*ASK, GOOD], score_chosen=8.0),
    dict(system="S", chosen="\n\nHuman: Q\n\nAssistant: A", rejected="\n\nHuman: Q\n\nAssistant: B"),
    dict(
        system="S",
        conversations=[{"from": "human", "value": "Q"}],
        chosen={"from": "gpt", "value": "A"},
        rejected={"from": "gpt", "value": "B"},
    ),
    dict(messages=[*ASK, GOOD], rejected_response="B"),
    dict(messages=json.dumps(ASK), chosen=[GOOD], rejected="B", source="a judge"),
    dict(messages=[*ASK, GOOD], rejected_messages=[*ASK, BAD]),
    dict(system="S", prompt="Q", messages=[*ASK, GOOD], chosen="A", rejected="B"),
    dict(system="S", prompt="\n\nHuman: Q\n\nAssistant:", chosen=" A", rejected=" B"),
    dict(prompt=ASK, chosen=[ASK[1], GOOD], rejected=[ASK[1], BAD]),
    dict(input=dict(messages=ASK), preferred_output=[GOOD], non_preferred_output=[BAD]),
]


@pytest.mark.parametrize("record", SHAPES, ids=range(len(SHAPES)))
def test_each_side_of_a_pair_is_the_sequence_of_the_same_chat(record):
    """So it has one start, one stop token, and the prompt's own tokens."""
    expected = prepared([{"messages": [*ASK, GOOD]}, {"messages": [*ASK, BAD]}], tokenizer=LETTERS)
    assert prepared([record], "in.jsonl", "--pairs", tokenizer=LETTERS) == expected


def test_only_what_differs_is_trained_and_useless_pairs_are_counted(capsys):
    earlier = [*ASK, turn("assistant", "E"), turn("user", "Q")]
    records = [dict(chosen=[*earlier, GOOD], rejected=[*earlier, BAD]), dict(prompt="Q", chosen="A", rejected="A")]
    records += [dict(prompt="Q" * 200, chosen="A", rejected="B"), dict(prompt="Q", chosen="A", rejected="")]
    ids, mask = prepared(records, "in.jsonl", "--pairs", tokenizer=LETTERS)
    assert [i for i, on in zip(ids, mask) if on] == [*b"A", 256, *b"B", 256] * 2
    out = capsys.readouterr().out
    assert "skipped 1: chosen and rejected are equal" in out and "skipped 1: no assistant reply" in out
    split = loader.Dataset("set").split("train", 128, 264)
    assert len(split) == 1 and "1 pairs are left out" in split.note
    assert json.loads(Path("set/meta.json").read_text())["format"] == 2
    with pytest.raises(Refusal, match="skipped 1: .*different prompts"):
        prepared(
            [dict(chosen=[*ASK, GOOD], rejected=[turn("user", "R"), BAD])], "in.jsonl", "--pairs", tokenizer=LETTERS
        )


def test_the_stored_pairs_and_scores_keep_opening():
    """A new run scores anew, as those scores name their model only by samples of its weights."""
    shutil.copytree(ROOT / "tests/stored/pairs", "pairs")
    (old,) = Path("pairs/scores").iterdir()
    expected = json.loads(Path("pairs/expected.json").read_text())
    train.main([*expected["settings"], f"--init_from={ROOT / 'tests/stored/format1/checkpoint'}", "--dataset=pairs"])
    assert log(key="loss") == pytest.approx(expected["losses"], rel=1e-4)
    (new,) = set(Path("pairs/scores").iterdir()) - {old}
    then, now = (scores.Scores(Path("pairs"), json.loads((it / "about.json").read_text()), 1) for it in (old, new))
    for sequence in loader.Dataset("pairs").split("train", 64, 257).take(0, 6, 1337).items:
        assert then[sequence] == pytest.approx(now[sequence], abs=1e-4)


@pytest.mark.parametrize("objective", ["dpo", "distill"])
def test_logits_exist_for_one_chunk_at_a_time(objective):
    class Widest(TorchDispatchMode):
        rows = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (264,) and not result.is_meta:
                self.rows = max(self.rows, result.numel() // 264 * (result.size(0) != 32))  # but for the head's weights
            return result

    llama("source", 0), llama("teacher", 1)
    dataset, usual = (pairs(), DPO) if objective == "dpo" else (shutil.copytree(CHATS, "chats"), DISTILL)
    with Widest() as widest:
        run(dataset, **usual | dict(max_iters=1, tile_size=28, eval_iters=1))
    assert widest.rows == 7


def test_a_120b_teacher_and_a_20b_student_fit_a_desktop(capsys):
    student, teacher = (published.stand_in(f"openai/gpt-oss-{size}", Path(size))[0] for size in ("20b", "120b"))
    machine = flags(machine="RTX4090", host_memory_gb=80, teacher=teacher.partition("=")[2], dry_run=True)
    train.main(["configure/distill.py", student, *machine])
    plan = " ".join(capsys.readouterr().out.split())
    assert re.search(r"up to 32,768,000 tokens, in 69.\d GB of RAM .* 8.5 GB of disk, in .* \(predicted\)", plan)
    with pytest.raises(Refusal, match="scoring with .*120b does not fit"):
        train.main(["configure/distill.py", student, *machine, "--host_memory_gb=48"])


@pytest.mark.slow
@pytest.mark.exhaustive
def test_with_real_weights_dpo_ranks_held_out_pairs(instruct):
    chance, words = random.Random(0), "tide moon heron quay lamp fog rope gull sail dune reef kelp"
    things = words.split()
    pairs = [(a, b) for a in things for b in things if a != b]
    records = [
        dict(prompt=f"Which would you draw, a {a} or a {b}?", chosen=f"Gladly, a {a}.", rejected=f"I would draw a {b}.")
        for a, b in chance.sample(pairs, 48)
    ]
    prepared(records, "in.jsonl", "--pairs", "--val_fraction=0.33", tokenizer=instruct)
    usual = flags(
        dataset="set", gradient_accumulation_steps=2, learning_rate=1e-5, save=False, threads=2, out_dir="out"
    )
    train.main(["configure/dpo.py", *usual])
    print(log(key="val_ranked_rightly"), log(key="val_loss"))
    assert log(key="val_ranked_rightly")[-1] > 0.8 and log(key="val_loss")[-1] < 0.6


@pytest.mark.slow
@pytest.mark.exhaustive
def test_with_real_weights_a_student_ends_nearer_to_its_teacher(smollm, instruct):
    prepare.main([str(ROOT / "docs"), "--out=text", f"--tokenizer={smollm}"])
    usual = flags(init_from=smollm, dataset="text", block_size=128, batch_size=2, max_iters=12, eval_iters=3, threads=2)
    usual = ["configure/finetune.py", *usual, "--save_optimizer=False", "--eval_interval=99"]
    distill = flags(objective="distill", teacher=instruct)
    train.main([*usual, *distill, "--out_dir=distilled"])
    train.main([*usual, "--out_dir=plain"])
    train.main([*usual, *distill, "--init_from=plain/latest", "--eval_only", "--out_dir=judged"])
    print(log("distilled", "val_loss"), log("judged", "val_loss"))
    assert log("distilled", "val_loss")[-1] < min(log("distilled", "val_loss")[0], log("judged", "val_loss")[0])
