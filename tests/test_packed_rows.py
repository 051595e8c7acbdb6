"""Sequences that are packed into one row train as they would one at a time."""

import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import ADAMW, TINY, engine_of, log, run
from test_zoo import CHATS, FAMILIES, has_experts, make
from tiny_models import tiny
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.reference import Resident, tensors
from checkpoint.folder import open_folder
from data.loader import Sequences
from engine.batch import Batching
from engine.losses import StepObjective
from layers import attention, delta, fla, heads, probe
from layers.architecture import RunOptions
from layers.bounds import most_sequences
from layers.lora import LoRA
from layers.objectives import Tokens, dpo
from layers.unit import Side
from model import GPT, IGNORE
from runs.build import fill_weights
from zoo import qwen3_5

ALONE = Batching(most_tokens=1)
PACKED = Batching(most_tokens=160, multiple=8, packed=True)
DISTILLATION = heads.Distillation(shared_ids=37, top_k=3)


def model_of(family):
    if family == "llama":
        return replace(TINY, windows=(0, 5, 0))
    make(family)
    model = open_folder("source").model
    return replace(model, router_loss=0.5) if has_experts(family) else model


def random_sequences(seed):
    """One has a single token, one fills a micro-batch, and one has no target."""
    generator = np.random.default_rng(seed)
    items = []
    for length in generator.permutation([1, 160, *generator.integers(2, 90, 6)]):
        x, y = generator.integers(37, size=(2, length))
        items.append((x, np.where(generator.random(length) < (0.6 if items else 0), y, IGNORE)))
    return Sequences(items)


def moved_from_zero(engine):
    """Gives adapters and biases values, without which they would have no effect."""
    for state in engine.states.values():
        state.weight += 0.05 * torch.randn(state.weight.shape, generator=torch.Generator().manual_seed(0))


def largest_error(model, seed, objective="cross_entropy", options=RunOptions(), keep=0):  # noqa: B008
    """Of the loss and the gradients of a packed step, beside autograd's for one sequence at a time."""
    sequences = random_sequences(seed)
    model = replace(model, router_loss=0) if objective == "dpo" and hasattr(model, "router_loss") else model
    *body, head = model.units(options)
    *whole_body, _ = model.units(options._replace(tile=0))
    packed, alone = sequences.batches(PACKED), sequences.batches(ALONE)
    assert len(packed) < len(alone) == len(sequences.items)
    step_objective = None
    oracle_head = head
    if objective == "distill":
        head = oracle_head = heads.student(head, model, DISTILLATION)
        scores = [np.float32([[-1, -1.5, -2, -1.3, i, i + 1, i + 2] for i in x % 30]) for x, _ in sequences.items]
        for batch in (*packed, *alone):
            batch.side = {"teacher": batch.lay_out([scores[i] for i in batch.indices])}
    if objective == "dpo":
        head, oracle_head = heads.weighted(head, model), heads.token_losses(head, model)
        zeros = torch.zeros(8, 160)
        cells = [
            batch.lay_out([160 * i + np.arange(n) for i, n in zip(batch.indices, batch.lengths)]) for batch in packed
        ]
        step_objective = StepObjective(
            lambda t: dpo(t, SimpleNamespace(dpo_beta=0.01)), oracle_head, zeros, zeros, cells
        )

    got = {}

    def note(state, gradient, *_):
        got.update({state.unit.prefix + name: g.clone() for name, g in state.layout.bind(gradient).items()})

    with engine_of([*body, head], chunk=48, keep=keep) as engine:
        moved_from_zero(engine)
        oracle = Resident([*whole_body, oracle_head], tensors(engine.states), engine.device)
        loss = engine.step(packed, sequences.targets, ADAMW, 0, step_objective, note).loss
        engine.drain()
    if objective == "dpo":
        in_order = sorted(alone, key=lambda batch: batch.indices)
        table = torch.stack([F.pad(oracle.loss(batch), (0, 160 - batch.x.numel())) for batch in in_order])
        value, _ = step_objective.function(Tokens(table, zeros, zeros))
        value.backward()
        wanted_loss = value.item()
    else:
        wanted_loss = oracle.backward(alone, sequences.targets)
    wanted = {name: weight.grad for name, weight in oracle.weights.items() if weight.requires_grad}
    assert got.keys() == wanted.keys()
    floor = 1e-3 * max(gradient.norm() for gradient in wanted.values())
    errors = [(got[name] - gradient).norm() / max(gradient.norm(), floor) for name, gradient in wanted.items()]
    return max(abs(loss / wanted_loss - 1), *errors)


