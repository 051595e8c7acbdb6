"""Turns text and conversations into a data set for train.py. It streams, and tokenizes on every core."""

import contextlib
import os
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

if not __package__:  # run as a script: the project's root is what imports start from
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from common.errors import Refusal, quit_on_ctrl_c, run_command

if __name__ == "__main__":
    quit_on_ctrl_c()

import numpy as np
from tqdm import tqdm

from common import host, hub
from common.options import option, parse
from data import chat, converting, files, messages, mixing, records, store, tokenizer, workers
from data import pairs as _pairs
from data.workers import Record

_MOST_LINES = 200  # in the summary, as a file might have new field names in every record
_TASK = 1 << 18  # characters that a worker takes at a time


@dataclass(frozen=True)
class Options:
    """usage: python data/prepare.py INPUT... --out=DIR --tokenizer=bytes|gpt2|NAME_OR_FOLDER

    An INPUT is a file, a folder or a glob: plain text, JSON Lines, a JSON array, Parquet, CSV or TSV,
    which may be compressed with gzip or zstd.
    """

    out: str | None = option(None, "the data set's folder")
    tokenizer: str = option("gpt2", "bytes, gpt2, or the Hugging Face name or folder of the model to be trained")
    val: str | None = option(None, "an INPUT to validate on, in place of the split; may be repeated")
    val_fraction: float = option(0.05, "the share to split off for validation; 1 for evaluation only", 0)
    text_field: str | None = option(None, "take every record as a document, with its text in this field")
    chat_template: str | None = option(None, "plain, a .jinja file, or a model whose template to use")
    rename: str | None = option(None, "THEIRS:OURS,... for fields with other names, such as query:prompt")
    special_tokens: bool = option(False, "read text that spells a special token as that token")
    convert: str | None = option(None, "a Python file whose convert(record) returns a known shape, or None to skip it")
    template_args: str | None = option(None, "further variables for the chat template, as a JSON object")
    one_row: bool = option(False, "each conversation is one row, whatever the template does to earlier replies")
    weights: str | None = option(None, "how often each INPUT's training records occur, such as 1,0.5")
    pairs: bool = option(False, "read chosen and rejected replies, for objective=dpo")


