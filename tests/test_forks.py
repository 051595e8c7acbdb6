"""What researchers do to a model either trains rightly, or is refused by name."""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import ADAMW, ROOT, TINY, assert_near, assert_same, batches_of, engine_of, run, saved
from test_engine import check_gradients
from test_zoo import FAMILIES, shape_of
from torch.utils.flop_counter import FlopCounterMode

import cpu_adam
import model
from benchmarks import gradcheck
from benchmarks.gradcheck import streamed_gradients
from benchmarks.reference import Resident, tensors
from checkpoint.folder import open_folder
from common.errors import Refusal
from configure import settings
from data import loader
from engine.batch import Batch, Batching
from engine.device import Device
from engine.runner import Runner
from layers.architecture import RunOptions
from layers.attention import attend
from layers.costs import Costs, Load
from layers.lora import LoRA
from layers.measure import unit_costs
from layers.notes import Notes
from layers.unit import Side
from model import GPT
from runs import selfcheck

WAYS = {
    "kept": (0, dict(keep=3)),
    "recomputed": (0, {}),
    "spilled": (0, dict(spill=2, spill_size=640)),
    "tiled": (6, {}),
}


@pytest.fixture
def building(monkeypatch):
    """Makes train.py build a fork's class, or set its fields."""
    return lambda kind=GPT, **more: monkeypatch.setattr(settings, "GPT", lambda **fields: kind(**fields | more))


def forked(c, **parts):
    return type("Fork", (type(c),), parts)(**vars(c))


class Greedy(GPT):
    def mlp(self, w, x, notes):
        return super().mlp(w, x, notes) + x.repeat(1, 1, 512).tanh()[..., : self.n_embd]


def test_a_block_that_saves_512_times_its_input_is_refused_where_it_does_not_fit(building):
    usual = dict(n_embd=1024, n_head=8, block_size=2048, batch_size=8, device="cuda", gpu_memory_gb=12, dry_run=True)
    Path("out").mkdir()
    Path("out/log.jsonl").touch()
    run("absent", **usual)
    building(Greedy)
    with pytest.raises(Refusal, match="lacks .* of device memory"):
        run("absent", **usual)


@pytest.mark.parametrize("variant", [*FAMILIES, "adapters"])
@pytest.mark.parametrize("tile", [0, 48])
def test_measured_flop_are_those_that_a_real_block_launches(variant, tile):
    c, lora = (TINY, LoRA(2, 2)) if variant == "adapters" else (shape_of(variant), None)
    unit = replace(c, windows=()).units(RunOptions(tile=tile, lora=lora))[2]
    w = {name: torch.randn(shape, requires_grad=name in unit.trained) for name, shape in unit.shapes.items()}
    grouped = lambda a, b, ends, out_shape: 2 * a[0] * a[1] * b[-1]  # noqa: E731
    ours = {torch.ops.nanomega.grouped_mm: grouped, torch.ops.nanomega.grouped_mm_dw: grouped}
    with FlopCounterMode(display=False, custom_mapping=ours) as counter:
        unit.template(w, torch.randn(2, 128, c.n_embd, requires_grad=True), Notes()).sum().backward()
    costs = unit_costs(unit, Load(256, 128, 4))
    assert costs.model_flop - 3 * costs.attention_flop + costs.repeated_flop == pytest.approx(counter.get_total_flops())


def with_item(self, w, x, notes):
    return x * x.sum().item()


def with_mask(self, w, x, notes):
    return x + x[x > 0].sum()


@pytest.mark.parametrize(("mlp", "line"), [(with_item, r"x.sum\(\).item"), (with_mask, r"x\[x > 0\]")])
def test_a_template_that_needs_values_is_named_and_may_state_its_costs(mlp, line, tokens, building):
    kind = type("NeedsValues", (GPT,), dict(mlp=mlp))
    building(kind)
    with pytest.raises(RuntimeError, match=r"replace\(unit, costs=") as error:
        run(tokens, n_layer=1)
    assert re.search(
        line, [str(entry.statement) for entry in error.traceback if entry.path.name == "test_forks.py"][-1]
    )

    def block(self, layer):
        return replace(GPT.block(self, layer), costs=lambda load: Costs(saved=load.size(99)))

    building(type("Stated", (kind,), dict(block=block)))
    assert len(run(tokens)) == 9


def changes_its_input(self, w, x, notes):
    x += self.mlp(w, x.clone(), notes)
    return x


def changes_a_weight(self, w, x, notes):
    w["mlp.up_proj.weight"].data.clamp_(-1, 1)
    return GPT.forward(self, w, x, notes)


