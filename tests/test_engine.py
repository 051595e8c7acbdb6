"""The engine against the same templates run resident, with autograd, clip_grad_norm_ and torch's AdamW."""

import contextlib
import gc
import math
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import ADAMW, TINY, assert_near, assert_same, batches_of, engine_of, everything
from torch.utils.flop_counter import FlopCounterMode

import cpu_adam
from benchmarks.gradcheck import streamed_gradients
from benchmarks.reference import Resident, tensors
from engine.batch import Batch
from engine.device import Device
from engine.disk import Scratch
from engine.runner import Runner
from layers.architecture import RunOptions

MODELS = {  # as their units
    "plain": TINY.units(),
    "tied": replace(TINY, tie_embeddings=True).units(),
    "dropout": replace(TINY, dropout=0.2).units(),
    "biases and qk norm": replace(TINY, biases=("q_proj", "v_proj", "down_proj"), qk_norm=True).units(),
    "tiles and dropout": replace(TINY, dropout=0.2).units(RunOptions(tile=6)),
}


def check_gradients(engine, batches, n, units=None, tolerance=2e-6):
    resident = Resident(units or engine.units, tensors(engine.states), engine.device)
    loss, grads = streamed_gradients(engine, batches, n)
    assert loss == pytest.approx(resident.backward(batches, n), rel=1e-6)
    assert_near(grads, {name: p.grad for name, p in resident.weights.items()}, tolerance)


@pytest.mark.parametrize("name", MODELS)
def test_every_gradient_equals_autograd(name):
    with engine_of(MODELS[name], chunk=4) as engine:
        check_gradients(engine, *batches_of(0))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("grad_clip", [0.1, 0.0])
@pytest.mark.every_other
def test_twenty_steps_equal_torch(name, grad_clip):
    with engine_of(MODELS[name], grad_clip=grad_clip, chunk=8) as engine:
        resident = Resident(engine.units, tensors(engine.states), engine.device, grad_clip)
        for i in range(20):
            ours, theirs = (t.step(*batches_of(i), ADAMW, key=i) for t in (engine, resident))
            assert ours == pytest.approx(tuple(theirs), rel=5e-6) and ours.grad_norm > 0.1  # so the clip acts
        engine.drain()
        assert_near(tensors(engine.states), resident.weights, 1e-5)
        for plane, key in (("m", "exp_avg"), ("v", "exp_avg_sq")):
            moments = {n: resident.optimizer.state[p][key] for n, p in resident.weights.items()}
            assert_near(tensors(engine.states, plane), moments, 5e-5)


@pytest.mark.parametrize("name", ["plain", "tied", "dropout"])
def test_bfloat16_equals_mixed_precision(name):
    """The reference has fp32 weights and sums, bf16 compute, and rounds the summed gradient once."""
    with engine_of(MODELS[name], Device(dtype=torch.bfloat16)) as engine:
        resident = Resident(engine.units, tensors(engine.states), engine.device)
        resident.optimizer.register_step_pre_hook(
            lambda *_: [p.grad.copy_(p.grad.bfloat16()) for p in resident.weights.values()] and None
        )
        for i in range(5):
            ours, theirs = (t.step(*batches_of(i), ADAMW, key=i) for t in (engine, resident))
            assert ours == pytest.approx(tuple(theirs), rel=1e-5)
        engine.drain()
        assert_near(tensors(engine.states), resident.weights, 1e-5)


@pytest.mark.parametrize("tile", [0, 2])
def test_sums_over_tokens_chunks_and_tiles_are_fp32(tile):
    """In bf16, 512 equal terms add up to 256 of them."""
    c, grads = replace(TINY, n_layer=1), []
    for n in (2, 1024):
        with engine_of(c, Device(dtype=torch.bfloat16), chunk=2, tile=tile) as engine:
            batch = Batch(torch.ones(1, n).long(), torch.zeros(1, n).long())
            grads.append(streamed_gradients(engine, [batch], n)[1])
    kept = [name for name in grads[0] if "q_proj" not in name and "k_proj" not in name]  # theirs are zero
    assert_near({n: grads[1][n] for n in kept}, {n: grads[0][n] for n in kept}, 0.03)


