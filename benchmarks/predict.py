"""Predicts a step on a machine, with the plan's own predictor, and says what the step waits for."""

from dataclasses import replace
from typing import Any

from benchmarks import timeline
from benchmarks.options import Options, plan_for
from common import cards
from common.formatting import count, gb
from layers.unit import count_parameters
from plan import speed
from plan.fit import most_tokens
from runs.report import bottleneck, busy_shares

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
    if not options.host_memory_gb and not gpu.unified_memory:
        options = replace(options, host_memory_gb=1e6)
    _, plan = plan_for(options)
    work, placement = plan.work, plan.placement
    seconds, spans = speed.step(plan._replace(machine=plan.machine._replace(card=gpu._replace(rates=rates))))

    # Attention's FLOP depend on the length of the sequence that a typical token is in.
    lengths = work.lengths
    length = options.block_size if lengths is None else round((lengths.astype(float) ** 2).sum() / lengths.sum())
    tokens = work.typical_tokens
    tflops = tokens * work.sequence_flop(length, work.target_share * length) / length / seconds / 1e12
    host_bytes = sum(plan.host)
    busy = busy_shares(spans, seconds)

    title = (
        f"predicted, not measured: {count(count_parameters(work.units))} parameters, {tokens:,} tokens a step, on one "
    )
    title += "GPU with the rates given" if measured else gpu.name
    print(title if measured else f"{title}, {gpu.caveats}")
    print("assuming", *(f"--{name}={getattr(rates, name):g}" for name in _RATES), f"and {gb(host_bytes)} of RAM")
    print(f"{placement.keep} blocks keep their activations, and the inputs of {placement.spill} wait on the host")
    if plan.device.frozen_weights > 1e6:  # Less than that is only a few buffers.
        print(f"{gb(plan.device.frozen_weights)} of frozen weights stay on the device")
    throughput = f"{tokens / seconds:,.0f} tokens/s, {86400e-6 * tokens / seconds:,.0f}M tokens a day"
    print(f"{seconds:.1f} s a step, {throughput}, {tflops:.0f} model TFLOP/s")
    timeline.show(options, title, spans, busy)
    print(bottleneck(busy, tokens, options.clip_mode, most_tokens(work, plan.machine), bool(plan.sizes.on_disk)))
    peak = None if measured else cards.peak_of(gpu)
    figures = {"what": title, "rates": rates._asdict(), "seconds": seconds, "tflops": tflops, "busy": busy}
    return figures | {"tokens": tokens, "host_bytes": host_bytes, "mfu": peak and tflops / peak}
