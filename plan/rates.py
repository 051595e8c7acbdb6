"""How long a step takes on a GPU with stated rates, from the units' own costs. Nothing here is measured."""

import math
from typing import NamedTuple

from layers.costs import Costs, Load
from layers.unit import Shapes, Unit, costs_of, lowest_trained


class Rates(NamedTuple):
    memory_gb: float
    tflops: float  # sustained, in bf16
    link_gbs: float  # each way, with both ways in use
    adam_gbs: float  # of host memory traffic
    device_gbs: float = 3000  # of the device's memory, in kernels other than the products
    disk_gbs: float = 5  # one NVMe drive
    expert_tflops: float = 500  # in grouped products


MACHINES = {
    "H200": Rates(141, 650, 40, 110, 4000, expert_tflops=390),
    "H100": Rates(80, 675, 40, 110, 2800, expert_tflops=390),
    "GH200": Rates(96, 650, 150, 220, 3400, expert_tflops=390),
    "B200": Rates(180, 1300, 40, 110, 6500, expert_tflops=780),
    "A100": Rates(80, 240, 19, 45, 1700, expert_tflops=170),
    "RTXPRO6000": Rates(96, 345, 40, 60, 1500, expert_tflops=250),
    "RTX5090": Rates(32, 210, 40, 40, 1500, expert_tflops=165),
    "RTX4090": Rates(24, 165, 19, 40, 850, expert_tflops=130),
    "RTX3090": Rates(24, 65, 19, 30, 800, expert_tflops=55),
    "SPARK": Rates(128, 85, 50, 60, 220, expert_tflops=65),
}
ADAM_BYTES = 26  # of host memory traffic for each parameter
_DISK_BYTES = 20  # read and written for each parameter whose state is on disk
_SUM_BYTES = 8  # an fp32 sum is read and written in every call of backward
_UNFUSED_BYTES = 4  # and so is the gradient, if it comes from a kept graph or from a grouped product
_LAUNCH_SECONDS = 5e-6  # of the device, for a kernel that is too small to fill it
_ATTENTION_BACKWARD = 3.1  # times its forward: 2.5 times the FLOP, at four fifths of the rate


def size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def adam_seconds(parameters: int, on_disk: bool, rates: Rates) -> float:
    return parameters * max(ADAM_BYTES / rates.adam_gbs, on_disk * _DISK_BYTES / rates.disk_gbs) / 1e9


def link_seconds(elements: float, rates: Rates) -> float:
    return 2 * elements / rates.link_gbs / 1e9


def compute_seconds(
    units: list[Unit], load: Load, rates: Rates, chunk: int, keep: int, roomy: bool, attention_share: float = 1.0
) -> tuple[list[float], list[float]]:
    """For one micro-batch: each unit's forward, and each backward from the head down.

    `chunk`, `keep` and `roomy` are the plan's. Attention's forward runs at `attention_share` of the products' rate.
    """

    def seconds(unit: Unit, costs: Costs, products: float, attention: float, traffic: float, launches: int) -> float:
        """`products` are FLOP of both kinds, in the proportion that forward has them."""
        passes = products / (costs.products + costs.experts or 1)
        dense = passes * costs.products + attention / attention_share
        # An expert may have too few rows for its products to hide the reading of its weights. The two overlap in part.
        stacks = passes * load.itemsize * size(unit.shapes) if costs.experts else 0
        in_experts = math.hypot(passes * costs.experts / rates.expert_tflops / 1e12, stacks / rates.device_gbs / 1e9)
        return dense / rates.tflops / 1e12 + in_experts + traffic / rates.device_gbs / 1e9 + launches * _LAUNCH_SECONDS

    forward, backward, lowest = [], [], lowest_trained(units)
    *body, head = costs_of(units, load)
    for i, (unit, costs) in enumerate(zip(units, body)):
        once = costs.products + costs.experts
        forward.append(seconds(unit, costs, once, costs.attention, costs.forward_traffic, costs.forward_launches))
        if i < lowest:
            continue
        products = 2 * once + costs.repeated - costs.spared
        attention = _ATTENTION_BACKWARD * costs.attention
        kept = i >= len(units) - 1 - keep
        if not kept:
            products += once - costs.last_product
            attention += 0 if roomy and costs.remembered_if_roomy else costs.attention
        unfused = _UNFUSED_BYTES * (kept + bool(costs.experts))
        traffic = costs.backward_traffic + (_SUM_BYTES + unfused) * size(unit.trained)
        backward.append(seconds(unit, costs, products, attention, traffic, costs.backward_launches))
    sums = math.ceil(load.tokens / chunk) * _SUM_BYTES * size(units[-1].trained)
    backward.append(seconds(units[-1], head, head.model_flop, 0, head.backward_traffic + sums, 0))
    return forward, backward[::-1]