@pytest.mark.parametrize("family", ["llama", *FAMILIES])
@pytest.mark.parametrize("objective", ["cross_entropy", "dpo", "distill"])
def test_a_packed_step_has_the_gradients_of_its_sequences_alone(family, objective):
    chance = random.Random(f"{family} {objective}")
    model = model_of(family)
    assert probe.keeps_sequences_apart(model, 160)
    for tile in (0, 50):
        options = RunOptions(tile=tile, lora=chance.choice([None, LoRA(2, 4, ("*", "experts"))]))
        assert largest_error(model, chance.randrange(10**6), objective, options, keep=chance.choice([0, 3])) < 1e-4


def token_losses(model, sequences):
    *body, head = model.units()
    (batch,) = sequences.batches(Batching(10**4, 8, packed=True))
    with engine_of(model) as engine:
        moved_from_zero(engine)
        (values,) = engine.token_values([batch], [*body, heads.token_losses(head, model)])
    return dict(zip(batch.indices, values[batch.mask].split(batch.lengths)))


@pytest.mark.parametrize("family", ["llama", *FAMILIES])
def test_changing_one_sequence_changes_no_other(family):
    model, sequences = model_of(family), random_sequences(0)
    before = token_losses(model, sequences)
    changed = next(i for i, (x, y) in enumerate(sequences.items) if 1 < len(x) < 160 and y.max() >= 0)
    x, y = sequences.items[changed]
    sequences.items[changed] = (36 - x, y)
    after = token_losses(model, sequences)
    rounding = 2e-6 if family != "llama" and has_experts(family) else 0  # an expert's matmul has other rows now
    assert [i for i in before if (before[i] - after[i]).abs().max() > rounding] == [changed]


LEAKS = {
    "attention": (attention, "_reach", lambda usual: lambda window, bounds: usual(window, None)),
    "the convolution": (qwen3_5, "_convolve", lambda usual: lambda x, taps, bounds: usual(x, taps, None)),
    "the delta state": (delta, "_decays", lambda usual: lambda g, positions: usual(g, None)),
}


@pytest.mark.parametrize("leak", LEAKS)
def test_a_planted_leak_is_found_by_these_tests_and_by_the_run(leak, monkeypatch):
    model = model_of("qwen3_5_text")
    module, name, leaky = LEAKS[leak]
    monkeypatch.setattr(module, name, leaky(getattr(module, name)))
    assert largest_error(model, 0) > 1e-2
    assert not probe.keeps_sequences_apart.__wrapped__(model, 160)


class OwnAttention(GPT):
    def attend(self, w, qkv, notes):
        q, k, v = (t.transpose(1, 2) for t in qkv)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)


class ShiftsItsLastChannel(GPT):
    def mlp(self, w, x, notes):
        return super().mlp(w, torch.cat((x[..., :-1], F.pad(x[:, :-1, -1:], (0, 0, 1, 0))), -1), notes)


