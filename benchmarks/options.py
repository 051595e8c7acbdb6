"""What bench.py takes beside train.py's settings, and the plan that they make."""

from dataclasses import dataclass, replace

from checkpoint.folder import Folder
from common.options import option
from configure.settings import Settings
from engine.ranks import Ranks
from plan.advice import require_fit
from plan.fit import fit
from plan.machine import machine_for
from plan.memory import Plan
from runs.source import find_source


@dataclass(frozen=True)
class Options(Settings):
    """usage: python bench.py [MODE] [CONFIG.py ...] [--key=value ...]

    (no mode)   train.py's step, beside baselines
    adam        the Adam kernel, beside torch's fused AdamW and a bare pass over the same memory
    memory      measured RAM against depth and against context
    rates       this machine's rates, and those of out_dir's disk, as flags for predict
    predict     the step on a machine (default: H200), or on your own from its rates
    calibration the predictions beside what others have measured on real GPUs
    gradcheck   the streamed gradients against plain autograd
    """

    json: str | None = option(None, "write the figures to this file", topic="bench.py")
    plot: str | None = option(None, "draw the lanes' timeline to this image file (needs matplotlib)")
    trace: str | None = option(None, "write the lanes' timeline to this file, for ui.perfetto.dev")
    kernels: int = option(0, "profile one more step, and list this many of its slowest kernels", 0)
    baselines: str = option(
        "all",
        "none, or some of: resident,checkpointed,deepspeed,deepspeed-checkpointed (all is these four), "
        "transformers,recomputed",
    )
    rounds: int = option(3, "turns that each contestant gets", 1)
    steps: int = option(2, "timed steps in a turn, after untimed ones", 1)
    size: float = option(1e8, "for adam and rates: the parameters that Adam is timed on", 1024)
    experts: str = option("grouped_mm", "for the baseline transformers: its experts_implementation")
    tflops: float | None = option(None, "for predict: sustained bf16 TFLOP/s, in place of the machine's", 1e-6)
    expert_tflops: float | None = option(None, "for predict: the same in the experts' grouped GEMMs", 1e-6)
    device_gbs: float | None = option(None, "for predict: GB/s of the GPU's memory", 1e-6)
    link_gbs: float | None = option(None, "for predict: GB/s each way over PCIe, with both ways in use", 1e-6)
    adam_gbs: float | None = option(None, "for predict: GB/s of host memory traffic in Adam", 1e-6)
    disk_gbs: float | None = option(None, "for predict: GB/s of the disk that holds state_dir", 1e-6)


def plan_for(settings: Settings) -> tuple[Folder | None, Plan]:
    """Returns the weights that a new run would load, if any, and its plan. One that does not fit is refused."""
    source = find_source(replace(settings, overwrite=True), vars(settings))
    plan = fit(source.work, machine_for(settings, Ranks()))
    require_fit(settings, plan)
    return None if settings.random_init else source.folder, plan
