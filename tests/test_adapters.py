"""Frozen tensors and adapters, against autograd and against peft."""

import copy
import json
import shutil
from dataclasses import fields, replace
from pathlib import Path

import peft
import published
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import ADAMW, ROOT, TINY, assert_near, assert_same, batches_of, engine_of, flags, log, run
from safetensors.torch import load_file, save_file
from test_carried import make as make_with_vision
from test_carried import reopen as reopen_with_vision
from test_pretrained import make as make_dense
from test_pretrained import our_logits
from test_ranks import torchrun
from test_zoo import CHATS, make, reopen, stored

import bench
import sample
import train
from benchmarks.reference import Resident, tensors
from checkpoint.folder import open_folder
from checkpoint.load import load
from common.errors import Refusal
from data import loader, prepare
from engine import state
from engine.batch import Batching
from engine.device import Device
from engine.gradients import Clip
from engine.placement import Placement
from engine.ranks import Ranks
from engine.runner import Runner
from layers.architecture import RunOptions
from layers.costs import Load
from layers.measure import costs_of
from stream import Engine

FROZEN = {
    "the embedding": (TINY, ("model.embed",)),
    "a block between": (TINY, ("model.layers.1.",)),
    "part of a block": (TINY, ("model.layers.1.mlp", "model.layers.2.input", "lm_head")),
    "all below the last block": (replace(TINY, dropout=0.2), ("model.embed", "model.layers.0", "model.layers.1")),
    "all but the head": (TINY, ("model.",)),
    "tied, the table": (replace(TINY, tie_embeddings=True), ("model.embed",)),
    "tied, all else": (replace(TINY, tie_embeddings=True), ("model.layers", "model.norm")),
}
LORA = dict(init_from="source", lora_rank=4, lora_alpha=6, block_size=96, eval_iters=0, decay_lr=False)
X = torch.randint(12, 256, (2, 16), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("case", FROZEN)
@pytest.mark.parametrize("options", [dict(grad_clip=0.05, keep=1), dict(grad_clip=1e3, clip_mode="running")])
@pytest.mark.every_other
def test_freezing_equals_autograd(case, options):
    model, starts = FROZEN[case]
    tile = 6 if case == "tied, all else" else 0
    frozen = frozenset(name for unit in model.units() for name in unit.full_shapes if name.startswith(starts))
    with engine_of(model, frozen=frozen, tile=tile, **options) as engine:
        before = tensors(engine.states)
        resident = Resident(model.units(RunOptions(tile=tile)), before, engine.device, options["grad_clip"])
        for name in frozen:
            resident.weights[name].requires_grad_(False)
        for i in range(10):
            ours, theirs = (t.step(*batches_of(i), ADAMW, key=i) for t in (engine, resident))
            assert ours == pytest.approx(tuple(theirs), rel=5e-6)
        engine.drain()
        after = tensors(engine.states)
        assert_near(after, resident.weights, 1e-5)
        assert {name for name in after if after[name].equal(before[name])} == frozen
        assert tensors(engine.states, "m").keys() == after.keys() - frozen


def test_a_state_that_does_not_train_among_others_is_frozen():
    units, device = TINY.units(), Device()
    states = state.allocate(units, device) | {"block1": state.HostState(units[2], device, train=False)}
    state.initialise(states, 0)
    before, engine = tensors(states), Engine(units, states, device, Runner(), Placement(), Clip(0.0))
    engine.step(*batches_of(0), ADAMW)
    engine.drain()
    assert all(t.equal(before[name]) == ("layers.1." in name) for name, t in tensors(states).items())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_frozen_tensors_keep_their_bits_in_checkpoints_and_across_a_resume(dtype):
    make("qwen3_moe")
    usual = dict(init_from="source", block_size=96, dtype=dtype, freeze="*.experts.*, model.embed_tokens.weight")
    whole = run(CHATS, "whole", **usual)
    run(CHATS, **usual, max_iters=3)
    assert run(CHATS, **usual) == whole
    original, result = stored("source"), stored("out/latest")
    assert_same(result, stored("whole/latest"))
    assert all(result[name].float().equal(t) == ("experts" in name or "embed" in name) for name, t in original.items())
    with pytest.raises(Refusal, match="began with freeze="):
        run(CHATS, **usual | dict(freeze=None))


def with_peft(folder, **options):
    return peft.PeftModel.from_pretrained(reopen("source"), folder, **options)


@pytest.mark.parametrize("family", ["qwen2", "gpt_oss", "qwen3_5_moe_text"])
@pytest.mark.parametrize("clip", [dict(grad_clip=0.01), dict(grad_clip=1e3, clip_mode="running", recompute="all")])
@pytest.mark.every_other
def test_ten_steps_equal_peft(family, clip, tokens):
    make_dense(family) if family == "qwen2" else make(family)
    run(tokens, "start", **LORA, max_iters=0)
    theirs = with_peft("start/latest", is_trainable=True)
    run(tokens, **LORA, **clip, max_iters=10, learning_rate=1e-3, gradient_accumulation_steps=2)
    trained = [p for p in theirs.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-3, (0.9, 0.95), weight_decay=0.1)
    split = loader.Dataset(str(tokens)).split("train", 96, 256)
    for i, ours in enumerate(log()):
        (batch,) = split.take(4 * i, 4, 1337).batches(Batching(10**6))
        loss = F.cross_entropy(theirs(batch.x).logits.flatten(0, 1), batch.y.flatten())
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, clip["grad_clip"])
        optimizer.step()
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=2e-5)
    ours = load_file("out/latest/adapter_model.safetensors")
    assert_near(ours, peft.get_peft_model_state_dict(theirs), 2e-4)
    assert not any("experts." in name or "router" in name or "gate." in name for name in ours)

    expected = with_peft("out/latest")(X).logits
    run(tokens, "merged", init_from="out/latest", max_iters=0, eval_iters=0, save_optimizer=False)
    for logits in (our_logits("out/latest", X), reopen("merged/latest")(X).logits):
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", ["qwen3_5", "mistral3"])
def test_peft_opens_an_adapter_of_a_model_that_also_sees(kind):
    make_with_vision(kind)
    run(CHATS, **LORA, learning_rate=0.01)
    theirs = peft.PeftModel.from_pretrained(reopen_with_vision("source"), "out/latest")
    torch.testing.assert_close(our_logits("out/latest", X), theirs(input_ids=X).logits, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_an_adapter_run_resumes_exactly_on_any_ranks_and_samples(capsys):
    make("qwen3_moe")
    usual = LORA | dict(dtype="bfloat16", gradient_accumulation_steps=2, lora_targets="q_proj,layers.1.self_attn.*")
    whole = run(CHATS, "whole", **usual)
    run(CHATS, **usual, max_iters=3)
    train.main(["--init_from=resume", "--max_iters=6"])
    assert log() == whole and len(stored("out/latest")) == 2 * 5 and not Path("out/latest/config.json").exists()
    assert_same(stored("out/latest"), stored("whole/latest"))

    usual |= dict(dtype="float32", freeze="model.layers.0.*")
    torchrun(2, **usual, out_dir="ranks", max_iters=3)
    for ours, expected in zip(run(CHATS, "ranks", **usual), run(CHATS, "one", **usual), strict=True):
        assert ours == pytest.approx(expected, rel=1e-5)

    capsys.readouterr()
    sample.main(flags(start="The", temperature=0, max_new_tokens=5))
    greedy = with_peft("out/latest").generate(
        torch.tensor([list(b"The")]), max_new_tokens=5, suppress_tokens=range(256, 264)
    )
    assert capsys.readouterr().out == bytes(greedy[0].tolist()).decode(errors="replace") + "\n"


def test_an_adapter_that_peft_wrote_is_read_and_trained_on(tokens):
    adapters = peft.LoraConfig(r=2, lora_alpha=5, use_rslora=True, target_modules=["v_proj"], init_lora_weights=False)
    theirs = peft.get_peft_model(make_dense("qwen3"), adapters)
    theirs.save_pretrained("theirs")
    torch.testing.assert_close(our_logits("theirs", X), theirs(X).logits, rtol=0, atol=1e-5)
    run(tokens, init_from="theirs", lora_rank=2, max_iters=0)
    torch.testing.assert_close(with_peft("out/latest")(X).logits, theirs(X).logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (dict(freeze="model.layer.0.*"), r"model.layer.0.\* matches no tensor; did you mean model.layers.0"),
        (dict(freeze="*"), "nothing to train"),
        (dict(freeze="*.experts.3.*"), "experts all together"),
        (dict(lora_rank=2, freeze="*.self_attn.*"), "nothing to train"),
        (dict(lora_rank=2, lora_targets="q_prog"), "q_prog matches none.*did you mean q_proj"),
        (dict(lora_rank=2, lora_targets="mlp.gate"), "mlp.gate matches none"),
        (dict(lora_alpha=2), "need a lora_rank"),
        (dict(lora_rank=2, init_from="scratch"), "need a base model"),
    ],
)
def test_bad_settings_are_refused(more, message, tokens):
    make("qwen3_moe")
    with pytest.raises(Refusal, match=message):
        run(tokens, **dict(init_from="source") | more)


