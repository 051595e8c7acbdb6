"""A field that a fork adds to model.GPT needs no further code: it becomes a setting, and checkpoints keep it."""

from dataclasses import MISSING, fields, replace
from typing import Any, TypeVar, get_type_hints

from configure.options import option
from model import GPT
from refusal import Refusal

KEY = "nanomega"  # in config.json
_OF_THE_RUN = ("dropout", "tile", "tuning", "router_loss", "balance_each_layer", "windows")  # and not of the weights
_IN_CONFIG_JSON = (
    *("n_layer", "n_embd", "n_head", "n_kv_head", "head_dim", "n_hidden", "vocab_size", "tie_embeddings", "qk_norm"),
    *("biases", "norm_eps", "rope_theta", "rope_scaling", "rope_type", "pad_id"),
)
ADDED = [field for field in fields(GPT) if field.name not in (*_OF_THE_RUN, *_IN_CONFIG_JSON)]
_Class = TypeVar("_Class", bound=type)


def with_added_fields(settings: _Class) -> _Class:
    """For the class of the settings, before it becomes a dataclass. None stands for the model's own value."""
    for field in ADDED:
        kind = get_type_hints(GPT)[field.name]
        if field.name not in settings.__annotations__:
            default = "" if field.default is MISSING else f" (default: {field.default!r})"
            settings.__annotations__[field.name] = kind | None
            setattr(settings, field.name, option(None, f"a field of model.GPT{default}"))
    return settings


def chosen(settings: object) -> dict[str, Any]:
    values = {field.name: getattr(settings, field.name) for field in ADDED}
    return {name: value for name, value in values.items() if value is not None}


def beyond(c: GPT, as_read_back: GPT) -> dict[str, Any]:
    """What a checkpoint must say of `c` beside the usual keys, from which `as_read_back` came."""
    differing = [name for name, value in vars(c).items() if value != getattr(as_read_back, name, MISSING)]
    return {name: getattr(c, name) for name in (*(f.name for f in ADDED), *differing) if name not in _OF_THE_RUN}


def restored(c: GPT, saved: dict[str, Any]) -> GPT:
    if unknown := sorted(saved.keys() - vars(c).keys()):
        raise Refusal(f"it was saved by a fork whose model has the field {unknown[0]}, which this one does not have")
    return replace(c, **{name: _as_tuples(value) for name, value in saved.items()})


def _as_tuples(value: Any) -> Any:
    """JSON has made lists of them."""
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
