"""Predicts a step on a machine, with the plan's own predictor, and says what it waits for."""

from dataclasses import replace
from typing import Any

import model
from benchmarks import pictures
from benchmarks.options import Options
from common import cards
from data import loader
from engine.device import Span
from engine.ranks import Ranks
from plan import speed
from plan.fit import Plan, Planner, count, gb
from plan.rates import MACHINES, Rates
from runs.report import bottleneck, busy_shares
from runs.run import row_flop
from runs.start import find_origin, planner_of
from zoo.experts import Mixture


def _card(o: Options) -> cards.Card:
    """The named machine, with the user's own rates in place of its."""
    card = cards.named(o.machine or "H200")
    own = {rate: getattr(o, rate) for rate in Rates._fields[1:] if getattr(o, rate) is not None}
    if "tflops" in own:  # unless it is given too, the experts' rate keeps its proportion
        own.setdefault("expert_tflops", own["tflops"] * card.rates.expert_tflops / card.rates.tflops)
    return card._replace(rates=card.rates._replace(**own, memory_gb=o.gpu_memory_gb or card.rates.memory_gb))


def _on(o: Options, card: cards.Card) -> Options:
    """A dry run on that card, beside all the RAM that it could want."""
    host = o.host_memory_gb or (None if card.one_pool else 1e6)
    return replace(
        o, machine=card.name, dry_run=True, device="cuda", dtype="bfloat16", compile=True, host_memory_gb=host
    )


def simulate(
    o: Options, c: model.GPT, rates: Rates, spill: int = 0, plan: Plan | None = None
) -> tuple[float, list[Span]]:
    """The seconds of a step in the steady state, and its spans."""
    card = _card(o)._replace(rates=rates)
    o = _on(o, card)
    planner = Planner(o, Ranks(), loader.describe(o.dataset).conversations, loader.row_lengths(o.dataset, o.block_size))
    plan = plan or planner.plan(replace(o, recompute="all"), c)
    return speed.step(planner.needs(o, c), replace(plan, spill=spill), card)


def _flop_a_token(o: Options, c: model.GPT) -> float:
    lengths = loader.row_lengths(o.dataset, o.block_size)
    length = o.block_size if lengths is None else round((lengths.astype(float) ** 2).sum() / lengths.sum())
    return row_flop(c, length) / length  # the length is that of a typical token's row


def run(o: Options) -> dict[str, Any]:
    card = _card(o)
    o, rates = _on(o, card), card.rates
    own_rates = rates[1:] != MACHINES[card.name][1:]
    name = "GPU with the rates given" if own_rates else card.name
    origin = find_origin(o, {})
    c, planner = origin.shape, planner_of(o, origin, Ranks())
    plan = planner.check(o, c)
    seconds, spans = simulate(o, c, rates, plan.spill, plan)
    tokens = planner.needs(o, c).typical_tokens
    tflops = tokens * _flop_a_token(o, c) / seconds / 1e12
    busy = busy_shares(spans, seconds)
    title = f"predicted, not measured: {count(model.parameters(c))} parameters, {tokens:,} tokens a step, on one {name}"
    assumed = [
        f"{rates.tflops:g} TFLOP/s",
        *([f"{rates.expert_tflops:g} in the experts"] if isinstance(c, Mixture) else []),
        f"{rates.device_gbs:g} GB/s of device memory",
        f"{rates.link_gbs:g} GB/s each way on the link",
        f"{rates.adam_gbs:g} GB/s for Adam",
        *([f"{rates.disk_gbs:g} GB/s of disk"] if o.state_dir else []),
    ]
    print(
        title if own_rates else f"{title}, {cards.caveats(card)}",
        f"assuming {', '.join(assumed)}, and {gb(sum(plan.host.values()))} of RAM",
        f"{plan.keep} blocks keep their activations, and the inputs of {plan.spill} wait on the host",
        *(
            [f"{gb(staying)} of frozen weights stay on the device"]
            if (staying := plan.device["frozen weights"]) > 1e6  # less is a few buffers
            else []
        ),
        f"{seconds:.1f} s a step, {tokens / seconds:,.0f} tokens/s, {86400e-6 * tokens / seconds:,.0f}M tokens a day, "
        f"{tflops:.0f} model TFLOP/s",
        "busy: " + ", ".join(f"{lane} {share:.1%}" for lane, share in busy.items()),
        bottleneck(busy, tokens, o.clip_mode, planner.most_tokens(o, c), bool(plan.scratch)),
        sep="\n",
    )
    if o.trace:
        pictures.write_trace(spans, o.trace)
    if o.plot:
        pictures.draw_timeline(spans, title, o.plot)
    return {
        "what": title,
        "rates": rates._asdict(),
        "seconds": seconds,
        "tflops": tflops,
        "busy": busy,
        "tokens": tokens,
        "host_bytes": sum(plan.host.values()),
    }
