"""Timelines for Perfetto, and pictures of a timeline or a sweep."""

import json
from pathlib import Path
from typing import Any

from common.errors import Refusal
from engine.device import Span

_LANES = ("upload", "network", "compute", "download", "adam")
_COLOURS = {"weights": "#4c78a8", "forward": "#8cc084", "backward": "#2e7d32", "update": "#c44e52"}


def write_trace(spans: list[Span], path: str) -> None:
    origin = min(span.start for span in spans)
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": i, "args": {"name": lane}}
        for i, lane in enumerate(_LANES, 1)
    ]
    for lane, job, unit, start, end in spans:
        timing = {"ts": (start - origin) * 1e6, "dur": (end - start) * 1e6}
        events.append({"ph": "X", "name": f"{job} {unit}", "pid": 1, "tid": _LANES.index(lane) + 1, **timing})
    Path(path).write_text(json.dumps({"traceEvents": events}))


def _figure(width: float, height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise Refusal("--plot needs matplotlib: pip install matplotlib") from None
    return Figure(figsize=(width, height), dpi=110, layout="constrained")


def draw_timeline(spans: list[Span], title: str, path: str) -> None:
    axes, origin = (figure := _figure(10, 2.3)).subplots(), min(span.start for span in spans)
    lanes = [lane for lane in reversed(_LANES) if any(span.lane == lane for span in spans)]
    for lane, job, unit, start, end in spans:
        colour, row = _COLOURS.get(job, "#e49444"), lanes.index(lane)
        axes.barh(row, end - start, 0.7, start - origin, color=colour, edgecolor="white", linewidth=0.3)
        if end - start > (spans[-1].end - origin) / 70:
            label = unit.removeprefix("block")[:1] if not unit.startswith("block") else unit[5:]
            axes.text((start + end) / 2 - origin, row, label, ha="center", va="center", size=7, color="white")
    axes.set(
        yticks=range(len(lanes)), yticklabels=lanes, xlabel="seconds (compute: light is forward, dark is backward)"
    )
    axes.set_title(title, size=10, loc="left")
    figure.savefig(path)


def draw_sweep(sweeps: dict[str, list[dict[str, Any]]], title: str, path: str) -> None:
    figure = _figure(10, 2.8)
    for axes, (name, points) in zip(figure.subplots(1, len(sweeps), sharey=True), sweeps.items()):
        for contestant in dict.fromkeys(c for point in points for c in point["results"]):
            ran = [
                (p["value"], p["results"][contestant]["tflops"]) for p in points if "tflops" in p["results"][contestant]
            ]
            axes.plot([x for x, _ in ran], [y for _, y in ran], "o-", label=contestant)
        ticks = [point["value"] for point in points]
        axes.set(xscale="log", xlabel=name, xticks=ticks, xticklabels=ticks)
        axes.minorticks_off()
    figure.axes[0].set(ylabel="model TFLOP/s", ylim=(0, 1.1 * figure.axes[0].get_ylim()[1]))
    figure.axes[-1].legend(loc="lower right", fontsize=8)
    figure.suptitle(title, size=10)
    figure.savefig(path)


def draw_throughput(curves: dict[str, dict[str, list[tuple[int, float]]]], title: str, path: str) -> None:
    """Tokens a day against tokens a step, with a panel for each way of training and a line for each model."""
    figure = _figure(10, 3.4)
    for axes, (kind, models) in zip(figure.subplots(1, len(curves), sharey=True), curves.items()):
        for name, points in models.items():
            steps = [tokens for tokens, _ in points]
            axes.plot(steps, [rate / 1e6 for _, rate in points], "o-", label=name, markersize=4)
        axes.set(xscale="log", xlabel="tokens a step", xticks=steps, xticklabels=[f"{n // 1024}k" for n in steps])
        axes.set_title(kind, size=10)
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.axes[0].set(ylabel="million tokens a day", ylim=(0, None))
    figure.axes[0].legend(fontsize=8)
    figure.suptitle(title, size=10)
    figure.savefig(path)
