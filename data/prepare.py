"""Turns text and conversations into a data set for train.py. It streams, and tokenizes on every core."""

import contextlib
import fcntl
import multiprocessing
import os
import random
import shutil
import signal
import sys
import threading
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import asdict, dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

if not __package__:  # run as a script: the project's root is what imports start from
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import hub
from configure import machine
from configure.options import option, parse
from data import chat, files, records, store, tokenizer
from refusal import Refusal, run_command

_TASK = 1 << 18  # characters that a worker takes at a time
_encoders: dict[str, Any] = {}  # the workers inherit these when they fork


@dataclass(frozen=True)
class Options:
    """usage: python data/prepare.py INPUT... --out=DIR --tokenizer=bytes|gpt2|NAME_OR_FOLDER

    An INPUT is a file, a folder or a glob: plain text, JSON Lines, a JSON array or Parquet, gzipped or not.
    """

    out: str | None = option(None, "the data set's folder")
    tokenizer: str = option("gpt2", "bytes, gpt2, or the Hugging Face name or folder of the model to be trained")
    val: str | None = option(None, "an INPUT to validate on, in place of the split; may be repeated")
    val_fraction: float = option(0.05, "the share to split off for validation", 0, 1)
    text_field: str | None = option(None, "take every record as a document, with its text in this field")
    chat_template: str | None = option(None, "plain, a .jinja file, or a model whose template to use")


class _Encoded(NamedTuple):
    ids: np.ndarray
    trained: np.ndarray | None = None  # conversations only
    stops: set[int] | None = None
    begins: bool = True  # False for the later pieces of a long text file
    whole: bool = True


class _Writer:
    """One split's files."""

    def __init__(self, folder: Path, name: str, stack: contextlib.ExitStack) -> None:
        self.bin, self._mask, self._idx = (
            stack.enter_context(open(folder / f"{name}.{kind}", "w+b"))  # noqa: SIM115
            for kind in ("bin", "mask", "idx")
        )
        self.records = self.tokens = self.trained = self.longest = 0

    def add(self, item: _Encoded) -> None:
        self.bin.write(item.ids.data)
        self.records, self.tokens = self.records + item.begins, self.tokens + len(item.ids)
        if item.trained is not None:
            self._mask.write(item.trained.data)
            self._idx.write(np.array([self.tokens, item.trained.argmax()], np.int64).data)
            self.trained, self.longest = self.trained + int(item.trained.sum()), max(self.longest, len(item.ids))

    def give_tail(self, other: "_Writer", n: int, dtype: np.dtype) -> None:
        self.bin.seek((self.tokens - n) * dtype.itemsize)
        shutil.copyfileobj(self.bin, other.bin)
        self.tokens, other.tokens = self.tokens - n, other.tokens + n
        self.bin.truncate(self.tokens * dtype.itemsize)

    def sync(self) -> None:
        for file in (self.bin, self._mask, self._idx):
            file.flush()
            os.fsync(file.fileno())


class _Reader:
    """The usable records of the inputs, all of one kind, and a count of the rest."""

    def __init__(self, text_field: str | None) -> None:
        self.skipped: Counter[str] = Counter()
        self.examples: dict[str, str] = {}
        self.conversations: bool | None = None
        self._text_field = text_field

    def skip(self, why: str, where: str) -> None:
        self.skipped[why] += 1
        self.examples.setdefault(why, where)

    def tasks(self, paths: list[Path], bar: tqdm) -> Iterator[list[tuple[str, Any]]]:
        task, size = [], 0
        for path in paths:
            line = 0
            for line, value in files.read(path, bar.update):
                with _at(where := f"{path}:{line}"):
                    item = records.recognise(value, self._text_field)
                    if why := _unusable(item):
                        self.skip(why, where)
                        continue
                    is_chat = not isinstance(item, files.Piece)
                    if self.conversations not in (None, is_chat):
                        raise Refusal("documents and conversations are mixed; prepare them as two data sets")
                    self.conversations = is_chat
                task.append((where, item))
                size += 64 + (len(item.text) if isinstance(item, files.Piece) else sum(len(m["content"]) for m in item))
                if size >= _TASK:
                    yield task
                    task, size = [], 0
            if not line:
                self.skip("empty file", str(path))
        if task:
            yield task


