"""Samples text from a model folder or a hub name. The weights stream through the same engine as in training."""

from common.errors import Refusal, quit_on_ctrl_c, run_command
from common.host import limit_openmp_spinning

if __name__ == "__main__":  # these must come before torch is imported
    quit_on_ctrl_c()
    limit_openmp_spinning()

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from checkpoint.folder import Folder, open_folder
from checkpoint.outdir import OutDir
from common import gpu, hub
from common.options import option, values
from data import tokenizer as tokenizers
from data.chat import Chat
from data.messages import tools_of
from data.records import parse_template_args
from engine.batch import Batch
from engine.ranks import Ranks
from layers.architecture import Model
from plan.fit import fit
from plan.machine import this_machine
from plan.memory import Plan
from plan.work import Work
from runs.build import fill_weights, open_engine
from stream import Engine
from zoo import families


@dataclass(frozen=True)
class Options:
    """usage: python sample.py [--key=value ...]"""

    init_from: str = option("resume", "a model folder or a Hugging Face name; resume is out_dir/latest")
    out_dir: str = option("out", "the run that init_from=resume reads")
    start: str = option("\n", "the prompt, or FILE:path to read it from a file")
    chat: bool = option(False, "put the prompt into the model's chat template, as the user's turn")
    system: str | None = option(None, "a system message, with chat")
    max_new_tokens: int = option(200, "the most tokens to add", 0)
    num_samples: int = option(1, "samples, made at once; the first is shown as it comes", 1)
    temperature: float = option(0.8, "0 always takes the likeliest token", 0)
    top_k: int = option(200, "choose among this many tokens; 0 for all", 0)
    stop: str | None = option(None, "text that ends a sample, beside the model's stop tokens")
    seed: int = option(1337, "for the random choices", 0)
    tokenizer: str | None = option(None, "bytes, gpt2, a name or a folder, for a model that has no tokenizer")
    device: str | None = option(None, "cpu, cuda or cuda:N (default: cuda where there is one)")
    dtype: Literal["bfloat16", "float32"] | None = option(None, "of compute (default: bfloat16 on a GPU that has it)")
    allow_new_mathematics: bool = option(False, "open a checkpoint although the model's code differs")
    threads: int | None = option(None, "CPU threads (default: all the cores)", 1, 2**16)
    thinking: bool | None = option(None, "with chat: turns reasoning on or off (default: the template's)")
    tools: str | None = option(None, "with chat: a JSON file of the tools that the model is offered")
    template_args: str | None = option(None, "with chat: further variables for the chat template, as a JSON object")


def generate(
    options: Options, engine: Engine, model: Model, prompt: list[int], context: int, n_ids: int
) -> Iterator[list[int]]:
    """Yields the next token of every sample. There is no key/value cache, as a pass costs its upload anyway."""
    generator = torch.Generator().manual_seed(options.seed)
    tokens = torch.tensor([prompt] * options.num_samples)
    for _ in range(options.max_new_tokens):
        x = tokens[:, -context:]
        w, (batch,) = engine.forward([Batch(x, x)], engine.units)
        logits = model.logits(w, batch.x[:, -1])[:, :n_ids].cpu()  # a model's vocabulary may be padded
        if options.temperature:
            top, ids = logits.topk(min(options.top_k or n_ids, logits.size(1)))
            probs = ((top - top[:, :1]).double() / options.temperature).softmax(-1)
            chosen = ids.gather(1, torch.multinomial(probs, 1, generator=generator))
        else:
            chosen = logits.argmax(-1, keepdim=True)
        tokens = torch.cat((tokens, chosen), dim=1)
        yield chosen[:, 0].tolist()