class CountsPositionsItself(GPT):
    def mlp(self, w, x, notes):
        return super().mlp(w, x, notes) * (1 + torch.arange(x.size(1), device=x.device) // 1000)[:, None]


class SmearsInTraining(GPT):
    def embed(self, w, tokens, notes):
        x = super().embed(w, tokens, notes)
        return x.cumsum(1) if notes.training else x


@pytest.mark.parametrize("fork", [OwnAttention, ShiftsItsLastChannel, CountsPositionsItself, SmearsInTraining])
def test_a_fork_that_would_mix_sequences_gets_one_a_row(fork, monkeypatch, capsys):
    monkeypatch.setattr("configure.settings.GPT", fork)
    usual = dict(block_size=96, vocab_size=257, max_iters=2, eval_iters=0, save=False)
    run(CHATS, "rows", **usual, batch_size=4)
    assert "one a row" in " ".join(capsys.readouterr().out.split())
    run(CHATS, "alone", **usual, batch_size=1, gradient_accumulation_steps=4)
    assert log("rows", "loss") == pytest.approx(log("alone", "loss"), rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "packs"), [("gpt2", True), ("gemma3_text", True), ("glm4_moe", True), ("lfm2", False)]
)
def test_a_bridged_model_packs_only_if_it_keeps_sequences_apart(kind, packs):
    theirs = tiny(kind, **{"layer_types": ["conv", "full_attention"] * 2} if kind == "lfm2" else {}).eval()
    theirs.save_pretrained("source")
    model = open_folder("source").model
    assert probe.keeps_sequences_apart(model, 100) == packs
    if packs:
        items = [(x[:100], y[:100]) for x, y in random_sequences(0).items]
        x, y = ([torch.tensor(item[side]) for item in items] for side in (0, 1))
        wanted = sum(F.cross_entropy(theirs(a[None]).logits[0], b, reduction="sum") for a, b in zip(x, y))
        with engine_of(model) as engine:
            fill_weights(engine, open_folder("source"))
            assert engine.loss(Sequences(items).batches(PACKED)) == pytest.approx(wanted.item(), rel=1e-5)


@pytest.mark.parametrize("seed", range(30))
def test_micro_batches_are_nearly_equal_and_within_their_limits(seed):
    chance = random.Random(seed)
    mean = chance.choice([1, 4, 6])
    lengths = [min(4096, int(chance.lognormvariate(mean, 0.9)) + 1) for _ in range(chance.choice([1, 3, 90, 2000]))]
    parts = chance.choice([1, 3])
    groups = Batching(8192, 8, True, parts).groups(lengths)
    tokens = [sum(lengths[i] for i in group) for group in groups]
    assert sorted(i for group in groups for i in group) == list(range(len(lengths)))
    assert max(tokens) <= 8192 and max(map(len, groups)) <= most_sequences(8192)
    assert len(groups) % parts == 0 or len(groups) == len(lengths)
    assert max(tokens) - min(tokens) <= max(lengths)


def test_the_head_runs_on_the_targets_alone():
    def flop(targets):
        y = np.where(np.arange(160) < targets, 1, IGNORE)
        with engine_of() as engine, FlopCounterMode(display=False) as counter:
            engine.step(Sequences([(y.clip(0), y)]).batches(PACKED), targets, ADAMW)
        return counter.get_total_flops()

    assert flop(160) - flop(40) == 120 * 6 * TINY.n_embd * TINY.vocab_size


class HeadTakesTheEmbedding(GPT):
    def embed(self, w, tokens, notes):
        x = super().embed(w, tokens, notes)
        notes.give("first", x)
        return x

    def loss(self, w, x, targets, notes):
        return super().loss(w, x + w["first"], targets, notes)

    def wired(self, units):
        first = {"first": Side((self.n_embd,))}
        return [replace(units[0], gives=first), *units[1:-1], replace(units[-1], takes=first)]


def test_a_side_tensor_gets_its_gradient_from_scattered_targets():
    assert largest_error(HeadTakesTheEmbedding(**vars(TINY)), 0) < 1e-4


@pytest.mark.parametrize(
    ("installed", "card", "cause"),
    [
        ({"fla-core": "0.6.2", "triton": "3.7.1"}, 9, None),
        ({"fla-core": "0.6.2", "triton": "3.6.0"}, 8, None),
        ({"fla-core": "0.6.2", "triton": "3.6.0"}, 9, "Triton 3.7.1"),
        ({"triton": "3.7.1"}, 9, "not installed"),
        ({"fla-core": "0.7.0", "triton": "3.7.1"}, 9, "0.6"),
    ],
)
def test_fla_runs_only_where_it_can(installed, card, cause, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (card, 0))
    found = {name: [SimpleNamespace(version=version)] for name, version in installed.items()}
    monkeypatch.setattr(fla.metadata, "distributions", lambda name: found.get(name, []))
    obstacle = fla.obstacle.__wrapped__(128, torch.bfloat16)
    assert cause in obstacle if cause else obstacle is None
