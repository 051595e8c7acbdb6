"""Tells how a run is going: a progress bar or plain lines, log.jsonl, and wandb when asked."""

import contextlib
import math
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import asdict
from numbers import Real
from typing import Any

from tqdm import tqdm

from common import hub, provenance
from common.errors import Refusal, say, warn
from configure.settings import Settings
from engine.device import Span
from plan.fit import most_tokens
from runs.log import Log
from runs.run import Run

_SETTINGS = "run_settings.json"
_PROFILED = range(4, 7)  # the steps of this process that are timed lane by lane, once compiling is over


def busy_shares(spans: list[Span], seconds: float) -> dict[str, float]:
    shares: dict[str, float] = defaultdict(float, dict.fromkeys(("compute", "upload", "download", "adam"), 0.0))
    for span in spans:
        shares[span.lane] += (span.end - span.start) / seconds
    return dict(shares)


def bottleneck(
    busy: dict[str, float], tokens: int, clip_mode: str, most: float = math.inf, on_disk: bool = False
) -> str:
    """Says in one line what bounds the step, and the setting that would relieve it. `most` tokens a step would fit."""
    if busy["compute"] >= 0.9:
        return f"compute is the bottleneck, busy {busy['compute']:.0%} of the step"
    # A lane's time does not grow with the tokens. It must fit into the pass that it runs beside: forward
    # is a quarter to a third, and has half the uploads, and all of Adam under the global clip.
    adam = 3.5 if clip_mode == "global" and not on_disk else 1.5
    stretch = {"upload": 2, "network": 2, "download": 1.5, "adam": adam}
    need, lane = max((busy[name] * factor, name) for name, factor in stretch.items() if name in busy)
    start = f"compute is busy {busy['compute']:.0%} of the step"
    if need < 0.5 * busy["compute"] or busy[lane] < (1 - busy["compute"]) / 2:
        return f"{start}, and no lane explains the rest: it is overhead, which a larger batch_size thins out"
    what = {"adam": "the disk" if on_disk else "Adam", "network": "the network"}.get(lane, "PCIe")
    enough = 1024 * math.ceil(tokens * max(need / max(busy["compute"], 1e-3), 1.25) / 1024)
    if enough <= most:
        advice = f"about {enough:,} tokens a step would hide it (raise step_tokens or gradient_accumulation_steps)"
    else:
        advice = f"no step that fits would hide it, and the largest has {most:,} tokens"
    if lane == "adam" and on_disk:
        advice += "; state_ram_gb or a faster disk would help"
    elif lane == "adam" and clip_mode == "global":
        advice += "; clip_mode=running would help"
    return f"{start} and waits mostly on {what}: {advice}"


