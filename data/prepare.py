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

if not __package__:  # when this runs as a script, imports must start from the project's root
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from common.errors import Refusal, quit_on_ctrl_c, run_command

if __name__ == "__main__":
    quit_on_ctrl_c()

import numpy as np
from tqdm import tqdm

from common import hub, locks
from common.options import option, parse
from data import chat, converting, fields, files, mixing, pairs, records, store, tokenizer, unread, workers
from data.records import Unusable
from data.workers import Item, Record

_MAX_SUMMARY_LINES = 200  # a file might have new field names in every record
_TASK_SIZE = 1 << 18  # characters that a worker takes at a time


@dataclass(frozen=True)
class Options:
    """usage: python data/prepare.py INPUT... --out=DIR --tokenizer=bytes|gpt2|NAME_OR_FOLDER

    An INPUT is a file, a folder or a glob: plain text, JSON Lines, a JSON array, Parquet, CSV or TSV,
    which may be compressed with gzip or zstd.
    """

    out: str | None = option(None, "the data set's folder")
    tokenizer: str = option("gpt2", "bytes, gpt2, or the Hugging Face name or folder of the model to be trained")
    val: str | None = option(None, "an INPUT to validate on, in place of the split; may be repeated")
    val_fraction: float = option(0.05, "the fraction to split off for validation; 1 for evaluation only", 0)
    text_field: str | None = option(None, "take every record as a document, with its text in this field")
    chat_template: str | None = option(None, "plain, a .jinja file, or a model whose template to use")
    rename: str | None = option(None, "OLD:NEW,... for fields with other names, such as query:prompt")
    ignore: str | None = option(None, "fields that no reply depends on, with commas between them")
    special_tokens: bool | None = option(None, "whether text that spells a special token means that token")
    convert: str | None = option(None, "a Python file whose convert(record) returns a known shape, or None to skip it")
    template_args: str | None = option(None, "further variables for the chat template, as a JSON object")
    one_row: bool = option(False, "each conversation is one sequence, whatever the template does to earlier replies")
    weights: str | None = option(None, "how often each INPUT's training records occur, such as 1,0.5")
    pairs: bool = option(False, "read chosen and rejected replies, for objective=dpo")


class _Writer:
    """Writes one split's files. With `mixed`, documents get a mask too, as they may be among conversations."""

    def __init__(self, folder: Path, name: str, stack: contextlib.ExitStack, mixed: bool) -> None:
        self._mixed = mixed
        self._files = [stack.enter_context((folder / f"{name}.{kind}").open("w+b")) for kind in ("bin", "mask", "idx")]
        self.bin, self._mask, self._idx = self._files
        self.records = self.sequences = self.tokens = self.trained = self.longest = 0

    def add(self, record: Record) -> None:
        self.records += record.begins
        for ids, mask in record.sequences:
            self.bin.write(ids.data)
            self.tokens += len(ids)
            if mask is None and self._mixed and len(ids):
                mask = np.ones(len(ids), np.uint8)
            if mask is not None:
                self._mask.write(mask.data)
                self._idx.write(np.array([self.tokens, mask.argmax()], np.int64).data)
                self.sequences += 1
                self.trained += int(mask.sum())
                self.longest = max(self.longest, len(ids))

    def move_tail(self, other: "_Writer", tokens: int, dtype: np.dtype) -> None:
        self.tokens -= tokens
        other.tokens += tokens
        self.bin.seek(self.tokens * dtype.itemsize)
        shutil.copyfileobj(self.bin, other.bin)
        self.bin.truncate(self.tokens * dtype.itemsize)

    def sync(self) -> None:
        for file in self._files:
            file.flush()
            os.fsync(file.fileno())

    def summary(self, conversations: bool) -> str:
        text = "1 record" if self.records == 1 else f"{self.records:,} records"
        if self.tokens and not self.records:
            text = "the end of the text"
        elif self.sequences > self.records:
            text += f" in {self.sequences:,} sequences"
        text += f", {self.tokens:,} tokens"
        return f"{text}, {self.trained:,} trained on; the longest has {self.longest:,}" if conversations else text


