"""The small files that a run's checkpoints hold beside their tensors."""

import model
from checkpoint import adapter
from checkpoint import folder as checkpoint
from common import hub
from configure.settings import Settings
from data import loader, store, tokenizer
from runs.source import Origin
from zoo import families, forks
from zoo.names import Arrangement


def for_model(s: Settings, origin: Origin, data: loader.Dataset | None) -> hub.Files:
    """The config; the data's tokenizer, whose chat template was trained on, else the model's; the stop tokens."""
    source, theirs = (origin.folder.config, origin.folder.files) if origin.folder else ({}, {})
    meta, of_the_data = (data.meta, data.tokenizer) if data else (store.Meta(), {})
    context = s.block_size if s.max_iters or not source else 0  # only training can lengthen it
    config = families.write_config(origin.shape, source, str(s.dtype), context)
    generation = {key: config.get(key, families.text_of(config).get(key)) for key in ("bos_token_id", "eos_token_id")}
    generation |= hub.parse_json(theirs.get("generation_config.json", b"{}"), "generation_config.json")
    generation.pop("_from_model_config", None)  # or transformers would go back to the config's stop token
    if stops := list(dict.fromkeys([*tokenizer.stop_ids(generation), *meta.stop_ids])):
        generation["eos_token_id"] = stops
    files = of_the_data if meta.conversations or not tokenizer.present(theirs) else theirs
    files = files | {name: theirs[name] for name in checkpoint.PROCESSOR_FILES if name in theirs}
    if "chat_template.json" in files and "chat_template.jinja" in files:  # a processor would prefer the first
        files["chat_template.json"] = hub.to_json({"chat_template": files["chat_template.jinja"].decode()})
    return files | {"config.json": hub.to_json(config), "generation_config.json": hub.to_json(generation)}


def for_adapters(source: checkpoint.Folder, shape: model.GPT, files: hub.Files) -> tuple[hub.Files, Arrangement]:
    """`files` with peft's config in place of the model's, and how peft names the tensors."""
    base, body = source.base, families.text_modules(source.config)
    name = base.name if base.commit else str(base.path)
    theirs = adapter.files(
        shape.tuning, model.units(shape), body, name, base.commit, source.base_checksum, forks.beyond(shape, base.shape)
    )
    return {name: data for name, data in files.items() if name != "config.json"} | theirs, Arrangement.for_adapter(body)
