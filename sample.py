"""Text from a model folder or a hub name. The weights alone are loaded, and they stream through the same engine."""

from common.errors import Refusal, quit_on_ctrl_c, run_command
from common.host import _spin_briefly

if __name__ == "__main__":
    quit_on_ctrl_c()
    _spin_briefly()

import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

import model
from checkpoint.folder import Folder
from checkpoint.outdir import OutDir
from common import hub
from common.options import option, values
from configure.settings import Settings, follow_device, for_run
from data import tokenizer
from data.chat import Chat
from data.messages import tools_of
from data.records import parse_template_args
from engine.device import Device
from engine.ranks import Ranks
from runs.start import Origin, open_engine, plan_run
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
    thinking: bool | None = option(
        None, "with chat: turn the model's reasoning on or off (default: as its template has it)"
    )
    tools: str | None = option(None, "with chat: a JSON file of the tools that the model is offered")
    template_args: str | None = option(None, "with chat: further variables for the chat template, as a JSON object")


def _generate(
    o: Options, engine: Engine, c: model.GPT, prompt: list[int], context: int, known: int
) -> Iterator[list[int]]:
    """The next token of every sample. There is no key/value cache: a pass costs its upload, however long the text."""
    generator, tokens = torch.Generator().manual_seed(o.seed), torch.tensor([prompt] * o.num_samples)
    for _ in range(o.max_new_tokens):
        w, (x,) = engine.forward([tokens[:, -context:].contiguous()])
        logits = c.logits(w, x[:, -1])[:, :known].cpu()  # a model's vocabulary may be padded
        if o.temperature:
            top, ids = logits.topk(min(o.top_k or known, logits.size(1)))
            chances = ((top - top[:, :1]).double() / o.temperature).softmax(-1)
            chosen = ids.gather(1, torch.multinomial(chances, 1, generator=generator))
        else:
            chosen = logits.argmax(-1, keepdim=True)
        tokens = torch.cat((tokens, chosen), dim=1)
        yield chosen[:, 0].tolist()


def _prompt(o: Options, codec: Any) -> list[int]:
    text = Path(o.start[5:]).read_text("utf-8-sig") if o.start.startswith("FILE:") else o.start
    text = os.fsencode(text).decode(errors="replace") if any("\udc80" <= c <= "\udcff" for c in text) else text
    if o.chat:
        system = [{"role": "system", "content": o.system}] if o.system else []
        tools = tools_of(Path(o.tools).read_text("utf-8-sig")) if o.tools else None
        chat = Chat(codec, template_args=parse_template_args(o.template_args, "--template_args"))
        return chat.prompt([*system, {"role": "user", "content": text}], tools, o.thinking)
    if unknown := [c for c in dict.fromkeys(text) if c.strip() and not codec.encode(c, add_special_tokens=False)]:
        raise Refusal(f"the model's tokenizer has no token for {unknown[0]!r}")
    return codec.encode(text) or [codec.eos_token_id or 0]


def main(argv: list[str]) -> None:
    with ExitStack() as reading:
        _sample(Options(**values(Options, argv)), reading)


def _sample(o: Options, reading: ExitStack) -> None:
    for name in ("system", "thinking", "tools", "template_args"):
        if getattr(o, name) is not None and not o.chat:
            raise Refusal(f"--{name} needs --chat=True")
    out = OutDir(str(Path(o.out_dir).expanduser().absolute()), Ranks())
    folder = Folder(str(out.newest() or out.latest) if o.init_from == "resume" else o.init_from, reading=reading)
    if not o.tokenizer and not tokenizer.present(folder.files):
        raise Refusal(f"{folder.name} has no tokenizer; name one with --tokenizer (nanoGPT's token files use gpt2)")
    codec = tokenizer.load(tokenizer.fetch(o.tokenizer or str(folder.tokenizer_path)))
    prompt = _prompt(o, codec)
    if max(prompt) >= folder.shape.vocab_size:
        raise Refusal(f"the prompt has the token id {max(prompt)}, beyond the vocabulary of {folder.shape.vocab_size}")
    generation = hub.parse_json(folder.files.get("generation_config.json", b"{}"), "generation_config.json")
    config = families.text_of(folder.config)
    stops = {*(tokenizer.stop_ids(generation) or tokenizer.stop_ids(config)), codec.eos_token_id}

    longest = len(prompt) + o.max_new_tokens
    context = min(longest, config.get("max_position_embeddings") or config.get("n_positions") or longest)
    s = Settings(eval_only=True, eval_iters=1, compile=False, batch_size=o.num_samples, block_size=context)
    s = follow_device(replace(s, device=o.device, dtype=o.dtype))
    shape = replace(folder.adapted_shape, tuning=replace(folder.adapted_shape.tuning, published=folder._packings()))
    origin, device = Origin(for_run(shape, s), folder, ragged=True), Device(str(s.device), s.torch_dtype)

    decode = partial(codec.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    before = decode(prompt)

    def text_of(new: list[int]) -> str:
        added = decode(prompt + new)[len(before) :]  # a token's spelling can depend on what precedes it
        return ("" if o.chat else before) + (added.partition(o.stop)[0] if o.stop else added)

    samples: list[list[int]] = [[] for _ in range(o.num_samples)]
    going, shown = set(range(o.num_samples)), 0
    with open_engine(s, origin, plan_run(s, origin, device.ranks, show=False), device) as engine:
        reading.close()
        for chosen in _generate(o, engine, origin.shape, prompt, context, len(codec)):
            going -= {i for i in going if chosen[i] in stops}
            for i in going:
                samples[i].append(chosen[i])
            going -= {i for i in going if o.stop and o.stop in codec.decode(samples[i])}
            text = text_of(samples[0]).rstrip("\ufffd")  # hold back half a character, and what may become the stop text
            ready = max(shown, len(text) - len(o.stop or ""))
            print(text[shown:ready], end="", flush=True)
            shown = ready
            if not going:
                break
    print("\n---------------\n".join(map(text_of, samples))[shown:])


if __name__ == "__main__":
    run_command(main)