def _unusable(item: files.Piece | chat.Messages) -> str | None:
    if isinstance(item, files.Piece):
        return "empty document" if item.first and item.last and not item.text.strip() else None
    return None if any(m["role"] == "assistant" and m["content"].strip() for m in item) else "no assistant reply"


@contextlib.contextmanager
def _at(where: str) -> Iterator[None]:
    try:
        yield
    except Refusal as error:
        raise Refusal(f"{where}: {error}") from None


def _encode(task: list[tuple[str, Any]]) -> list[_Encoded]:
    text, done = _encoders["text"], []
    for where, item in task:
        if isinstance(item, files.Piece):
            done.append(_Encoded(text.document(*item), begins=item.first, whole=item.first and item.last))
        else:
            with _at(where):
                ids, trained, stops = _encoders["chat"].encode(item)
            done.append(_Encoded(ids.astype(text.dtype), trained, stops))
    return done


def _start_worker() -> None:
    def outlive_nobody() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=outlive_nobody, daemon=True).start()


def _encoded(paths: list[Path], reader: _Reader, text: tokenizer.Text) -> Iterator[_Encoded]:
    """Every record's tokens, in order. Only a few tasks are under way at a time, so memory stays flat."""
    _encoders.clear()
    _encoders["text"] = text
    cores, pending = machine.cores(), deque[Future]()
    bar = tqdm(total=sum(path.stat().st_size for path in paths), unit="B", unit_scale=True, delay=1, disable=None)
    with bar, ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), _start_worker) as pool:
        for task in reader.tasks(paths, bar):
            if reader.conversations and "chat" not in _encoders:
                _encoders["chat"] = chat.Chat(text.codec)
            if text.name == "bytes":  # sending the text to a worker would cost more than encoding it
                yield from _encode(task)
                continue
            pending.append(pool.submit(_encode, task))
            if len(pending) > 2 * cores:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def _template(name: str | None) -> str | None:
    if name is None or name == "plain":
        return name and chat.PLAIN
    if Path(name).is_file():
        return Path(name).read_text("utf-8-sig")
    lender = tokenizer.load(tokenizer.fetch(name))
    if not lender.chat_template:
        raise Refusal(f"{name} has no chat template either; --chat_template=plain needs none")
    return lender.get_chat_template()


@contextlib.contextmanager
def locked(out: Path, wait: bool = False) -> Iterator[None]:
    out.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, fd := os.open(out, os.O_RDONLY))
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise Refusal(f"another run is preparing {out}") from None
        except OSError:  # a file system without locks
            pass
        yield


