"""The cards that a run can be planned and predicted for. docs/performance.md has where their rates come from."""

from typing import NamedTuple

from common.errors import Refusal, nearest
from plan.rates import MACHINES, Rates


class Card(NamedTuple):
    name: str
    rates: Rates
    called: tuple[str, ...]  # parts of the name that CUDA gives it
    flash: float  # the rate of attention's forward in long rows, as a share of the matrix products'
    cudnn: float = 0  # the same, where torch prefers cuDNN's kernel
    guesses: tuple[str, ...] = ()  # the rates for which no measurement is known, beside device memory's
    one_pool: bool = False  # the host's and the device's memory are the same


def _card(name: str, *args: object, **kwargs: object) -> Card:
    return Card(name, MACHINES[name], *args, **kwargs)  # type: ignore[arg-type]


_ALL_GUESSED = ("products", "attention", "experts", "Adam")
CARDS = [
    _card("GH200", ("GH200",), flash=0.5, cudnn=1.09),
    _card("H200", ("H200",), flash=0.5, cudnn=1.09),
    _card("H100", ("H100 80GB HBM3",), flash=0.5, cudnn=1.09),
    _card("B200", ("B200",), flash=0.28, cudnn=0.9, guesses=("attention", "experts")),
    _card("A100", ("A100-", "A100 "), flash=0.7, guesses=("experts",)),
    _card("RTXPRO6000", ("RTX PRO 6000",), flash=0.83, guesses=("experts", "Adam")),
    _card("RTX5090", ("RTX 5090",), flash=0.85, guesses=_ALL_GUESSED),
    _card("RTX4090", ("RTX 4090",), flash=0.85, guesses=_ALL_GUESSED[1:]),
    _card("RTX3090", ("RTX 3090",), flash=0.85, guesses=_ALL_GUESSED),
    _card("SPARK", ("GB10",), flash=0.8, guesses=(*_ALL_GUESSED, "the link"), one_pool=True),
]


def named(name: str) -> Card:
    """By the setting `machine`, in any case and with or without spaces."""
    wanted = name.upper().replace(" ", "")
    for card in CARDS:
        if card.name == wanted:
            return card
    raise Refusal(
        f"unknown machine {name}; there are {', '.join(MACHINES)}. For another, give --gpu_memory_gb, and to bench.py "
        f"the rates that `make gpu-check` prints{nearest(wanted, MACHINES)}"
    )


def called(device_name: str) -> Card | None:
    if "Laptop" in device_name or "MIG" in device_name:  # the same name, and a part of the speed
        return None
    return next((card for card in CARDS if any(part in device_name for part in card.called)), None)


def with_memory(gb: float) -> Card | None:
    """The first card that has just that much of its own."""
    return next((card for card in CARDS if card.rates.memory_gb == gb and not card.one_pool), None)


def caveats(card: Card) -> str:
    """What a prediction for it rests on."""
    guessed = ", ".join((*card.guesses, "device memory"))
    return f"with a CPU that moves {card.rates.adam_gbs:g} GB/s in Adam; guessed rates: {guessed}"
