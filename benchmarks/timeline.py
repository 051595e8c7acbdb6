"""Shows what each lane did during a step: as busy shares, as a trace for Perfetto, and as a picture."""

import json
from pathlib import Path
from typing import Any

from benchmarks.options import Options
from common.errors import Refusal
from engine.device import Span

_LANES = ("upload", "network", "compute", "download", "adam")
_COLOURS = {"weights": "#4c78a8", "forward": "#8cc084", "backward": "#2e7d32", "update": "#c44e52"}


def show(options: Options, title: str, spans: list[Span], busy: dict[str, float]) -> None:
    print("busy:", ", ".join(f"{lane} {share:.1%}" for lane, share in busy.items()))
    first = min(span.start for span in spans)
    spans = [span._replace(start=span.start - first, end=span.end - first) for span in spans]
    if options.trace:
        _write_trace(spans, options.trace)
    if options.plot:
        _draw(spans, title, options.plot)


def _write_trace(spans: list[Span], path: str) -> None:
    events: list[dict[str, Any]] = []
    for thread, lane in enumerate(_LANES, 1):
        events.append({"ph": "M", "name": "thread_name", "pid": 1, "tid": thread, "args": {"name": lane}})
    for lane, job, unit, start, end in spans:
        timing = {"ts": start * 1e6, "dur": (end - start) * 1e6}
        events.append({"ph": "X", "name": f"{job} {unit}", "pid": 1, "tid": _LANES.index(lane) + 1, **timing})
    Path(path).write_text(json.dumps({"traceEvents": events}))


def _draw(spans: list[Span], title: str, path: str) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise Refusal("--plot needs matplotlib: pip install matplotlib") from None
    figure = Figure(figsize=(10, 2.3), dpi=110, layout="constrained")
    axes = figure.subplots()
    lanes = [lane for lane in reversed(_LANES) if any(span.lane == lane for span in spans)]
    for lane, job, unit, start, end in spans:
        y = lanes.index(lane)
        axes.barh(y, end - start, 0.7, start, color=_COLOURS.get(job, "#e49444"), edgecolor="white", linewidth=0.3)
        if end - start > spans[-1].end / 70:  # A shorter bar has no room for a label.
            label = unit.removeprefix("block") if unit.startswith("block") else unit[0]
            axes.text((start + end) / 2, y, label, ha="center", va="center", size=7, color="white")
    axes.set_yticks(range(len(lanes)), lanes)
    axes.set_xlabel("seconds (compute: light is forward, dark is backward)")
    axes.set_title(title, size=10, loc="left")
    figure.savefig(path)
