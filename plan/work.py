"""What a run's objective asks of its data, its head and its scores."""

import model
from common.errors import Refusal
from configure.settings import Settings
from layers import heads
from layers.objectives import OBJECTIVES


def needs_scores(s: Settings) -> bool:
    return bool(s.teacher) or OBJECTIVES[s.objective].reference


def top_k(s: Settings, shared: int) -> int:
    return min(s.teacher_top_k, shared)


def score_width(s: Settings, shared: int) -> int:
    """Values for each target."""
    return 2 * top_k(s, shared) + 1 if s.teacher else 1


def with_its_head(units: list[model.Unit], c: model.GPT, s: Settings, shared: int = 0) -> list[model.Unit]:
    """`shared` is how many ids the teacher and the student both have."""
    head, shared = units[-1], shared or c.vocab_size
    if s.teacher:
        head = heads.head(head, heads.learn, c, shared, top_k(s, shared), teacher=(score_width(s, shared),))
    elif OBJECTIVES[s.objective].function:
        head = heads.head(head, heads.weighed, c, token_weights=())
    return [*units[:-1], head]


def check_data(s: Settings, has_pairs: bool) -> None:
    if has_pairs and not s._sides == 2:
        raise Refusal(
            f"the data set {s.dataset} holds pairs, which objective={s.objective} cannot use; give --objective=dpo"
        )
    if s._sides == 2 and not has_pairs:
        raise Refusal(
            f"objective={s.objective} needs pairs, and the data set {s.dataset} holds none; prepare chosen and "
            "rejected replies with --pairs=True"
        )