class _Reader:
    """Reads and tokenizes the inputs' usable records, and counts everything else for the summary."""

    def __init__(self, options: Options) -> None:
        self.conversations: bool | None = None
        self.extra_tokens = 0
        self._counts: Counter[str] = Counter()  # a key is a line of the summary, with {} for the count
        self._first_at: dict[str, str] = {}
        self._options = options
        ignored = {key.strip().lower(): "" for key in (options.ignore or "").split(",") if key.strip()}
        self._renames = _parse_renames(options.rename) | ignored
        self._convert = converting.load(options.convert) if options.convert else None

    def skip(self, why: str, where: str) -> None:
        self._count("skipped {}: " + why, where)

    def _count(self, line: str, where: str) -> None:
        self._counts[line] += 1
        self._first_at.setdefault(line, where)

    def report(self) -> list[str]:
        counts = self._counts.items()
        return [f"{line.replace('{}', f'{n:,}', 1)} (the first at {self._first_at[line]})" for line, n in counts]

    def read(self, paths: list[Path], encoder: workers.Encoder) -> Iterator[Record]:
        size = sum(path.stat().st_size for path in paths)
        with tqdm(total=size, unit="B", unit_scale=True, delay=1, disable=None) as bar:
            for record in workers.encode(self._tasks(paths, bar), encoder):
                for warning in sorted(record.warnings):
                    self._count("warning: {} of the records " + warning, record.where)
                self.extra_tokens += record.extra_tokens
                if record.sequences:
                    yield record

    def _tasks(self, paths: list[Path], bar: tqdm) -> Iterator[workers.Task]:
        task, size = [], 0
        for path in paths:
            line = 0
            is_a_table = files.is_a_table(path)
            for line, value in files.read(path, bar.update, self._is_header, self.skip):
                if item := self._usable(value, f"{path}:{line}", is_a_table):
                    task.append((f"{path}:{line}", item))
                    size += 64 + _characters(item)
                if size >= _TASK_SIZE:
                    yield task
                    task, size = [], 0
            if not line:
                self.skip("empty file", str(path))
        if task:
            yield task

    def _is_header(self, names: list[str]) -> bool:
        if self._convert:  # any names will do, once the right separator has parted them
            separators = ";\t|" if len(names) > 1 else ";\t|,"
            return any(names) and not set(separators) & set("".join(names))
        renamed = records.rename(dict.fromkeys(names), self._renames)
        if self._options.pairs:
            return len(names) > 1 and any("rejected" in name.lower() for name in renamed)
        return records.names_a_shape(renamed, self._options.text_field)

    def _recognise(self, value: Any, unused: fields.Unused, is_a_table: bool) -> Item:
        fields.refuse_deep_nesting(value)
        converted = False
        if self._convert and isinstance(value, files.Piece):
            unused["--convert, as plain text has no records"] = []
        elif self._convert:
            value = self._convert(value)
            converted = True
            if value is None:
                raise Unusable("the converter returned None")
        try:
            if converted:
                fields.refuse_deep_nesting(value)
            record = records.rename(value, self._renames)
            if is_a_table and isinstance(record, dict) and not self._options.text_field:
                record = {key: records.parse_cell(key, cell) for key, cell in record.items()}
            item: Item
            if self._options.pairs:
                item = pairs.recognise(record, unused)
            else:
                item = records.recognise(record, unused, self._options.text_field)
            if unused and not isinstance(item, files.Piece):
                unread.refuse_what_matters(unused, [*item[0], *item[1]] if self._options.pairs else item)
            return item
        except Refusal as error:
            if converted:
                raise Refusal(f"in what {self._options.convert} returned, {error}") from None
            raise Refusal(f"{error}. {converting.skeleton(value, self._options.pairs)}") from None

    def _usable(self, value: Any, where: str, is_a_table: bool) -> Item | None:
        unused: fields.Unused = {}
        try:
            with workers.at(where):
                item = self._recognise(value, unused, is_a_table)
            _check_usable(item)
        except Unusable as why:
            self.skip(str(why), where)
            return None
        is_chat = not isinstance(item, files.Piece)
        if self.conversations not in (None, is_chat) and not self._options.weights:
            raise Refusal(f"{where}: documents and conversations are mixed; give --weights, or prepare two data sets")
        self.conversations = is_chat or bool(self.conversations)
        line = "not used in {} of the records: "
        for name in sorted(unused):
            has_room = len(self._counts) < _MAX_SUMMARY_LINES or line + name in self._counts
            self._count(line + (name if has_room else "yet other fields"), where)
        if isinstance(item, records.Conversation) and any(message.get("train") is False for message in item):
            self._count("{} of the records have replies that are context only", where)
        return item