def build(inputs: list[str], out: Path, o: Options, val_inputs: list[str] | None = None) -> str:
    """Write the data set beside any earlier one, replace that only when all is well, and return a summary."""
    store.finish_replacing(out)
    reader, partial = _Reader(o.text_field), out / ".partial"
    val_paths = files.expand(val_inputs or [], out, reader.skip)
    held_out = {path.resolve() for path in val_paths}
    paths = [path for path in files.expand(inputs, out, reader.skip) if path.resolve() not in held_out]
    if clash := {(out / name).resolve() for name in store.FILES} & {path.resolve() for path in paths + val_paths}:
        raise Refusal(f"the input {clash.pop()} would be overwritten; choose another --out")
    for path in store.foreign_files(out):
        raise Refusal(
            f"{path} is in the way of the data set's own, and nanomega did not write it; choose another --out"
        )
    text = tokenizer.Text(o.tokenizer, _template(o.chat_template))
    fraction, chance = 0 if val_inputs else o.val_fraction, random.Random(0)
    stops: set[int] = set()

    shutil.rmtree(partial, ignore_errors=True)
    (partial / "tokenizer").mkdir(parents=True)
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, partial, ignore_errors=True)
        train, val = _Writer(partial, "train", stack), _Writer(partial, "val", stack)

        def place(item: _Encoded, last: bool) -> None:
            """At random, but never more than a record from the fraction; and one at least, if there are two."""
            owed = fraction * (train.records + val.records + 1) - val.records
            needed = last and fraction and not val.records and item.trained is not None
            (val if item.whole and train.records and (chance.random() < owed or needed) else train).add(item)

        previous = example = None
        for item in _encoded(paths, reader, text):
            if previous:
                place(previous, last=False)
            previous, example, stops = item, example or item, stops | (item.stops or set())
        if previous is None or example is None:
            why = "".join(f"; {n} skipped: {why} ({reader.examples[why]})" for why, n in reader.skipped.items())
            raise Refusal(f"no usable record in {', '.join(inputs)}{why}")
        place(previous, last=True)
        for item in _encoded(val_paths, reader, text):
            val.add(item)
        if val_inputs and not val.records:
            raise Refusal(f"no usable record in {', '.join(val_inputs)}")
        wanted = round(fraction * (train.tokens + val.tokens))
        if not reader.conversations and val.tokens < wanted / 2:  # a few long documents: take the end, as nanoGPT does
            train.give_tail(val, wanted - val.tokens, text.dtype)

        stops |= set() if text.end is None or reader.conversations else {text.end}
        meta = store.Meta(text.size, text.dtype.name, o.tokenizer, bool(reader.conversations), sorted(stops))
        (partial / "meta.json").write_bytes(hub.to_json(asdict(meta)))
        for name, data in text.files.items():
            (partial / "tokenizer" / name).write_bytes(data)
        train.sync()
        val.sync()
        if not meta.conversations:
            for unused in (*partial.glob("*.mask"), *partial.glob("*.idx")):
                unused.unlink()
        partial.rename(out / store.READY)
    store.finish_replacing(out)
    return _summary(out, {"train": train, "val": val}, reader, text, example)


def _summary(out: Path, splits: dict[str, _Writer], reader: _Reader, text: tokenizer.Text, example: _Encoded) -> str:
    lines = [f"wrote {out} with the tokenizer {text.name} ({text.size:,} ids, {text.dtype})"]
    for name, split in splits.items():
        more = f", {split.trained:,} trained on; the longest has {split.longest:,}" if reader.conversations else ""
        held = f"{split.records:,} record{'s' * (split.records != 1)}"
        held = "the end of the text" if split.tokens and not split.records else held
        lines.append(f"{name}: {held}, {split.tokens:,} tokens{more}")
    lines += [f"skipped {n:,}: {why} (the first at {reader.examples[why]})" for why, n in reader.skipped.items()]
    if not reader.skipped:
        lines.append("nothing was skipped")
    if example.trained is not None:
        runs = groupby(zip(example.ids.tolist(), example.trained.tolist()), key=lambda pair: pair[1])
        shown = "".join(("[[{}]]" if on else "{}").format(text.codec.decode([i for i, _ in run])) for on, run in runs)
        shown = shown if len(shown) <= 2000 else f"{shown[:1000]} ... {shown[-1000:]}"
        lines += ["the first conversation, with the trained tokens in [[ ]]:", shown]
    return "\n".join(lines)


def main(argv: list[str]) -> None:
    given = list(parse(Options, argv))
    inputs, val_inputs = ([value for key, value in given if key == wanted and value] for wanted in (None, "val"))
    o = Options(**{key: value for key, value in given if key})
    if not inputs or not o.out:
        raise Refusal("name at least one INPUT, and --out=DIR; see --help")
    out = Path(o.out).expanduser()
    new = not out.exists()
    try:
        with locked(out):
            print(build(inputs, out, o, val_inputs))
    finally:
        if new:
            with contextlib.suppress(OSError):
                out.rmdir()  # only if a failure has left it empty


if __name__ == "__main__":
    run_command(main)
