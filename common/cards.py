"""The GPUs that a run can be planned and predicted for. docs/performance.md says where their rates come from."""

import re
from typing import NamedTuple

from common.errors import Refusal, nearest


class Rates(NamedTuple):
    memory_gb: float
    tflops: float  # sustained, in bfloat16 matmuls
    expert_tflops: float  # in grouped GEMMs
    device_gbs: float  # of GPU memory, in kernels other than matmuls
    link_gbs: float  # over PCIe each way, with both ways in use
    adam_gbs: float  # of host memory traffic
    disk_gbs: float = 5  # one NVMe drive


class Card(NamedTuple):
    name: str
    rates: Rates
    flash: float  # the speed of attention's forward in long sequences, as a fraction of the matmuls' speed
    cudnn: float = 0  # the same for cuDNN's kernel, where torch prefers that
    guesses: tuple[str, ...] = ()  # the rates for which no measurement is known, beside GPU memory's
    unified_memory: bool = False  # the GPU has no memory apart from the host's

    @property
    def caveats(self) -> str:
        guesses = ", ".join((*self.guesses, "GPU memory"))
        return f"with a CPU that moves {self.rates.adam_gbs:g} GB/s in Adam; guessed rates: {guesses}"


_ALL = ("matmuls", "attention", "experts", "Adam")
_CARDS = (
    Card("H200", Rates(141, 650, 390, 4000, 40, 110), flash=0.5, cudnn=1.09),
    Card("H100", Rates(80, 675, 390, 2800, 40, 110), flash=0.5, cudnn=1.09),
    Card("GH200", Rates(96, 650, 390, 3400, 150, 220), flash=0.5, cudnn=1.09),
    Card("B200", Rates(180, 1300, 780, 6500, 40, 110), flash=0.28, cudnn=0.9, guesses=("attention", "experts")),
    Card("A100", Rates(80, 240, 170, 1700, 19, 45), flash=0.7, guesses=("experts",)),
    Card("RTXPRO6000", Rates(96, 345, 250, 1500, 40, 60), flash=0.83, guesses=("experts", "Adam")),
    Card("RTX5090", Rates(32, 210, 165, 1500, 40, 40), flash=0.85, guesses=_ALL),
    Card("RTX4090", Rates(24, 165, 130, 850, 19, 40), flash=0.85, guesses=("attention", "experts", "Adam")),
    Card("RTX3090", Rates(24, 65, 55, 800, 19, 30), flash=0.85, guesses=_ALL),
    Card("SPARK", Rates(128, 85, 65, 220, 50, 60), flash=0.8, guesses=(*_ALL, "copies"), unified_memory=True),
)
CARDS = {card.name: card for card in _CARDS}
# Whole words of CUDA's name for a GPU give its card, and its data sheet's dense bfloat16 TFLOP/s. The first match wins.
_CUDA_NAMES: dict[str, tuple[str, int | None]] = {
    "Laptop|MIG": ("", None),  # these have a card's name and only a part of its speed
    "H200 NVL": ("H200", 835),
    "H200": ("H200", 989),
    "GH200": ("GH200", 989),
    "H100 80GB HBM3": ("H100", 989),
    "H100 NVL": ("", 835),
    "H100 PCIe": ("", 756),
    "GB200": ("B200", None),
    "B200": ("B200", 2250),
    "A100": ("A100", 312),
    "RTX PRO 6000": ("RTXPRO6000", None),
    "RTX 5090": ("RTX5090", 210),
    "RTX 4090 D": ("RTX4090", None),
    "RTX 4090": ("RTX4090", 165),
    "RTX 3090": ("RTX3090", 71),
    "GB10": ("SPARK", None),
}


def named(name: str) -> Card:
    """Returns the card that the setting `machine` names, in any case and with or without spaces."""
    key = name.upper().replace(" ", "")
    if key not in CARDS:
        raise Refusal(
            f"unknown machine {name}; there are {', '.join(CARDS)}. For another, give --gpu_memory_gb, and give "
            f"bench.py predict the flags that bench.py rates prints{nearest(key, CARDS)}"
        )
    return CARDS[key]


def _look_up(cuda_name: str) -> tuple[str, int | None]:
    return next((found for words, found in _CUDA_NAMES.items() if re.search(rf"\b({words})\b", cuda_name)), ("", None))


def recognise(cuda_name: str) -> Card | None:
    return CARDS.get(_look_up(cuda_name)[0])


def peak_tflops(cuda_name: str) -> float | None:
    return _look_up(cuda_name)[1]


def peak_of(card: Card) -> float | None:
    return max((peak for name, peak in _CUDA_NAMES.values() if name == card.name and peak), default=None)
