"""What bench.py takes beside train.py's settings."""

from dataclasses import dataclass

from common.options import option
from configure import settings
from configure.settings import Settings


@dataclass(frozen=True)
class Options(Settings):
    """usage: python bench.py [MODE] [CONFIG.py ...] [--key=value ...]

    (no mode)   train.py's step, beside baselines
    sweep       the step against tokens a step, depth and width
    adam        the Adam kernel, beside torch's fused AdamW and a bare pass over the same memory
    predict     the step on a machine (default: H200), or on your own from its rates
    models      the same for four published models, in full and with adapters
    machines    the README's table: what four machines can train, and how fast
    calibration the predictions beside what others have measured on real cards
    plan        the plan's device memory against the real step on tensors without storage
    memory      measured memory against depth and against context
    disk        save, load, resume and state_dir, beside the disk's own rate
    packed      the RAM and the loading of frozen weights in MXFP4 and FP8
    families    every causal language model of the installed transformers: right, refused or not built
    data        preparation beside the tokenizer's own rate, its memory and the loader's, and padding
    gpu-check   everything that needs a GPU, into one report; a small form where there is none
    """

    json: str | None = option(None, "write the figures to this file")
    plot: str | None = option(None, "draw the timeline or the sweep to this image file (needs matplotlib)")
    trace: str | None = option(None, "write the lanes' timeline to this file, for ui.perfetto.dev")
    baselines: str = option(
        "all",
        "none, or some of: resident,checkpointed,serial,deepspeed,deepspeed-checkpointed (all is these five), "
        "transformers,recomputed,full,bridge,cross_entropy",
    )
    rounds: int = option(3, "turns that each contestant gets", 1)
    steps: int = option(2, "timed steps in a turn, after untimed ones", 1)
    size: float = option(1e8, "for adam, parameters; for data, bytes of the smaller input", 1024)
    report: str = option("gpu-check.md", "for gpu-check, the report's file")
    experts: str = option("grouped_mm", "for the baseline transformers: its experts_implementation")
    parts: str = option("all", "for gpu-check or families: all, or some headings or model types, with commas between")
    tflops: float | None = option(None, "for predict: sustained bf16 TFLOP/s, in place of the machine's", 1e-6)
    expert_tflops: float | None = option(None, "for predict: the same in the experts' grouped products", 1e-6)
    device_gbs: float | None = option(None, "for predict: GB/s of the device's memory", 1e-6)
    link_gbs: float | None = option(None, "for predict: GB/s each way on the link, with both ways in use", 1e-6)
    adam_gbs: float | None = option(None, "for predict: GB/s of host memory traffic in Adam", 1e-6)
    disk_gbs: float | None = option(None, "for predict: GB/s of the disk that holds state_dir", 1e-6)


def derived(o: Options, *words: str) -> Options:
    """The options that `words` give, on the machine that `o` describes."""
    machine = ("device", "threads", "host_memory_gb", "gpu_memory_gb")
    return settings.read([*(f"--{name}={getattr(o, name)}" for name in machine), *words], Options)[0]