class Report:
    """Only the first rank writes the log."""

    def __init__(self, run: Run, learning_rate: Callable[[Settings, int], float]) -> None:
        settings = run.settings
        self._run = run
        self._silent = run.machine.ranks.rank > 0
        self._recent: deque[tuple[float, int, float]] = deque(maxlen=20)  # seconds, tokens and FLOP of the last steps
        self._steps = 0
        self._wandb = None
        self.failed = False
        plain = self._silent or settings.eval_only or not sys.stdout.isatty()
        layout = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} {desc}"
        self._bar = tqdm(
            total=settings.max_iters, initial=run.progress.iter, bar_format=layout, file=sys.stdout, disable=plain
        )
        if not self._silent:
            self._wandb = self._start_wandb() if settings.wandb_log else None
            self._log = Log(run)
            if not (run.settings.eval_only or (run.resumed and run.finished)):
                with self._warning_of(f"{_SETTINGS} could not be written"):
                    self._write_settings()
        if run.resumed and settings.eval_only:
            say(f"evaluating {run.resumed} at step {run.progress.iter}")
        elif run.resumed:
            nothing_left = "; the run is complete, so raise max_iters or epochs to train on" if run.finished else ""
            verb = "branching" if run.branches else "resuming"
            say(f"{verb} from {run.resumed} at step {run.progress.iter}{nothing_left}")
        if run.earlier_settings and not run.finished:
            then, now = (learning_rate(each, run.progress.iter) for each in (run.earlier_settings, settings))
            if then != now:
                say(f"the next learning rate is {now:.4g}, where the earlier settings would have given {then:.4g}")
        self._step_ended = time.perf_counter()

    def _write_settings(self) -> None:
        """The file also says which code and machine took the steps, from each start on."""
        run = self._run
        starts: list[dict] = []
        with contextlib.suppress(Refusal, KeyError):
            starts = hub.read_json(run.resumed.with_name(_SETTINGS))["starts"] if run.resumed else []
        starts = [start for start in starts if start["iter"] < run.progress.iter]
        starts.append({"iter": run.progress.iter, **provenance.record(run.work.device)})
        settings = asdict(run.settings) | {
            "init_from": run.progress.init_from,
            "branch_from": run.record.get("branch_from"),
        }
        (run.out.path / _SETTINGS).write_bytes(hub.to_json({"settings": settings, "starts": starts}))

    def _start_wandb(self) -> Any:
        import wandb

        settings = self._run.settings
        try:
            run = wandb.init(
                project=settings.wandb_project,
                name=settings.wandb_run_name,
                id=self._run.progress.wandb_id,
                resume="allow",
                dir=settings.out_dir,
                config=asdict(settings),
            )
        except wandb.Error as error:
            raise Refusal(f"wandb did not start: {error} (run `wandb login`, or set WANDB_MODE=offline)") from None
        run.define_metric("*", step_metric="iter")  # wandb's own step only rises, so it would drop replayed steps
        return run

    def record(self, **row: Any) -> None:
        if not self._run.settings.eval_only:
            row["total_tokens"] = self._run.progress.tokens
        if not self._silent:
            with self._warning_of("log.jsonl could not be written"):
                self._log.write(row)
            if self._wandb:
                with self._warning_of("wandb did not take a line", Exception):  # its errors have no common base
                    self._wandb.log(row)

    def sync(self) -> None:
        """Comes before a checkpoint, as the lines that it will keep must outlive a power cut too."""
        if not self._silent:
            with self._warning_of("log.jsonl could not be written"):
                self._log.sync()

    def saved(self) -> None:
        if not self._silent:
            with self._warning_of("the log of the overwritten run could not be removed"):
                self._log.forget_replaced()

    def move_log(self) -> None:
        if not self._silent:
            self._log.move(self._run.out.path)

    @contextlib.contextmanager
    def _warning_of(self, failure: str, kind: type[Exception] = OSError) -> Iterator[None]:
        """No failure to report is worth a run."""
        try:
            yield
        except kind as error:
            warn(f"{failure}: {error}")

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The time within does not count towards the next step."""
        started = time.perf_counter()
        yield
        self._step_ended += time.perf_counter() - started

    def evaluation(self, val_loss: float, **more: Any) -> None:
        run = self._run
        of_what = {}
        if run.settings.eval_only and run.out.has_a_run():
            of_what = {"init_from": run.settings.init_from, "dataset": run.settings.dataset}
        self.record(iter=run.progress.iter, val_loss=val_loss, **more, **of_what)
        others = "".join(f", {name} {value:.4f}" for name, value in more.items() if isinstance(value, Real))
        say(f"step {run.progress.iter}: validation loss {val_loss:.4f}{others}")

    def step(self, flops: float, **row: Any) -> None:
        settings = self._run.settings
        skipped = not math.isfinite(row["grad_norm"])
        started = self._step_ended
        self._step_ended = time.perf_counter()
        row.setdefault("seconds", self._step_ended - started)
        self.record(**row, **({"skipped": True} if skipped else {}))
        if skipped:
            warn(f"step {row['iter']}: a non-finite loss or gradient was skipped")
        self._steps += 1
        if self._steps == 2:  # the first step compiled and warmed up
            self._recent.clear()
        self._recent.append((row["seconds"], row["tokens"], flops))
        seconds, tokens, flops = (sum(column) for column in zip(*self._recent))
        left = tqdm.format_interval((settings.max_iters - row["iter"]) * seconds / len(self._recent))
        speed = f"{tokens / seconds:,.0f} tokens/s, {flops / seconds / 1e12:.3g} TFLOP/s"
        text = f"loss {row['loss']:.4f}, {speed}, {left} left"
        text += "".join(
            f", {name} {value:.3g}" for name, value in self._run.engine.figures.items() if isinstance(value, Real)
        )
        self._bar.set_description_str(text, refresh=False)
        self._bar.update()
        if self._bar.disable and (row["iter"] % settings.log_interval == 0 or self._steps == 1):
            say(f"step {row['iter']}/{settings.max_iters}: {text}")
        if self._run.work.on_gpu or settings.state_dir:
            self._advise(row["tokens"])

    def _advise(self, tokens: int) -> None:
        """Says once if compute is kept waiting."""
        settings = self._run.settings
        device = self._run.engine.device
        if self._steps == _PROFILED[0] - 1:
            device.spans = []
        elif self._steps == _PROFILED[-1]:
            seconds = sum(step[0] for step in list(self._recent)[-len(_PROFILED) :])
            if (busy := busy_shares(device.timeline(), seconds))["compute"] < 0.9:
                most = most_tokens(self._run.work, self._run.machine)
                say(bottleneck(busy, tokens, settings.clip_mode, most, bool(settings.state_dir)))

    def __enter__(self) -> "Report":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._bar.close()
        if not self._silent:
            self._log.close()
        if self._wandb:
            self._wandb.finish(exit_code=int(self.failed or error is not None))