def _characters(item: Item) -> int:
    if isinstance(item, pairs.Pair):
        return sum(map(_characters, item))
    return len(item.text) if isinstance(item, files.Piece) else sum(len(message["content"]) for message in item)


def _parse_renames(text: str | None) -> dict[str, str]:
    renames = [word.lower().rpartition(":") for word in (text or "").split(",") if word.strip()]
    if not all(old.strip() and new.strip() for old, _, new in renames):
        raise Refusal(f"--rename takes pairs of OLD:NEW with commas between them, not {text!r}")
    return {old.strip(): new.strip() for old, _, new in renames}


def _check_usable(item: Item) -> None:
    if isinstance(item, files.Piece):
        if item.first and item.last and not item.text.strip():
            raise Unusable("empty document")
    elif isinstance(item, pairs.Pair):
        if item[0] == item[1]:
            raise Unusable("chosen and rejected are equal")
        if not all(any(map(chat.is_trained, side)) for side in item):
            raise Unusable("no assistant reply")
    elif not any(map(chat.is_trained, item)):
        has_reply = any(message["role"] == "assistant" and not records.is_empty(message) for message in item)
        raise Unusable("every reply is marked as context only" if has_reply else "no assistant reply")


def _chat_template(name: str | None) -> str | None:
    if name is None or name == "plain":
        return name and chat.PLAIN
    if Path(name).is_file():
        return Path(name).read_text("utf-8-sig")
    source = tokenizer.load(tokenizer.fetch(name))
    if not source.chat_template:
        raise Refusal(f"{name} has no chat template either; --chat_template=plain needs none")
    return source.get_chat_template()


@contextlib.contextmanager
def locked(out: Path, wait: bool = False) -> Iterator[None]:
    with locks.locked(out / ".lock", f"another run is preparing {out}", wait):
        try:
            yield
        finally:
            if not wait:  # a run that waits would go on with the lock of a file that is gone
                (out / ".lock").unlink(missing_ok=True)


def _find_inputs(inputs: list[list[str]], val_paths: list[Path], out: Path, skip: files.Skip) -> list[list[Path]]:
    """Returns the training files of each group of inputs, and refuses any that clash with each other or with `out`."""
    held_out = {path.resolve() for path in val_paths}
    named = [files.expand(words, out, skip) for words in inputs]
    groups = [[path for path in paths if path.resolve() not in held_out] for paths in named]
    counts = Counter(path.resolve() for paths in groups for path in paths)
    if twice := [path for path, n in counts.items() if n > 1]:
        raise Refusal(f"{twice[0]} is in two inputs, so it has two weights")
    if any(named) and not counts:
        first = next(path for paths in named for path in paths)
        raise Refusal(f"{first} is both the input and --val, which leaves nothing to train on; see --val_fraction")
    if clash := {(out / name).resolve() for name in store.FILES} & (held_out | counts.keys()):
        raise Refusal(f"the input {clash.pop()} would be overwritten; choose another --out")
    if foreign := store.foreign_files(out):
        raise Refusal(f"{foreign[0]} is in the way, and nanomega did not write it; choose another --out")
    return groups


