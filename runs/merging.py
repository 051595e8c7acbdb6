"""Merges an adapter into its base, from file to file, so that RAM does not grow with the model."""

import math
import re
import secrets
from typing import Any

from checkpoint import load, merge, quantised, tensors
from checkpoint.folder import Folder
from checkpoint.outdir import OutDir, Progress
from checkpoint.save import SaveAs
from common import hub
from common.errors import Refusal, say
from common.formatting import count, gb
from engine.ranks import Ranks
from layers.unit import count_parameters
from plan.machine import Machine
from runs import same_run, side_files
from runs.source import Source
from zoo import families

_RAM = 3 * 10**9  # for the runtime, and the blocks that are on their way
# Servers fuse these matrices, and need all of a group in one format.
_FUSED = re.compile(r"(?<=\.)(?:([qkv]_proj|\w+_a_proj\w*)|(gate_proj|up_proj|w[13])|(in_proj_\w+))\.weight$")


def describe(source: Source, machine: Machine) -> None:
    parameters = count(count_parameters(source.work.units))
    say(f"merge   {parameters} parameters, a block at a time, in {gb(_RAM)} of {gb(machine.host_free)} of RAM")
    if machine.host_free < _RAM:
        raise Refusal(f"this merge does not fit: it lacks {gb(_RAM - machine.host_free)} of host memory")


def write(source: Source, out: OutDir, ranks: Ranks) -> None:
    folder = source.folder
    assert folder and folder.adapter
    base, save_as = load.base_weights(folder)
    stored = base | merge.changes(folder.adapter, folder.model.units())
    published = load.all_tensors(folder.base)
    packed = dict(folder.packings())
    decoded = _to_decode(folder, [name for name in packed if name + merge.DIFFERENCE in stored], list(packed))

    dtype = "BF16" if source.settings.dtype == "bfloat16" else "F32"
    result: dict[str, Any] = {}
    for unit in folder.model.units():
        for name in unit.shapes:
            full_name = unit.prefix + name
            for i, (piece, shape) in enumerate(save_as.names.of(unit, name).items()):
                if folder.quantisation and full_name in packed.keys() - decoded:
                    result |= {
                        part: published[part] for part in quantised.in_files(piece, folder.quantisation, published)
                    }
                else:
                    result[piece] = merge.Merged(
                        stored[full_name].path, dtype, shape, stored, full_name, i * math.prod(shape)
                    )
    result |= save_as.carried

    files = side_files.marked_for_a_fork(side_files.for_a_model(source, None), source.work.model, {})
    if packed.keys() - decoded:
        pieces = [piece for name in decoded for piece in save_as.names.in_files.get(name, [name])]
        pieces += [name for name in save_as.carried if name.endswith(".weight") and len(result[name].shape) == 2]
        files["config.json"] = _with_quantisation(files["config.json"], folder, decoded, pieces)
    needed = sum(tensors.nbytes(tensor.dtype, tensor.shape) for tensor in result.values())
    ranks.together(lambda: out.check_room(needed, in_place=False), everyone=False)
    ranks.together(lambda: load.check_base(folder, base, {}), everyone=False)
    ranks.together(out.tidy, everyone=False)
    progress = Progress(same_run.identity(source.settings.init_from), secrets.token_hex(8))
    say(out.save({}, progress, files, SaveAs(carried=result, sharded=True), None, ["latest"]))


def _to_decode(folder: Folder, changed: list[str], packed: list[str]) -> set[str]:
    """Returns the quantised tensors that cannot stay so. transformers takes MXFP4 for all experts or for none."""

    def group(name: str) -> object:
        if folder.quantisation and folder.quantisation["quant_method"] == "mxfp4":
            return None
        fused = _FUSED.search(name)
        return (name[: fused.start()], fused.lastindex) if fused else _module(name)

    groups = set(map(group, changed))
    return {name for name in packed if group(name) in groups}


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _with_quantisation(config: bytes, folder: Folder, decoded: set[str], pieces: list[str]) -> bytes:
    """Lists what has been decoded, under transformers' names and under those of its `pieces` in the files."""
    quantisation = dict(folder.quantisation or {})
    if quantisation["quant_method"] == "fp8":
        body = families.text_modules(folder.config)
        modules = {_module(name) for name in pieces} | {re.sub(r"^model\.", body, _module(name)) for name in decoded}
        listed = quantisation.get("modules_to_not_convert") or quantisation.pop("ignored_layers", None) or ["lm_head"]
        quantisation["modules_to_not_convert"] = sorted({*listed, *modules})
    return hub.to_json(hub.parse_json(config, "config.json") | {"quantization_config": quantisation})