def test_tiles_replay_their_dropout_masks(monkeypatch):
    """The oracle draws the same masks, tile by tile, under plain autograd."""

    def plainly(f, cuts, w, *xs):
        pieces = zip(*(x.split(cuts.starts.step, dim=1) for x in xs))
        return tuple(torch.cat(parts, dim=1) for parts in zip(*(f(w, *piece) for piece in pieces)))

    with engine_of(MODELS["tiles and dropout"]) as engine:
        resident = Resident(engine.units, tensors(engine.states), engine.device)
        _, grads = streamed_gradients(engine, *batches_of(0))
    monkeypatch.setattr("layers.block.tiled", plainly)
    resident.backward(*batches_of(0))
    assert_near(grads, {name: p.grad for name, p in resident.weights.items()}, 2e-6)


def test_tiles_change_gradients_by_rounding_at_most():
    with engine_of(replace(TINY, qk_norm=True), tile=4) as engine:
        check_gradients(engine, *batches_of(0), units=replace(TINY, qk_norm=True).units())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("variant", ["spill 1", "spill 3", "disk"])
def test_spilling_and_state_on_disk_change_no_bit(variant, dtype, monkeypatch):
    for module in ("disk", "state"):
        monkeypatch.setattr(f"engine.{module}.WINDOW", 384)
    results = []
    with contextlib.closing(Scratch(Path("scratch"), 0)) as scratch:
        changed = dict(scratch=scratch) if variant == "disk" else dict(spill=int(variant[-1]), spill_size=640)
        for options in ({}, changed):
            with engine_of(MODELS["dropout"], Device(dtype=dtype), grad_clip=0.1, clip_mode="running", **options) as e:
                for i in range(3):
                    e.step(*batches_of(i), ADAMW, key=i)
                e.drain()
                results.append(everything(e.states))
    assert_same(*results)


def test_the_running_clip_follows_its_definition():
    with engine_of(grad_clip=0.1, clip_mode="running") as engine:
        resident = Resident(engine.units, tensors(engine.states), engine.device)
        groups = [[resident.weights[u.prefix + n] for n in u.shapes] for u in reversed(engine.units)]
        last = [sum(p.numel() for p in group) for group in groups]
        for i in range(8):
            resident.backward(*batches_of(i))
            squares = [sum(p.grad.square().sum().item() for p in group) for group in groups]
            for k, group in enumerate(groups, 1):
                estimate = math.sqrt(sum(squares[:k]) / (sum(last[:k]) / sum(last)))
                for p in group:
                    p.grad *= min(1, 0.1 / (estimate + 1e-6))
            for group, decay in zip(resident.optimizer.param_groups, (0.1, 0.0)):
                group.update(lr=ADAMW.lr, betas=(ADAMW.beta1, ADAMW.beta2), eps=ADAMW.eps, weight_decay=decay)
            resident.optimizer.step()
            last = squares
            assert engine.step(*batches_of(i), ADAMW).grad_norm == pytest.approx(math.sqrt(sum(squares)), rel=1e-5)
        engine.drain()
        moments = {n: resident.optimizer.state[p]["exp_avg"] for n, p in resident.weights.items()}
        assert_near(tensors(engine.states, "m"), moments, 5e-5)


def test_the_running_clip_catches_a_spike_within_the_step():
    still, (batches, n) = cpu_adam.AdamW(0.0, beta1=0.0), batches_of(0)  # so m is the gradient as Adam saw it
    with engine_of(grad_clip=2.0, clip_mode="running") as engine:
        assert engine.step(batches, n, still).grad_norm < 2
        assert engine.step(batches, n / 50, still).grad_norm > 20
        engine.drain()
        assert torch.cat([m.flatten() for m in tensors(engine.states, "m").values()]).norm() == pytest.approx(2, 1e-3)


def with_template(index, wrap, c=TINY):
    units = c.units()
    units[index] = replace(units[index], template=lambda w, *xs, inner=units[index].template: wrap(inner, w, *xs))
    return units


def poison_gradient(inner, w, x, notes):
    if x.requires_grad:
        w["mlp.up_proj.weight"].register_hook(lambda grad: grad * math.inf)
    return inner(w, x, notes)