@pytest.mark.parametrize("fault", ["missing", "changed", "use_dora", "bias", "rank_pattern"])
def test_an_adapter_that_cannot_be_trusted_is_refused(fault, tokens):
    make_dense("qwen3")
    run(tokens, **LORA, max_iters=1)
    if fault == "missing":
        shutil.rmtree("source")
    elif fault == "changed":
        weights = stored("source")
        weights["model.layers.1.mlp.up_proj.weight"][3, 4] += 1e-3
        save_file(weights, "new")
        Path("new").replace("source/model.safetensors")
    else:
        config = json.loads((path := Path("out/latest/adapter_config.json")).read_text())
        path.write_text(json.dumps(config | {fault: "all"}))
    message = "base of the adapter.*cannot be opened" if fault == "missing" else fault
    for attempt in (dict(out_dir="merged", init_from="out/latest"), LORA):
        with pytest.raises(Refusal, match=message):
            run(tokens, **attempt)


@pytest.mark.parametrize("name", ["source", "out/latest"])
def test_loading_changes_nothing_in_a_folder(name):
    """The base carries a vision tower, and the adapter is merged into it."""

    def described(folder):
        values = {field.name: getattr(folder, field.name) for field in fields(folder)}
        base = folder.adapters_base and described(folder.adapters_base)
        return values | dict(stored_names=list(folder.stored_names), names=folder.names, adapters_base=base)

    make_with_vision("qwen3_5")
    run(CHATS, **LORA, max_iters=1)
    folder = open_folder(name)
    before, weights = copy.deepcopy(described(folder)), []
    for _ in range(2):
        states = state.allocate(folder.model.units(), Device())
        load(folder, states, Ranks())
        weights.append(tensors(states))
        assert described(folder) == before
    assert_same(*weights)


