"""A field that a fork adds to model.GPT needs no further code: it becomes a setting, and checkpoints keep it.

A checkpoint names a subclass too. That is looked for among the classes that exist, and is never imported. Where a
fork's mathematics is not the stock model's, its checkpoints are marked so that no other program takes them for that.
"""

import inspect
import re
import sys
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, get_type_hints

from common.errors import Refusal
from common.options import option
from layers.architecture import Model
from model import GPT
from zoo.configs import SIZES, Config

KEY = "nanomega"  # in config.json
REGULARISERS = ("dropout", "router_loss", "balance_each_layer")  # these come from the settings, and are not saved
_STOCK = (*SIZES, *REGULARISERS, "tie_embeddings", "qk_norm", "biases", "norm_eps", "pad_id", "windows")
ADDED = [field for field in fields(GPT) if field.name not in (*_STOCK, "rope_theta", "rope_type", "rope_scaling")]
ADDED = [field for field in ADDED if not field.name.startswith("_")]  # those are the model's own business
_ADDED_NAMES = [field.name for field in ADDED]
_MARK = "nanomega"
_CLASS = "class"  # under KEY, where no field can have that name
_also_settings: set[str] = set()  # added fields whose name a setting has already


def with_added_fields(settings: type) -> type:
    """Decorates the class of the settings, before it becomes a dataclass. None stands for the model's own value."""
    for field in ADDED:
        if field.name in settings.__annotations__:
            _also_settings.add(field.name)
        else:
            default = "" if field.default is MISSING else f" (default: {field.default!r})"
            settings.__annotations__[field.name] = get_type_hints(GPT)[field.name] | None
            heading: dict[str, Any] = {"topic": "This fork's model"} if field is ADDED[0] else {}
            setattr(settings, field.name, option(None, f"a field of model.GPT{default}", resume="model", **heading))
    return settings


def chosen(settings: object) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in _ADDED_NAMES if getattr(settings, name) is not None}


def values_in(model: Model) -> dict[str, Any]:
    """Returns each added field's value. A bridged model has none, and gets the defaults."""
    return {field.name: getattr(model, field.name, field.default) for field in ADDED}


def check_fields(model: Model) -> None:
    """A field must not get its value from something else of the same name."""
    owners = dict.fromkeys(_also_settings, "a setting")
    for kind in type(model).__mro__[:-1]:
        methods = [name for name, value in vars(kind).items() if inspect.isfunction(value)]
        owners |= dict.fromkeys(methods, f"a method of {kind.__name__}")
        if kind.__module__.startswith("zoo.") and issubclass(kind, GPT):
            owners |= dict.fromkeys(inspect.get_annotations(kind).keys() & _ADDED_NAMES, f"a field of {kind.__name__}")
    if taken := sorted(owners.keys() & vars(model).keys()):
        raise Refusal(f"the model's field {taken[0]} has the name of {owners[taken[0]]}; rename it")
    if preset := [name for name in ("dropout", "router_loss") if getattr(model, name, 0)]:
        raise Refusal(f"the model sets {preset[0]}, which belongs to the run and comes from its settings")


def check_used(model: Model, values: dict[str, Any]) -> None:
    """A field that is set must be read somewhere, and not only in a method that this model's class replaces."""
    if not values:
        return
    project = Path(inspect.getfile(GPT)).parent
    files = {Path(file) for module in list(sys.modules.values()) if (file := vars(module).get("__file__"))}
    code = "".join(file.read_text("utf-8") for file in files if _is_ours(file, project))
    for name in replaced_methods(model):
        override = inspect.getsource(getattr(type(model), name))
        if f".{name}(" not in override:  # it does not call the method that it replaces
            code = code.replace(inspect.getsource(getattr(GPT, name)), "")
    for name in values:
        if not re.search(rf"""[."']{name}\b""", code):
            raise Refusal(f"{name} would have no effect, as no code that {type(model).__name__} runs reads it")


def _is_ours(file: Path, project: Path) -> bool:
    return file.suffix == ".py" and project in file.parents[:2] and file.parent.name != "tests"


def replaced_methods(model: Model) -> list[str]:
    methods = [name for name, value in vars(GPT).items() if inspect.isfunction(value) and not name.startswith("_")]
    return [name for name in methods if getattr(type(model), name) is not getattr(GPT, name)]


def marked(config: Config) -> Config:
    names = [_MARK.title() + name for name in config.get("architectures") or ["ForCausalLM"]]
    return config | {"model_type": f"{_MARK}_{config['model_type']}", "architectures": names}


def unmarked(config: Config) -> Config:
    if not str(config.get("model_type")).startswith(f"{_MARK}_"):
        return config
    names = [name.removeprefix(_MARK.title()) for name in config.get("architectures", ())]
    names = [] if names == ["ForCausalLM"] else names
    return config | {"model_type": config["model_type"].removeprefix(f"{_MARK}_"), "architectures": names}


def differences(model: Model, stock: Model) -> dict[str, Any]:
    """Returns what a checkpoint must say of `model`, if the usual keys give `stock`."""
    values = {name: value for name, value in vars(model).items() if name not in REGULARISERS}
    saved = {name: values[name] for name in _ADDED_NAMES if name in values}
    saved |= {name: value for name, value in values.items() if value != getattr(stock, name, MISSING)}
    return saved if type(model) is type(stock) else saved | {_CLASS: type(model).__name__}


def restore(stock: Model, saved: dict[str, Any]) -> Model:
    """Undoes `differences`."""
    saved = dict(saved)
    kind: Any = type(stock)
    if name := saved.pop(_CLASS, None):  # then it is not the class that the usual keys give, even if it has its name
        others = {other.__name__: other for other in _with_subclasses(GPT) if other is not kind}
        if name not in others:
            raise Refusal(f"it was saved by a fork whose model is the class {name}, which this one does not have")
        kind = others[name]
    own = {field.name for field in fields(kind)}
    # Stored adapters on a bridged model may list the added fields, which never had an effect on it.
    if unknown := sorted(saved.keys() - own - {*_ADDED_NAMES}):
        raise Refusal(f"it was saved by a fork whose model has the field {unknown[0]}, which this one does not have")
    return kind(**{name: _as_tuples(value) for name, value in (vars(stock) | saved).items() if name in own})


def _with_subclasses(kind: type[GPT]) -> list[type[GPT]]:
    return [kind, *(member for child in kind.__subclasses__() for member in _with_subclasses(child))]


def _as_tuples(value: Any) -> Any:
    """JSON has made lists of a field's tuples."""
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