def build(inputs: list[str], out: Path, options: Options, val_inputs: list[str] | None = None) -> str:
    """Writes the data set beside any earlier one, replaces that only when all is well, and returns a summary."""
    store.finish_replacing(out)
    reader = _Reader(options)
    weighted = bool(options.weights)
    val_paths = files.expand(val_inputs or [], out, reader.skip)
    weights = mixing.parse_weights(options.weights, inputs) if options.weights else [1.0]
    groups = _find_inputs([[word] for word in inputs] if weighted else [inputs], val_paths, out, reader.skip)
    text = tokenizer.Text(options.tokenizer, _chat_template(options.chat_template))
    template_args = records.parse_template_args(options.template_args, "--template_args")
    encoder = workers.Encoder(text, options.special_tokens, template_args, options.one_row)
    fraction = 0 if val_inputs and options.val_fraction < 1 else options.val_fraction
    stop_ids: set[int] = set()
    examples: dict[str, Record] = {}  # the first record of each kind

    partial = out / ".partial"
    shutil.rmtree(partial, ignore_errors=True)
    (partial / "tokenizer").mkdir(parents=True)
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, partial, ignore_errors=True)
        train, val = (_Writer(partial, name, stack, mixed=weighted) for name in ("train", "val"))

        given_for_validation = set()
        for record in reader.read(val_paths, encoder):
            val.add(record)
            given_for_validation.add(record.hashes.whole)
        if val_inputs and not val.records:
            raise Refusal(f"no usable record in {', '.join(val_inputs)}")
        long_documents = False

        def all_records() -> Iterator[Record]:
            for i, paths in enumerate(groups):
                for record in reader.read(paths, encoder):
                    if record.hashes.whole in given_for_validation:
                        reader.skip("also in --val", record.where)
                    else:
                        yield record._replace(input=i) if i else record

        def training_records() -> Iterator[Record]:
            nonlocal long_documents
            for record, held_out in mixing.split(all_records(), fraction, weighted, partial):
                examples.setdefault("document" if record.is_document else "conversation", record)
                stop_ids.update(record.stop_ids)
                long_documents |= mixing.is_long_document(record)
                if held_out:
                    val.add(record)
                else:
                    yield record

        for i, of_one_input in groupby(training_records(), lambda record: record.input):
            for record in mixing.repeat(of_one_input, weights[i]):
                train.add(record)
        if not examples:
            raise Refusal("; ".join([f"no usable record in {', '.join(inputs)}", *reader.report()]))
        conversations = bool(reader.conversations)
        wanted = round(fraction * (train.tokens + val.tokens))
        is_too_little = val.tokens < wanted / 2 and (long_documents or not val.tokens)
        if is_too_little and not (conversations or weighted):  # a few long documents give their end
            train.move_tail(val, wanted - val.tokens, text.dtype)

        if text.eos is not None and not conversations:
            stop_ids.add(text.eos)
        meta = asdict(store.Meta(text.vocab_size, text.dtype.name, options.tokenizer, conversations, sorted(stop_ids)))
        if options.pairs:
            meta |= {"format": store.PAIRS_FORMAT, "pairs": True}
        (partial / "meta.json").write_bytes(hub.to_json(meta))
        for name, data in text.files.items():
            (partial / "tokenizer" / name).write_bytes(data)
        train.sync()
        val.sync()
        if not conversations:
            for unused in (*partial.glob("*.mask"), *partial.glob("*.idx")):
                unused.unlink()
        partial.rename(out / store.READY)
    store.finish_replacing(out)

    lines = [f"wrote {out} with the tokenizer {text.name} ({text.vocab_size:,} ids, {text.dtype})"]
    lines += [f"train: {train.summary(conversations)}", f"val: {val.summary(conversations)}"]
    if reader.extra_tokens:
        lines.append(
            "the template rewrites earlier replies, so conversations were split into several sequences, which cost "
            f"{reader.extra_tokens:,} more tokens than --one_row=True would"
        )
    lines += reader.report() or ["nothing was skipped"]
    if example := examples.get("conversation"):
        ids, mask = example.sequences[0 if options.pairs else -1]
        lines += ["the first conversation, with the trained tokens in [[ ]]:", _show(text.tokenizer, ids, mask)]
    return "\n".join(lines)


def _show(decoder: tokenizer.Tokenizer, ids: np.ndarray, mask: Any) -> str:
    shown = ""
    for trained, run in groupby(zip(ids.tolist(), mask.tolist()), key=lambda token: token[1]):
        text = decoder.decode([token_id for token_id, _ in run])
        shown += f"[[{text}]]" if trained else text
    return shown if len(shown) <= 2000 else f"{shown[:1000]} ... {shown[-1000:]}"


def main(argv: list[str]) -> None:
    arguments = list(parse(Options, argv))
    inputs = [value for key, value in arguments if key is None and value]
    val_inputs = [value for key, value in arguments if key == "val" and value]
    options = Options(**{key: value for key, value in arguments if key})
    if not inputs or not options.out:
        raise Refusal("name at least one INPUT, and --out=DIR; see --help")
    if options.val_fraction > 1:
        raise Refusal(f"val_fraction must be at most 1, not {options.val_fraction:g}")
    out = Path(options.out).expanduser()
    new = not out.exists()
    try:
        with locked(out):
            print(build(inputs, out, options, val_inputs))
    finally:
        if new:
            with contextlib.suppress(OSError):
                out.rmdir()  # this succeeds only if a failure has left the folder empty


if __name__ == "__main__":
    run_command(main)
