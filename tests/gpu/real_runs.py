"""Runs of train.py with the GPU's defaults, each compared with the same run on the CPU in float32.

A case writes what its run needs into a folder, and returns the run's flags.
"""

import json
from functools import partial

import corpus
import numpy as np
import published
import torch
from helpers import ROOT, flags, log
from machine import ON_GPU, WIDTH, run_main, run_script, tensor_errors
from safetensors.torch import load_file, save_file

import train

LENGTH = 256 if ON_GPU else 64
STEPS = 4
USUAL = flags(block_size=LENGTH, batch_size=2, gradient_accumulation_steps=2, max_iters=STEPS, eval_iters=2)
USUAL += flags(decay_lr=False, learning_rate=1e-4, threads=1)
DENSE = flags(n_layer=2, n_embd=WIDTH, n_head=2, n_kv_head=1, qkv_bias=True)  # On a GPU its heads have 128 channels.
TESTED = ["--device=cuda"] if ON_GPU else ["--device=cpu", "--dtype=bfloat16"]
REFERENCE = ["--device=cpu", "--dtype=float32"]
# Each limit is five to ten times the largest error that bfloat16 was seen to make in these cases on the CPU.
LIMITS = {"loss": 1e-2, "val_loss": 2e-2, "grad_norm": 2e-2, "first moments": 5e-2, "worst first moment": 0.15}


def documents(folder):
    return [*DENSE, corpus.documents(folder)]


def conversations(folder):
    """On a GPU the longest go to cuDNN's attention, and the others to flash."""
    length = 3072 if ON_GPU else 128
    return [*DENSE, corpus.conversations(folder, length // 3), f"--block_size={length}", f"--step_tokens={2 * length}"]


def long_sequence(folder):
    length = 16 * LENGTH
    tiles = flags(block_size=length, tile_size=length // 4, batch_size=1, gradient_accumulation_steps=1, eval_iters=1)
    return [*DENSE, corpus.documents(folder), *tiles]


def dpo(folder):
    return [*DENSE, corpus.pairs(folder, LENGTH // 4), "--objective=dpo"]


def distillation(folder):
    """The teacher has learnt a little, so that its likeliest tokens stand out from rounding."""
    dataset = corpus.documents(folder)
    teacher = flags(n_layer=1, n_embd=32, block_size=64, max_iters=40, warmup_iters=0, learning_rate=1e-2, threads=1)
    run_main(train.main, folder, dataset, *teacher, *REFERENCE, "--out_dir=teacher")
    return [*DENSE, dataset, "--objective=distill", "--teacher=teacher/latest"]


def adapters_on_mxfp4_experts(folder):
    """The base is a random gpt-oss, in the files that it is published in."""
    name = "openai/gpt-oss-120b"
    sizes = published.tiny(name, WIDTH) | {"num_experts_per_tok": published.TINY_EXPERTS}
    plain = published.stand_in(name, folder / "plain", **sizes, quantization_config=None)
    dataset = corpus.documents(folder)
    run_main(train.main, folder, *plain, dataset, *REFERENCE, "--max_iters=0", "--eval_iters=0")
    weights = {}
    for path in folder.glob("out/latest/*.safetensors"):
        weights |= {key: tensor.bfloat16() for key, tensor in load_file(path).items()}
    generator = torch.Generator().manual_seed(0)
    for key in [key for key in weights if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(key).shape
        blocks = (experts, outputs, inputs // 32)
        weights[f"{key}_blocks"] = torch.randint(256, (*blocks, 16), generator=generator, dtype=torch.uint8)
        weights[f"{key}_scales"] = torch.randint(118, 122, blocks, generator=generator, dtype=torch.uint8)
    published.stand_in(name, folder / "base", **sizes)
    save_file(weights, folder / "base/model.safetensors")
    return [dataset, "--init_from=base", "--lora_rank=8", "--lora_targets=all-linear,experts"]


def qwen3_5(folder):
    name = "Qwen/Qwen3.5-27B"
    return [*published.stand_in(name, folder / "model", **published.tiny(name, WIDTH)), corpus.documents(folder)]


def bridged(folder, **config):
    config |= dict(num_hidden_layers=2, hidden_size=WIDTH, intermediate_size=2 * WIDTH, vocab_size=512)
    config |= dict(num_attention_heads=4, num_key_value_heads=2, head_dim=WIDTH // 2)
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps(config))
    return ["--init_from=model", "--random_init", corpus.documents(folder)]


# Every expert is chosen, here and in gpt-oss, so that rounding cannot change the routing. parity.py has real routing.
GLM = dict(model_type="glm4_moe", n_routed_experts=4, num_experts_per_tok=4, moe_intermediate_size=WIDTH)
GEMMA = dict(model_type="gemma3_text", sliding_window=24, layer_types=["sliding_attention", "full_attention"])
CASES = {
    "documents": documents,
    "conversations": conversations,
    "long_sequence": long_sequence,
    "dpo": dpo,
    "distillation": distillation,
    "adapters_on_mxfp4_experts": adapters_on_mxfp4_experts,
    "qwen3_5": qwen3_5,
    "bridged_gemma3": partial(bridged, **GEMMA),
    "bridged_glm4_moe": partial(bridged, **GLM),
    "resumed": documents,
}


def first_moments(out_dir):
    files = (load_file(path) for path in out_dir.glob("latest/optimizer/*.state"))
    return {name: tensor for file in files for name, tensor in file.items() if name.endswith(".m")}


def errors_between(tested, reference):
    """The relative errors of one out_dir against another, and the name of the tensor whose first moment is worst."""
    errors = {}
    assert len(log(tested, "loss")) == len(log(reference, "loss")) == STEPS
    for key in ("loss", "val_loss", "grad_norm"):
        got, wanted = (np.array(log(out_dir, key), float) for out_dir in (tested, reference))
        if key == "val_loss":  # A resumed run has one more evaluation.
            got, wanted = got[-1], wanted[-1]
        errors[key] = np.abs(got / wanted - 1).max()
    got, wanted = first_moments(tested), first_moments(reference)
    by_tensor = tensor_errors(got, wanted)
    got, wanted = (torch.cat([moments[name].flatten() for name in by_tensor]) for moments in (got, wanted))
    errors["first moments"] = float((got - wanted).norm() / wanted.norm())
    worst = max(by_tensor, key=by_tensor.get)
    return errors | {"worst first moment": by_tensor[worst]}, worst


def compare(name, folder, *machine_flags, script=ROOT / "train.py"):
    """Returns a line about the errors, or raises it if one is over its limit."""
    words = [*USUAL, *CASES[name](folder)]
    run_main(train.main, folder, *words, *REFERENCE, "--out_dir=reference")
    for scores in folder.glob("data/scores"):  # The tested run must work out its own.
        scores.rename(folder / "reference/scores")
    command = [script, *words, *TESTED, *machine_flags, "--out_dir=tested"]
    if name == "resumed":
        run_script(folder, *command, f"--max_iters={STEPS // 2}")
    output = run_script(folder, *command)
    assert ("resuming from" in output) == (name == "resumed"), output
    errors, worst = errors_between(folder / "tested", folder / "reference")
    report = ", ".join(f"{key} off by {error:.1e} (limit {LIMITS[key]:g})" for key, error in errors.items())
    report += f" in {worst}"
    assert all(error < LIMITS[key] for key, error in errors.items()), f"the errors are over their limits: {report}"
    return report