def mixes_tokens(self, w, x, notes):
    return GPT.forward(self, w, x + x.cumsum(1) / 9, notes)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (changes_its_input, r"changes its input in place, at test_forks.py:\d+: x \+="),
        (changes_a_weight, "changes mlp.up_proj.weight in place"),
        (mixes_tokens, "FAILED: tiled blocks differ.*notes.across"),
    ],
)
def test_gradcheck_names_a_template_that_is_not_pure_or_not_token_wise(forward, message, building):
    building(type("Impure", (GPT,), dict(forward=forward)))
    with pytest.raises((Refusal, SystemExit), match=message):
        gradcheck.main(["--device=cpu", "--n_layer=1", "--threads=1"])


class Sided(GPT):
    """The embedding gives, the first block takes and gives, and the last block and the head take."""

    def embed(self, w, tokens, notes):
        x = super().embed(w, tokens, notes)
        notes.give("start", x)
        return x

    def mlp(self, w, x, notes):
        y = super().mlp(w, x + w.get("start", 0), notes)
        if "start" in w and "early" not in w:
            notes.give("early", y.sum(-1))
        return y * w["early"].cos()[..., None] if "early" in w else y

    def loss(self, w, x, targets, notes):
        losses = F.cross_entropy(self.logits(w, x + w["start"]), targets, reduction="none")
        return (losses * w["weights"] * w["early"].exp()).sum()

    def wired(self, units):
        start, early = {"start": Side((self.n_embd,))}, {"early": Side()}
        embedding, first, middle, last, head = units
        return [
            replace(embedding, gives=start),
            replace(first, takes=start, gives=early),
            middle,
            replace(last, takes=start | early),
            replace(head, takes=start | early | {"weights": Side((), torch.float32)}),
        ]


def weighted(seed, *shapes):
    batches, n = batches_of(seed, *shapes)
    for batch in batches:
        batch.side = {"weights": torch.rand(batch.x.shape)}
    return batches, n


def by_hand(c, weights, batches, n):
    """Sided, with no notes and no units."""
    w = {name: t.clone().requires_grad_() for name, t in weights.items()}
    for batch in batches:
        x = start = w["model.embed_tokens.weight"][batch.x]
        for layer in range(3):
            own = {name.removeprefix(f"model.layers.{layer}."): t for name, t in w.items()}
            attended = attend(
                *c.qkv(own, c.norm(own, "input_layernorm", x), Notes(positions=torch.arange(x.size(1))[None]))
            )
            x = x + model.linear(own, "self_attn.o_proj", attended)
            y = model.swiglu(own, "mlp", c.norm(own, "post_attention_layernorm", x) + start * (layer != 1))
            early = y.sum(-1) if layer == 0 else early  # noqa: F821
            x = x + (y * early.cos()[..., None] if layer == 2 else y)
        losses = F.cross_entropy(c.logits(w, x + start).mT, batch.y, reduction="none")
        ((losses * batch.side["weights"] * early.exp()).sum() / n).backward()
    return {name: t.grad for name, t in w.items()}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("frozen", ["none", "model.embed", ("model.embed", "model.layers.0")])
def test_side_tensors_have_their_gradients_and_reach_evaluation(way, frozen):
    tile, options = WAYS[way]
    names = frozenset(name for unit in TINY.units() for name in unit.full_shapes if name.startswith(frozen))
    c, (batches, n) = Sided(**vars(TINY)), weighted(0)
    with engine_of(c, tile=tile, frozen=names, chunk=4, **options) as engine:
        weights = tensors(engine.states)
        loss, gradients = streamed_gradients(engine, batches, n)
        assert engine.loss(batches) / n == pytest.approx(loss, rel=1e-6)
        assert Resident(engine.units, weights, engine.device).backward(batches, n) == pytest.approx(loss, rel=1e-6)
        with pytest.raises(
            Refusal, match="head takes weights, which no earlier unit gives and the batch does not carry"
        ):
            engine.loss(batches_of(0)[0])
    assert_near(gradients, {name: g for name, g in by_hand(c, weights, batches, n).items() if name not in names}, 5e-6)


class Noisy(GPT):
    def mlp(self, w, x, notes):
        if notes.training:
            w = w | {"mlp.up_proj.weight": w["mlp.up_proj.weight"] + notes.randn_like("up", w["mlp.up_proj.weight"])}
        return super().mlp(w, x, notes)


@pytest.mark.slow
def test_side_tensors_and_noise_are_compiled_once_for_every_length_and_step():
    torch._dynamo.reset()
    c = type("Both", (Sided, Noisy), {})(**vars(TINY))
    with engine_of(c, runner=Runner(compile=True, dynamic_shapes=True), keep=1) as engine:
        graphs = []
        for seed, shapes in enumerate([((2, 9), (3, 5)), ((4, 11), (5, 3))]):
            check_gradients(engine, *weighted(seed, shapes), tolerance=2e-5)
            engine.step(*weighted(seed, shapes), ADAMW, key=seed + 1)
            engine.drain()
            graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert graphs[0] == graphs[1]