class _Writer:
    """One split's files."""

    def __init__(self, folder: Path, name: str, stack: contextlib.ExitStack, mixed: bool = False) -> None:
        self._mixed = mixed  # a document may turn out to be among conversations, where it is a row
        self.bin, self._mask, self._idx = (
            stack.enter_context(open(folder / f"{name}.{kind}", "w+b"))  # noqa: SIM115
            for kind in ("bin", "mask", "idx")
        )
        self.records = self.rows = self.tokens = self.trained = self.longest = 0

    def add(self, record: Record) -> None:
        self.records += record.begins
        for ids, trained in record.rows:
            self.bin.write(ids.data)
            self.tokens += len(ids)
            trained = np.ones(len(ids), np.uint8) if trained is None and self._mixed and len(ids) else trained
            if trained is not None:
                self._mask.write(trained.data)
                self._idx.write(np.array([self.tokens, trained.argmax()], np.int64).data)
                self.rows += 1
                self.trained += int(trained.sum())
                self.longest = max(self.longest, len(ids))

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
    """The usable records of the inputs, all of one kind, and a count of everything else."""

    def __init__(self, o: Options) -> None:
        self.conversations: bool | None = None
        self._counts: Counter[str] = Counter()  # by the summary's line, which has a place for the count
        self._first_at: dict[str, str] = {}
        self._o, self._renames = o, _renames(o.rename)
        self._convert = converting.load(o.convert) if o.convert else None
        self.more_tokens = 0  # for conversations that became several rows

    def skip(self, why: str, where: str) -> None:
        self._count(f"skipped {{:,}}: {why}", where)

    def _count(self, line: str, where: str) -> None:
        self._counts[line] += 1
        self._first_at.setdefault(line, where)

    def report(self) -> list[str]:
        return [
            f"{line.replace('{:,}', f'{n:,}', 1)} (the first at {self._first_at[line]})"
            for line, n in self._counts.items()
        ]

    def encoded(self, paths: list[Path], encoder: workers.Encoder) -> Iterator[Record]:
        size = sum(path.stat().st_size for path in paths)
        with tqdm(total=size, unit="B", unit_scale=True, delay=1, disable=None) as bar:
            for record in workers.encode(self._tasks(paths, bar), encoder):
                for warning in sorted(record.warnings):
                    self._count(f"warning: {{:,}} of the records {warning}", record.where)
                self.more_tokens += getattr(record, "more_tokens", 0)
                if record.rows:
                    yield record

    def _tasks(self, paths: list[Path], bar: tqdm) -> Iterator[workers.Task]:
        task, size = [], 0
        for path in paths:
            line = 0
            for line, value in files.read(path, bar.update, self._is_header, self.skip):
                item = self._usable(value, f"{path}:{line}")
                if item is None:
                    continue
                task.append((f"{path}:{line}", item))
                turns = [] if isinstance(item, files.Piece) else item[0] * 2 if self._o.pairs else item
                size += 64 + len(getattr(item, "text", "")) + sum(len(message["content"]) for message in turns)
                if size >= _TASK:
                    yield task
                    task, size = [], 0
            if not line:
                self.skip("empty file", str(path))
        if task:
            yield task

    def _is_header(self, names: list[str]) -> bool:
        if self._convert:  # any names will do, once the right separator has parted them
            return (
                any(names)
                and not any({*";\t|"} & {*name} for name in names)
                and (len(names) > 1 or "," not in names[0])
            )
        if self._o.pairs:
            renamed = records.renamed(dict.fromkeys(names), self._renames)
            return any("rejected" in name.lower() for name in renamed) and len(names) > 1
        return records.names_a_shape(records.renamed(dict.fromkeys(names), self._renames), self._o.text_field)

    def _recognised(self, value: Any, unused: set[str]) -> Any:
        messages._refuse_depth(value)
        converts = self._convert and not isinstance(value, files.Piece)
        if self._convert and not converts:
            unused.add("--convert, as plain text has no records")
        if self._convert and converts and (value := self._convert(value)) is None:
            raise records._Unusable("the converter returned None")
        try:
            messages._refuse_depth(value if converts else None)
            record = records.renamed(value, self._renames)
            return (
                _pairs.recognise(record, unused)
                if self._o.pairs
                else records.recognise(record, self._o.text_field, unused)
            )
        except records._Unusable:
            raise
        except Refusal as error:
            if converts:
                raise Refusal(f"in what {self._o.convert} returned, {error}") from None
            raise Refusal(f"{error}. {converting.sketch(value, self._o.pairs)}") from None

    def _usable(self, value: object, where: str) -> Any:
        unused: set[str] = set()
        with workers.at(where):
            try:
                item = self._recognised(value, unused)
                _check_usable(item)
            except records._Unusable as why:
                self.skip(str(why), where)
                return None
            is_chat = not isinstance(item, files.Piece)
            if self.conversations not in (None, is_chat) and not self._o.weights:
                raise Refusal("documents and conversations are mixed; give --weights, or prepare them as two data sets")
        self.conversations = is_chat or bool(self.conversations)
        for name in sorted(unused):
            many = len(self._counts) >= _MOST_LINES and f"not used in {{:,}} of the records: {name}" not in self._counts
            self._count(f"not used in {{:,}} of the records: {'yet other fields' if many else name}", where)
        if is_chat and not self._o.pairs and any(message.get("train") is False for message in item):
            self._count("{:,} of the records have replies that are context only", where)
        return item


def _renames(text: str | None) -> dict[str, str]:
    pairs = [pair.rpartition(":") for pair in (text or "").split(",") if pair.strip()]
    if not all(theirs.strip() and ours.strip() for theirs, _, ours in pairs):
        raise Refusal(f"--rename takes pairs of THEIRS:OURS with commas between them, not {text!r}")
    return {theirs.strip().lower(): ours.strip().lower() for theirs, _, ours in pairs}


def _check_usable(item: Any) -> None:
    if isinstance(item, files.Piece):
        if item.first and item.last and not item.text.strip():
            raise records._Unusable("empty document")
        return
    if isinstance(item, _pairs.Pair) and item[0] == item[1]:
        raise records._Unusable("chosen and rejected are equal")
    for side in item if isinstance(item, _pairs.Pair) else [item]:
        replies = [m for m in side if m["role"] == "assistant" and (m["content"].strip() or "tool_calls" in m)]
        if not any(m.get("train", True) for m in replies):
            marked = replies and side is item
            raise records._Unusable("every reply is marked as not to be learnt" if marked else "no assistant reply")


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
    with host.locked(out / ".lock", f"another run is preparing {out}", wait):
        try:
            yield
        finally:
            if not wait:  # a run that waits would go on with the lock of a file that is gone
                (out / ".lock").unlink(missing_ok=True)


