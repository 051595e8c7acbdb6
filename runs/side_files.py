"""The small files that a run's checkpoints hold beside their tensors, and the names that those tensors get."""

import json

from checkpoint import adapter
from checkpoint.folder import MATHEMATICS, PROCESSOR_FILES, REFERENCE
from checkpoint.load import Loaded
from checkpoint.save import SaveAs
from common import hub
from data import store, tokenizer
from layers.architecture import Model
from model import GPT
from runs.datasets import Data
from runs.source import Source
from zoo import families, forks, mathematics, stock
from zoo.configs import Config


def for_checkpoints(source: Source, data: Data | None, loaded: Loaded | None) -> tuple[hub.Files, SaveAs]:
    work, folder = source.work, source.folder
    files = for_a_model(source, data)
    if source.scorer and data and not source.settings.teacher:
        files[REFERENCE] = hub.to_json(source.scorer)
    if not folder:
        return files, SaveAs()
    if not work.lora:
        return files, loaded.save_as if loaded else SaveAs(folder.names)
    del files["config.json"]  # peft's config stands in its place
    base = folder.base
    body = families.text_modules(folder.config)
    name = base.name.partition("@")[0] if base.commit else str(base.path)
    checksum = loaded.base_checksum if loaded else ""
    files |= adapter.files(
        work.lora, work.units, body, name, base.commit, checksum, forks.differences(work.model, base.model)
    )
    return files, SaveAs(adapter.tensor_names(work.units, body), adapter=True, twins=adapter.twins(work.units))


def for_a_model(source: Source, data: Data | None) -> hub.Files:
    settings = source.settings
    original = source.folder.config if source.folder else {}
    models_files = source.folder.files if source.folder else {}
    meta = data.meta if data else store.Meta()

    context = settings.block_size if settings.max_iters or not original else 0  # only training can lengthen it
    config = families.family_of(original).write(source.work.model, original, str(settings.dtype), context)

    generation = {key: config.get(key, families.text_of(config).get(key)) for key in ("bos_token_id", "eos_token_id")}
    generation |= hub.parse_json(models_files.get("generation_config.json", b"{}"), "generation_config.json")
    generation.pop("_from_model_config", None)  # or transformers would go back to the config's stop token
    if stops := list(dict.fromkeys([*tokenizer.stop_ids(generation), *meta.stop_ids])):
        generation["eos_token_id"] = stops

    files = models_files
    if meta.conversations or not tokenizer.present(models_files):  # the data's chat template is the one that is trained
        files = data.tokenizer if data else {}
    files = files | {name: models_files[name] for name in PROCESSOR_FILES if name in models_files}
    if "chat_template.json" in files and "chat_template.jinja" in files:  # a processor would prefer the first
        files["chat_template.json"] = hub.to_json({"chat_template": files["chat_template.jinja"].decode()})
    if units := mathematics.fingerprint(source.work.model):
        files = files | {MATHEMATICS: hub.to_json({"units": units})}
    return files | {"config.json": hub.to_json(config), "generation_config.json": hub.to_json(generation)}


def marked_for_a_fork(files: hub.Files, model: Model, base_config: Config) -> hub.Files:
    """Unless the stock model computes the same, this keeps transformers and peft from opening the checkpoint."""
    config = json.loads(files["config.json"]) if "config.json" in files else base_config
    if not isinstance(model, GPT) or stock.computes(families.text_of(config), model):
        return files
    if adapter.CONFIG in files:
        return files | {adapter.CONFIG: hub.to_json(adapter.marked(json.loads(files[adapter.CONFIG])))}
    return files | {"config.json": hub.to_json(forks.marked(config))}