def test_noise_belongs_to_the_step_and_is_off_in_evaluation():
    x, y = torch.randint(37, (2, 4, 9), generator=torch.Generator().manual_seed(0))
    losses = []
    for tile, batches, key in [
        (0, [Batch(x, y)], 0),
        (6, [Batch(x[:1], y[:1]), Batch(x[1:], y[1:], 1)], 0),
        (0, [Batch(x, y)], 1),
    ]:
        with engine_of(Noisy(**vars(TINY)), tile=tile) as engine, engine_of(TINY) as plain:
            assert engine.loss(batches) == pytest.approx(plain.loss(batches), rel=1e-6)
            check_gradients(engine, batches, 36)
            losses.append(engine.step(batches, 36, ADAMW, key).loss)
    assert losses[0] == pytest.approx(losses[1], rel=1e-6) and losses[0] != pytest.approx(losses[2], rel=1e-4)


def size_penalty(totals):
    return totals["size"].sum(), {"size": totals["size"].sum()}


@pytest.mark.parametrize("variant", [*FAMILIES, "qwen3_moe with a dense layer"])
@pytest.mark.parametrize("tile", [0, 6])
def test_a_penalty_reaches_every_family_and_adds_to_the_balance_loss(variant, tile):
    def forward(self, w, x, notes):
        y = GPT.forward(self, w, x, notes)
        notes.note("size", y.square().mean(-1))
        return y

    def wired(self, units):
        return [units[0], *(unit.with_penalty({"size": ()}, size_penalty) for unit in units[1:-1]), units[-1]]

    c, (batches, n) = shape_of(variant), batches_of(0)
    fork = forked(c, forward=forward, wired=wired)
    with engine_of(fork, tile=tile) as engine, engine_of(c, tile=tile) as plain:
        ours, usual = (streamed_gradients(it, batches, n)[1] for it in (engine, plain))
        assert engine.figures.keys() == {"size", *plain.figures} and engine.figures["size"] > 0
        w = {name: t.requires_grad_() for name, t in tensors(plain.states).items()}
    for batch in batches:
        x = batch.x
        for unit in c.units()[:-1]:
            x = unit.template({name: w[unit.prefix + name] for name in unit.shapes}, x, Notes())
            if unit.name != "embedding":
                (x.square().mean(-1) * batch.mask).sum().backward(retain_graph=True)
    assert_near(ours, {name: g if w[name].grad is None else g + w[name].grad for name, g in usual.items()}, 1e-3)


def noting_loss(self, w, x, targets, notes):
    notes.statistics["size"] = x.sum()
    return GPT.loss(self, w, x, targets, notes)


def with_statistics(index):
    return lambda _, units: [u.with_penalty({"size": ()}, size_penalty) if u is units[index] else u for u in units]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (dict(loss=noting_loss), "head notes or gives size, but its unit does not declare"),
        (dict(loss=noting_loss, wired=with_statistics(-1)), "the head cannot have statistics"),
        (dict(wired=with_statistics(1)), "block0 declares size, but its template never notes"),
        (
            dict(wired=lambda _, units: [replace(units[0], penalties=(size_penalty,)), *units[1:]]),
            "no unit declares stat",
        ),
    ],
)
def test_a_statistic_that_would_be_ignored_is_refused(parts, message, tokens, building):
    building(type("Noting", (GPT,), parts))
    with pytest.raises(Refusal, match=message):
        run(tokens)


@pytest.mark.parametrize("fields", [dict(windows=(3, 0)), dict(windows=(3, 40)), dict(norm_eps=0.1)])
def test_a_field_that_a_fork_sets_is_saved(fields, tokens, building):
    building(**fields)
    whole = run(tokens, "whole")
    run(tokens, max_iters=3)
    assert run(tokens) == whole
    assert fields.items() <= vars(open_folder("out/latest").model).items()


def test_a_field_that_the_run_would_overrule_is_refused(tokens, building):
    building(dropout=0.1)
    with pytest.raises(Refusal, match="the model sets dropout"):
        run(tokens)


def test_a_checkpoint_opens_as_its_subclass_and_never_imports_one(tokens, building):
    building(Noisy)
    run(tokens)
    assert type(open_folder("out/latest").model) is Noisy
    building(GPT)
    with pytest.raises(Refusal, match="has __class__=.*Noisy"):
        run(tokens)
    Path("trap.py").write_text("open('executed', 'w')")
    config = json.loads((path := Path("out/latest/config.json")).read_text())
    for name in ("trap", "trap.Model", "GPT"):
        path.write_text(json.dumps(config | {"nanomega": {"class": name}}))
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Refusal, match=f"the class {name}"):
            patch.setattr(sys, "path", [".", *sys.path])
            open_folder("out/latest")
    assert not Path("executed").exists()


