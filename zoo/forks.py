"""A field that a fork adds to model.GPT needs no further code: it becomes a setting, and checkpoints keep it.

A checkpoint names a subclass too. That is looked for among the classes that exist, and is never imported.
"""

import inspect
from dataclasses import MISSING, fields
from typing import Any, TypeVar, get_type_hints

from common.errors import Refusal
from common.options import option
from model import GPT

KEY = "nanomega"  # in config.json
_OF_THE_RUN = ("dropout", "tile", "tuning", "router_loss", "balance_each_layer", "row_length")  # and not of the weights
_IN_CONFIG_JSON = (
    *("n_layer", "n_embd", "n_head", "n_kv_head", "head_dim", "n_hidden", "vocab_size", "tie_embeddings", "qk_norm"),
    *("biases", "norm_eps", "rope_theta", "rope_scaling", "rope_type", "pad_id", "windows"),
)
ADDED = [field for field in fields(GPT) if field.name not in (*_OF_THE_RUN, *_IN_CONFIG_JSON)]
_CLASS = "class"  # under KEY, where no field can have that name
_also_settings: set[str] = set()  # added fields whose name a setting has already
_Class = TypeVar("_Class", bound=type)


def with_added_fields(settings: _Class) -> _Class:
    """For the class of the settings, before it becomes a dataclass. None stands for the model's own value."""
    for field in ADDED:
        kind = get_type_hints(GPT)[field.name]
        if field.name in settings.__annotations__:
            _also_settings.add(field.name)
        else:
            default = "" if field.default is MISSING else f" (default: {field.default!r})"
            settings.__annotations__[field.name] = kind | None
            setattr(settings, field.name, option(None, f"a field of model.GPT{default}"))
    return settings


def chosen(settings: object) -> dict[str, Any]:
    values = {field.name: getattr(settings, field.name) for field in ADDED}
    return {name: value for name, value in values.items() if value is not None}


def _check_names(c: GPT) -> None:
    """A field must not get its value from something else of the same name."""
    added = {field.name for field in ADDED}
    owners = dict.fromkeys(_also_settings, "a setting")
    for kind in type(c).__mro__[:-1]:
        methods = [name for name, value in vars(kind).items() if inspect.isfunction(value)]
        owners |= dict.fromkeys(methods, f"a method of {kind.__name__}")
        if kind.__module__.startswith("zoo."):
            owners |= dict.fromkeys(added & inspect.get_annotations(kind).keys(), f"a field of {kind.__name__}")
    if taken := sorted(owners.keys() & vars(c).keys()):
        raise Refusal(f"the model's field {taken[0]} has the name of {owners[taken[0]]}; rename it")
    if set_here := [name for name in ("dropout", "tile", "router_loss") if getattr(c, name, 0)]:
        raise Refusal(f"the model sets {set_here[0]}, which belongs to the run and comes from its settings")


def beyond(c: GPT, as_read_back: GPT) -> dict[str, Any]:
    """What a checkpoint must say of `c` beside the usual keys, from which `as_read_back` came."""
    differing = [name for name, value in vars(c).items() if value != getattr(as_read_back, name, MISSING)]
    more = {name: getattr(c, name) for name in (*(f.name for f in ADDED), *differing) if name not in _OF_THE_RUN}
    return more if type(c) is type(as_read_back) else more | {_CLASS: type(c).__name__}


def _family_of(kind: type[GPT]) -> list[type[GPT]]:
    return [kind, *(member for child in kind.__subclasses__() for member in _family_of(child))]


def restored(c: GPT, saved: dict[str, Any]) -> GPT:
    saved, kind = dict(saved), type(c)
    if name := saved.pop(_CLASS, None):  # then it is not the class that the usual keys give, even if it has its name
        others = {other.__name__: other for other in _family_of(GPT) if other is not kind}
        if name not in others:
            raise Refusal(f"it was saved by a fork whose model is the class {name}, which this one does not have")
        kind = others[name]
    own = {field.name for field in fields(kind)}
    if unknown := sorted(saved.keys() - own):
        raise Refusal(f"it was saved by a fork whose model has the field {unknown[0]}, which this one does not have")
    usual = {key: value for key, value in vars(c).items() if key in own}
    return kind(**usual | {key: _as_tuples(value) for key, value in saved.items()})


def _as_tuples(value: Any) -> Any:
    """JSON has made lists of them."""
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
