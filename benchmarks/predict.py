"""Predicts a step on a machine, with the plan's own predictor, and says what the step waits for."""

from dataclasses import replace
from typing import Any

from benchmarks import timeline
from benchmarks.options import Options
from common import cards
from data import loader
from engine.ranks import Ranks
from model import parameters
from plan import speed
from plan.fit import count, gb
from runs.report import bottleneck, busy_shares
from runs.run import row_flop
from runs.start import find_origin, planner_of

_RATES = ("tflops", "expert_tflops", "device_gbs", "link_gbs", "adam_gbs", "disk_gbs")


def run(options: Options) -> dict[str, Any]:
    # The user's own rates replace those of the named machine.
    gpu = cards.named(options.machine or "H200")
    measured = {name: getattr(options, name) for name in _RATES if getattr(options, name)}
    if options.tflops:  # Unless the experts' rate is given too, it keeps its proportion.
        measured.setdefault("expert_tflops", options.tflops * gpu.rates.expert_tflops / gpu.rates.tflops)
    rates = gpu.rates._replace(**measured, memory_gb=options.gpu_memory_gb or gpu.rates.memory_gb)

    # The plan is that of a dry run on this GPU, by default with all the RAM that it could want.
    options = replace(options, machine=gpu.name, dry_run=True, device="cuda", dtype="bfloat16", compile=True)
    if not options.host_memory_gb and not gpu.one_pool:
        options = replace(options, host_memory_gb=1e6)
    origin = find_origin(options, {})
    model = origin.shape
    planner = planner_of(options, origin, Ranks())
    plan = planner.check(options, model)
    needs = planner.needs(options, model)
    seconds, spans = speed.step(needs, plan, gpu._replace(rates=rates))

    # Attention's FLOP depend on the length of the sequence that a typical token is in.
    lengths = loader.row_lengths(options.dataset, options.block_size)
    length = options.block_size if lengths is None else round((lengths.astype(float) ** 2).sum() / lengths.sum())
    tokens = needs.typical_tokens
    tflops = tokens * row_flop(model, length) / length / seconds / 1e12
    host_bytes = sum(plan.host.values())
    busy = busy_shares(spans, seconds)

    title = f"predicted, not measured: {count(parameters(model))} parameters, {tokens:,} tokens a step, on one "
    title += "GPU with the rates given" if measured else gpu.name
    print(title if measured else f"{title}, {cards.caveats(gpu)}")
    print("assuming", *(f"--{name}={getattr(rates, name):g}" for name in _RATES), f"and {gb(host_bytes)} of RAM")
    print(f"{plan.keep} blocks keep their activations, and the inputs of {plan.spill} wait on the host")
    if plan.device["frozen weights"] > 1e6:  # Less than that is only a few buffers.
        print(f"{gb(plan.device['frozen weights'])} of frozen weights stay on the device")
    throughput = f"{tokens / seconds:,.0f} tokens/s, {86400e-6 * tokens / seconds:,.0f}M tokens a day"
    print(f"{seconds:.1f} s a step, {throughput}, {tflops:.0f} model TFLOP/s")
    timeline.show(options, title, spans, busy)
    print(bottleneck(busy, tokens, options.clip_mode, planner.most_tokens(options, model), bool(plan.scratch)))
    figures = {"what": title, "rates": rates._asdict(), "seconds": seconds, "tflops": tflops, "busy": busy}
    return figures | {"tokens": tokens, "host_bytes": host_bytes}