def test_padding_stays_padding_in_a_batch_that_is_built_anew():
    sequences = loader.Dataset(str(ROOT / "tests/stored/format1/data")).split("train", 96, 257).take(0, 8, 0)
    padded = [batch for batch in sequences.batches(Batching(1024, multiple=64)) if not batch.mask.all()]
    assert padded
    for batch in padded:
        assert replace(batch, x=batch.x + 1).mask.equal(batch.mask)
        assert replace(batch, x=batch.x[:, :-3], y=batch.y[:, :-3]).mask.equal(batch.mask[:, :-3])


@pytest.fixture
def optimizer(monkeypatch):
    monkeypatch.setattr(cpu_adam, "kernel", lambda: None)
    return lambda rule: monkeypatch.setattr(cpu_adam, "torch_update", rule)


def test_an_optimizer_draws_random_numbers_only_from_a_generator_of_its_own(tokens, optimizer):
    optimizer(lambda name, w, *_: w.add_(torch.randn_like(w), alpha=1e-3))
    with pytest.raises(Refusal, match=r"draws random numbers \(randn_like\).*generator="):
        run(tokens, dropout=0.1)
    optimizer(lambda name, w, *_: w.add_(torch.randn(w.shape, generator=torch.Generator()), alpha=1e-3))
    assert len(run(tokens, dropout=0.1)) == 9


def test_only_an_element_wise_optimizer_may_have_its_tensors_cut_up(tokens, optimizer):
    optimizer(lambda name, w, g, *_: w.sub_(g.sign(), alpha=1e-3))
    run(tokens, "whole", grad_clip=0)
    run(tokens, grad_clip=0, state_dir="scratch")
    assert_same(saved("out/latest"), saved("whole/latest"))
    optimizer(lambda name, w, g, *_: w.sub_(g / g.norm(), alpha=0.1))
    with pytest.raises(Refusal, match="the optimizer needs all of"):
        run(tokens, "cut", grad_clip=0, state_dir="scratch")


@pytest.mark.parametrize(("variant", "start"), [("ministral3", 1), ("qwen3_5_text", 0)])
def test_a_new_norms_scale_starts_as_the_others_do(variant, start):
    c = shape_of(variant)
    usual = type(c).shapes
    c = forked(c, shapes=lambda self, layer: usual(self, layer) | {"ln_3.weight": (32,)})
    with engine_of(c) as engine:
        assert (tensors(engine.states)["model.layers.1.ln_3.weight"] == start).all()


class ValueTable(GPT):
    """The embedding gives a view of one more table, and something that is not contiguous."""

    def embed(self, w, tokens, notes):
        rows = w["extra.table"][: tokens.size(1)].expand(len(tokens), -1, -1)
        notes.give("view", rows)
        notes.give("strided", (2 * rows.mT.contiguous()).mT)
        return super().embed(w, tokens, notes)

    def loss(self, w, x, targets, notes):
        return super().loss(w, x + w["view"] + w["strided"].tanh(), targets, notes)

    def wired(self, units):
        sides, first = dict.fromkeys(("view", "strided"), Side((self.n_embd,))), units[0]
        first = replace(first, shapes=first.shapes | {"extra.table": (9, self.n_embd)}, gives=sides)
        return [first, *units[1:-1], replace(units[-1], takes=sides)]


@pytest.mark.parametrize("frozen", [(), ("model.embed_tokens.weight",)])
def test_a_side_tensor_may_be_any_view_and_come_from_beside_a_frozen_table(frozen):
    batches, n = batches_of(0)
    with engine_of(ValueTable(**vars(TINY)), frozen=frozenset(frozen), chunk=4) as engine:
        resident = Resident(engine.units, tensors(engine.states), engine.device)
        loss, gradients = streamed_gradients(engine, batches, n)
    assert loss == pytest.approx(resident.backward(batches, n), rel=1e-6) and gradients["extra.table"].any()
    assert_near(gradients, {name: p.grad for name, p in resident.weights.items() if p.requires_grad}, 5e-6)


def test_the_self_check_takes_a_block_that_remembers_any_shape_or_takes_a_root():
    def mlp(self, w, x, notes):
        (order,) = notes.remember("order", lambda: (w["input_layernorm.weight"].argsort(),))
        return GPT.mlp(self, w, x[..., order], notes) * (w["weights"].sqrt()[..., None] if "weights" in w else 1)

    for takes in ({}, {"weights": Side()}):
        units = forked(TINY, mlp=mlp).units()
        block = replace(units[1], takes=takes)
        sizes = SimpleNamespace(largest_shape=(1, 600) if takes else (2, 300), load=Load(600, 300, packed=bool(takes)))
        errors = selfcheck._block(units, block, Device(), Runner(), sizes, keep=False, cache=False)
        assert len(errors) > 9 and all(error < 1e-5 for error in errors.values())