def test_adapters_may_not_replace_their_base(tokens):
    run(tokens)
    with pytest.raises(Refusal, match="would replace their base"):
        run(tokens, init_from="out/latest", overwrite=True, lora_rank=2)


@pytest.mark.parametrize(
    ("name", "gpu", "host"), [("meta-llama/Llama-3.1-70B", 24, 192), ("openai/gpt-oss-120b", 32, 256)]
)
@pytest.mark.slow
def test_with_adapters_large_models_fit_a_workstation(name, gpu, host):
    shape, _ = published.stand_in(name, Path("shape"))
    words = [shape, *flags(gpu_memory_gb=gpu, host_memory_gb=host, block_size=4096, batch_size=1, step_tokens=16384)]
    with pytest.raises(Refusal, match="--lora_rank=16"):
        train.main([*words, "--dry_run"])
    bench.main(["predict", *words, "--lora_rank=16", "--json=figures.json"])
    assert json.loads(Path("figures.json").read_text())["busy"]["adam"] < 0.01


def test_frozen_weights_count_two_thirds_and_those_below_backward_one_third():
    names = [name for unit in TINY.units()[:3] for name in unit.full_shapes]
    block, head = 2 * 16 * 16 + 2 * 16 * 8 + 3 * 16 * 24, 16 * 37
    frozen = frozenset(name for name in names if "layers.1.input" not in name)
    costs = costs_of(TINY.units(RunOptions(frozen=frozen)), Load(1, 1))
    assert sum(c.model_flop for c in costs) == (2 + 4 + 6) * block + 6 * head + (1 + 3 + 3) * 2 * 16


@pytest.mark.slow
def test_adapters_teach_the_example_answer(instruct, capsys):
    prepare.main([str(ROOT / "data/example.jsonl"), "--out=chats", f"--tokenizer={instruct}", "--val_fraction=0"])
    words = flags(init_from=instruct, dataset="chats", lora_rank=16, learning_rate=3e-3, epochs=10, eval_iters=0)
    train.main(["configure/finetune.py", *words, "--threads=2", "--out_dir=out"])
    capsys.readouterr()
    sample.main(["--chat", "--start=What is nanomega?", "--temperature=0"])
    taught = json.loads((ROOT / "data/example.jsonl").read_text().splitlines()[0])["messages"][-1]["content"]
    assert capsys.readouterr().out.strip() == taught
    assert len(json.loads(Path("out/latest/adapter_config.json").read_text())["revision"]) == 40
    assert transformers.AutoTokenizer.from_pretrained("out/latest").chat_template