@pytest.mark.parametrize("clip_mode", ["global", "running"])
@pytest.mark.parametrize("what", ["loss", "gradient"])
def test_nothing_non_finite_reaches_the_state(clip_mode, what):
    units = (
        with_template(2, poison_gradient) if what == "gradient" else with_template(-1, lambda f, *a: f(*a) + math.inf)
    )
    with engine_of(units, grad_clip=1.0, clip_mode=clip_mode) as engine:
        before, shares = everything(engine.states), dict(engine.gradients.shares)
        assert not math.isfinite(engine.step(*batches_of(0), ADAMW).grad_norm)
        engine.drain()
        updated = ["block2", "head"] if (clip_mode, what) == ("running", "gradient") else []
        assert [name for name, state in engine.states.items() if state.step] == updated
        after = everything(engine.states)
        changed = {name for name in after if not torch.equal(before[name], after[name])}
        assert all(t.isfinite().all() for t in after.values()) and engine.gradients.shares == shares
        assert changed == {n for n in after if updated and n.startswith(("model.layers.2", "lm_head", "model.norm"))}


def test_a_tiled_block_may_ignore_a_weight():
    class WithSpare(type(TINY)):
        def shapes(self, layer):
            return super().shapes(layer) | {"spare.weight": (3, 4)}

    model = WithSpare(**vars(TINY))
    with engine_of(model, tile=4) as engine:
        check_gradients(engine, *batches_of(0), units=model.units())


def test_a_template_may_ignore_a_weight():
    units = with_template(2, lambda _, w, x, notes: x * w["post_attention_layernorm.weight"])
    with engine_of(units) as engine:
        check_gradients(engine, *batches_of(0))


@pytest.mark.parametrize("lane", ["compute", "upload", "download", "adam"])
@pytest.mark.parametrize("clip_mode", ["global", "running"])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_in_any_lane_reaches_the_caller(lane, clip_mode, error):
    class Faulty(Device):
        def span(self, name, job, unit):
            if (name, unit) == (lane, "block1"):
                raise error(lane)
            return super().span(name, job, unit)

    with pytest.raises(error, match=lane), engine_of(device=Faulty(), grad_clip=1.0, clip_mode=clip_mode) as engine:
        for i in range(2):
            engine.step(*batches_of(i), ADAMW)


def test_evaluation_equals_the_resident_loss():
    with engine_of(chunk=4) as engine:
        batches, n = batches_of(0)
        expected = Resident(engine.units, tensors(engine.states), engine.device).backward(batches, n)
        assert engine.loss(batches) / n == pytest.approx(expected, rel=1e-6)


def test_recompute_skips_the_last_matmul():
    with engine_of() as engine:
        batches, n = batches_of(0, [(2, 8)])
        engine.step(batches, n, ADAMW)
        with FlopCounterMode(display=False) as counter:
            engine.step(batches, n, ADAMW)
    block = sum(math.prod(shape) for shape in engine.units[1].shapes.values() if len(shape) == 2)
    per_token = TINY.n_layer * (8 * block - 2 * TINY.n_embd * TINY.n_hidden) + 6 * TINY.n_embd * TINY.vocab_size
    assert counter.get_flop_counts()["Global"][torch.ops.aten.mm] == 16 * per_token


def test_a_last_matmul_that_backward_needs_is_not_skipped():
    def by_length(inner, w, x, notes):  # only the later micro-batches need the last matmul's output
        return inner(w, x, notes) if x.size(1) == 9 else F.gelu(inner(w, x, notes))

    with engine_of(with_template(2, by_length)) as engine:
        check_gradients(engine, *batches_of(0))


def test_a_closed_engine_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        with engine_of() as engine:
            engine.step(*batches_of(0), ADAMW)
            engine.drain()
        alive = weakref.ref(engine)
        del engine
        assert alive() is None
    finally:
        gc.enable()


def test_a_step_with_nothing_to_train_is_refused():
    units = [replace(unit, frozen=frozenset(unit.shapes)) for unit in TINY.units()]
    with engine_of(units) as engine, pytest.raises(ValueError, match="nothing to train"):
        engine.step(*batches_of(0), ADAMW)


@pytest.mark.slow
def test_compiled_gradients_are_right_with_dropout_and_one_graph_serves_every_layer_and_length():
    from torch._dynamo.utils import counters

    torch._dynamo.reset()
    counters.clear()
    with engine_of(replace(TINY, dropout=0.2), runner=Runner(compile=True, dynamic_shapes=True), keep=1) as engine:
        for seed, shapes in enumerate([((2, 9), (3, 5)), ((4, 11), (5, 3)), ((3, 3), (2, 16))]):
            check_gradients(engine, *batches_of(seed, shapes), tolerance=1e-5)
            assert counters["stats"]["unique_graphs"] == 4  # a block's forward and backward, a kept one, and the head