def _prompt(options: Options, tokenizer: Any) -> list[int]:
    text = Path(options.start[5:]).read_text("utf-8-sig") if options.start.startswith("FILE:") else options.start
    text = text.encode(errors="surrogateescape").decode(errors="replace")  # the shell may be in another locale
    if options.chat:
        system = [{"role": "system", "content": options.system}] if options.system else []
        tools = tools_of(Path(options.tools).read_text("utf-8-sig")) if options.tools else None
        chat = Chat(tokenizer, template_args=parse_template_args(options.template_args, "--template_args"))
        return chat.prompt([*system, {"role": "user", "content": text}], tools, options.thinking)
    for character in dict.fromkeys(text):
        if character.strip() and not tokenizer.encode(character, add_special_tokens=False):
            raise Refusal(f"the model's tokenizer has no token for {character!r}")
    return tokenizer.encode(text) or [tokenizer.eos_token_id or 0]


def _plan(options: Options, folder: Folder, context: int) -> Plan:
    device, dtype, _ = gpu.choose(options.device, options.dtype)
    work = Work(
        folder.model,
        lora=folder.adapter.config if folder.adapter else None,
        packed=folder.packings(),
        device=device,
        dtype=getattr(torch, dtype),
        block_size=context,
        batch_size=options.num_samples,
        variable_length=True,
    )
    plan = fit(work, this_machine(device, Ranks()))
    if plan.lacks():
        raise Refusal(f"sampling does not fit: it lacks {plan.shortfall()}; try fewer or shorter samples, or bfloat16")
    return plan


def _sample(options: Options, reading: ExitStack) -> None:
    for name in ("system", "thinking", "tools", "template_args"):
        if getattr(options, name) is not None and not options.chat:
            raise Refusal(f"--{name} needs --chat=True")
    out = OutDir(str(Path(options.out_dir).expanduser().absolute()), Ranks())
    name = str(out.newest() or out.latest) if options.init_from == "resume" else options.init_from
    folder = open_folder(name, reading=reading)
    folder.check_mathematics(options.allow_new_mathematics)
    if not options.tokenizer and not tokenizers.present(folder.files):
        raise Refusal(f"{folder.name} has no tokenizer; name one with --tokenizer (nanoGPT's token files use gpt2)")
    tokenizer = tokenizers.load(tokenizers.fetch(options.tokenizer or str(folder.tokenizer_path)))
    prompt = _prompt(options, tokenizer)
    if max(prompt) >= folder.model.vocab_size:
        raise Refusal(f"the prompt has the token id {max(prompt)}, beyond the vocabulary of {folder.model.vocab_size}")
    generation = hub.parse_json(folder.files.get("generation_config.json", b"{}"), "generation_config.json")
    config = families.text_of(folder.config)
    stops = {*(tokenizers.stop_ids(generation) or tokenizers.stop_ids(config)), tokenizer.eos_token_id}
    longest = len(prompt) + options.max_new_tokens
    context = min(longest, families.context_of(folder.config) or longest)

    decode = partial(tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    before = decode(prompt)

    def text_of(new: list[int]) -> str:
        added = decode(prompt + new)[len(before) :]  # a token's spelling can depend on what precedes it
        added = added.partition(options.stop)[0] if options.stop else added
        return added if options.chat else before + added

    samples: list[list[int]] = [[] for _ in range(options.num_samples)]
    going = set(range(options.num_samples))
    shown = 0  # characters of the first sample
    with open_engine(_plan(options, folder, context), options.threads) as engine:
        fill_weights(engine, folder)
        reading.close()
        for chosen in generate(options, engine, folder.model, prompt, context, len(tokenizer)):
            going -= {i for i in going if chosen[i] in stops}
            for i in going:
                samples[i].append(chosen[i])
            going -= {i for i in going if options.stop and options.stop in tokenizer.decode(samples[i])}
            text = text_of(samples[0]).rstrip("\ufffd")  # hold back half a character, and what may become the stop text
            ready = max(shown, len(text) - len(options.stop or ""))
            print(text[shown:ready], end="", flush=True)
            shown = ready
            if not going:
                break
    print("\n---------------\n".join(map(text_of, samples))[shown:])


def main(argv: list[str]) -> None:
    with ExitStack() as reading:
        _sample(Options(**values(Options, argv)), reading)


if __name__ == "__main__":
    run_command(main)