def build(inputs: list[str], out: Path, o: Options, val_inputs: list[str] | None = None) -> str:
    """Write the data set beside any earlier one, replace that only when all is well, and return a summary."""
    store.finish_replacing(out)
    reader, partial = _Reader(o), out / ".partial"
    val_paths = files.expand(val_inputs or [], out, reader.skip)
    held_out = {path.resolve() for path in val_paths}
    weights = mixing.read_weights(o.weights, inputs) if o.weights else [1.0]
    groups = [
        files.expand(words, out, reader.skip) for words in ([[word] for word in inputs] if o.weights else [inputs])
    ]
    named = [path for group in groups for path in group]
    paths = [path for path in named if path.resolve() not in held_out]
    if twice := [path for path, n in Counter(path.resolve() for path in paths).items() if n > 1]:
        raise Refusal(f"{twice[0]} is in two inputs, so it has two weights")
    if named and not paths:
        raise Refusal(f"{named[0]} is both the input and --val, which leaves nothing to train on; see --val_fraction")
    if clash := {(out / name).resolve() for name in store.FILES} & {path.resolve() for path in paths + val_paths}:
        raise Refusal(f"the input {clash.pop()} would be overwritten; choose another --out")
    if foreign := store.foreign_files(out):
        raise Refusal(
            f"{foreign[0]} is in the way of the data set's own, and nanomega did not write it; choose another --out"
        )
    text = tokenizer.Text(o.tokenizer, _template(o.chat_template))
    encoder = workers.Encoder(
        text, o.special_tokens, records._template_args(o.template_args, "--template_args"), o.one_row
    )
    fraction = 0 if val_inputs and o.val_fraction < 1 else o.val_fraction
    stops: set[int] = set()
    examples: dict[bool, Record] = {}  # the first document, and the first conversation

    shutil.rmtree(partial, ignore_errors=True)
    (partial / "tokenizer").mkdir(parents=True)
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, partial, ignore_errors=True)
        train, val = (_Writer(partial, name, stack, mixed=bool(o.weights)) for name in ("train", "val"))

        def to_train_on(group: list[Path]) -> Iterator[Record]:
            usable = reader.encoded([path for path in group if path.resolve() not in held_out], encoder)
            for item, held in mixing.Splitter(fraction, cuts_documents=bool(o.weights)).split(usable):
                examples.setdefault(item.stops is not None, item)
                stops.update(item.stops or ())
                if held:
                    val.add(item)
                else:
                    yield item

        for group, weight in zip(groups, weights):
            for item in mixing.repeated(to_train_on(group), weight):
                train.add(item)
        if not examples:
            raise Refusal("; ".join([f"no usable record in {', '.join(inputs)}", *reader.report()]))
        for item in reader.encoded(val_paths, encoder):
            val.add(item)
        if val_inputs and not val.records:
            raise Refusal(f"no usable record in {', '.join(val_inputs)}")
        wanted = round(fraction * (train.tokens + val.tokens))
        if not (reader.conversations or o.weights) and val.tokens < wanted / 2:  # a few long documents, as in nanoGPT
            train.give_tail(val, wanted - val.tokens, text.dtype)

        stops |= set() if text.end is None or reader.conversations else {text.end}
        meta = store.Meta(text.size, text.dtype.name, o.tokenizer, bool(reader.conversations), sorted(stops))
        of_pairs = {"format": store._PAIRS_FORMAT, "pairs": True} if o.pairs else {}
        (partial / "meta.json").write_bytes(hub.to_json(asdict(meta) | of_pairs))
        for name, data in text.files.items():
            (partial / "tokenizer" / name).write_bytes(data)
        train.sync()
        val.sync()
        if not meta.conversations:
            for unused in (*partial.glob("*.mask"), *partial.glob("*.idx")):
                unused.unlink()
        partial.rename(out / store.READY)
    store.finish_replacing(out)
    return _summary(out, {"train": train, "val": val}, reader, text, examples[max(examples)])


def _summary(out: Path, splits: dict[str, _Writer], reader: _Reader, text: tokenizer.Text, example: Record) -> str:
    lines = [f"wrote {out} with the tokenizer {text.name} ({text.size:,} ids, {text.dtype})"]
    for name, split in splits.items():
        more = f", {split.trained:,} trained on; the longest has {split.longest:,}" if reader.conversations else ""
        held = f"{split.records:,} record{'s' * (split.records != 1)}"
        held += f" in {split.rows:,} rows" if split.rows > split.records else ""
        held = "the end of the text" if split.tokens and not split.records else held
        lines.append(f"{name}: {held}, {split.tokens:,} tokens{more}")
    if reader.more_tokens:
        lines.append(
            f"the template rewrites earlier replies, so conversations were split into rows, which cost "
            f"{reader.more_tokens:,} more tokens than --one_row=True would"
        )
    lines += reader.report() or ["nothing was skipped"]
    ids, trained = example.rows[0 if reader._o.pairs else -1]
    if trained is not None:
        runs = groupby(zip(ids.tolist(), trained.tolist()), key=lambda pair: pair[1])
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
    if o.val_fraction > 1:
        raise Refusal(f"val_fraction must be at most 1, not {o.val_fraction:g}")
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
