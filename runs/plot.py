"""Draws the losses and the learning rate of one run or several, from their logs. A run may still be going."""

import contextlib
import json
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

if not __package__:  # run as a script: the project's root is what imports start from
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from common.errors import Refusal, run_command
from common.options import option, parse

_Curves = dict[str, dict[int, float]]  # each figure's values, by step or by tokens


@dataclass(frozen=True)
class _Options:
    """usage: python runs/plot.py OUT_DIR... [--out=FILE] [--x=tokens] [--log]"""

    out: str | None = option(None, "the picture: a .png, .svg or .pdf (default: plot.png in the first OUT_DIR)")
    x: Literal["step", "tokens"] = option("step", "what the curves are drawn over")
    log: bool = option(False, "a logarithmic axis for the loss")


def _curves(out_dir: Path, x: str = "step") -> _Curves:
    path = out_dir / "log.jsonl"
    if not path.is_file():
        raise Refusal(f"there is no {path}; name a run's out_dir")
    curves: _Curves = defaultdict(dict)
    tokens = 0
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):  # a line may be torn
            row = json.loads(line)
            tokens = row.get("total_tokens", tokens + row.get("tokens", 0))  # older logs have no total
            for prefix in ("", "val_"):  # an objective's own loss would not compare with other runs'
                row[f"{prefix}loss"] = row.get(f"{prefix}cross_entropy", row.get(f"{prefix}loss"))
            for name, value in row.items():
                if (name in ("loss", "lr") or name.startswith("val_loss")) and value is not None:
                    curves[name][int(row["iter"] if x == "step" else tokens)] = float(value)
    return curves


def _draw(runs: dict[str, _Curves], out: Path, options: _Options) -> None:
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        raise Refusal("drawing needs matplotlib: pip install matplotlib") from None
    matplotlib.rcParams["text.parse_math"] = False  # a folder's name may have dollar signs
    figure = Figure(figsize=(10, 6), layout="constrained")
    losses, rates = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    for i, (run, curves) in enumerate(runs.items()):
        rates.plot(*zip(*curves.pop("lr", {}).items()), color=f"C{i}")
        for j, (name, values) in enumerate(sorted(curves.items())):
            style = {"alpha": 0.45} if name == "loss" else {"marker": "os^vD"[(i + j - 1) % 5], "fillstyle": "none"}
            label = f"{run}: {name}" if len(runs) > 1 else name
            losses.plot(*zip(*values.items()), color=f"C{i if len(runs) > 1 else j}", label=label, **style)
    losses.set(ylabel="loss", yscale="log" if options.log else "linear", title=", ".join(runs))
    rates.set(xlabel=options.x, ylabel="learning rate", ylim=0)
    if losses.lines:
        legend = figure.legend(losses.lines, ["?"] * len(losses.lines), loc="outside right upper")
        for text, line in zip(legend.texts, losses.lines):  # it would leave out a label that begins with _
            text.set_text(str(line.get_label()))
    try:
        figure.savefig(out, dpi=120)
    except ValueError as error:
        raise Refusal(f"{out}: {error}") from None


def main(argv: list[str]) -> None:
    given = list(parse(_Options, argv))
    out_dirs = [Path(word).expanduser() for key, word in given if not key] or [Path("out")]
    options = _Options(**{key: value for key, value in given if key})
    out = Path(options.out or out_dirs[0] / "plot.png").expanduser()
    _draw({str(out_dir): _curves(out_dir, options.x) for out_dir in out_dirs}, out, options)
    print(f"wrote {out}")


if __name__ == "__main__":
    run_command(main)
