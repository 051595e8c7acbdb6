"""data/prepare.py: files as people save them, conversations and their masks, and broken input."""

import csv
import gzip
import io
import json
import os
import random
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers
from helpers import ROOT, TEXT, finish, flags, log, run, start

import sample
import train
from common.errors import Refusal
from data import files, loader, prepare, store
from data.chat import Chat
from data.tokenizer import fetch, load, of_characters
from engine.batch import Batching

LETTERS = str(ROOT / "tests/stored/format1/data/tokenizer")  # bytes and one special token, <end>
DOCUMENTS = [{"text": "Grüße aus Köln\nzweite Zeile"}, {"text": "日本語 \u2028 😀"}, {"text": 'a "quoted" ] word'}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in DOCUMENTS)
ROLES = ("system", "user", "assistant", "user", "assistant")
TURNS = ("Be brief.", "Name a fruit\nin one word", "Pear.", "Another?", "Fig, or  quince.")
CHAT = [{"role": role, "content": content} for role, content in zip(ROLES, TURNS)]


def prepared(content, name="in.jsonl", *words, tokenizer="bytes"):
    if not isinstance(content, (str, bytes)):
        content = "".join(json.dumps(record) + "\n" for record in content)
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    prepare.main([name, "--out=set", f"--tokenizer={tokenizer}", "--val_fraction=0", *words])
    ids, mask = np.fromfile("set/train.bin", store.read_meta(Path("set"))[0].dtype).tolist(), Path("set/train.mask")
    return (ids, list(mask.read_bytes())) if loader.describe("set").conversations else ids


def table(records, separator):
    writer = csv.DictWriter(text := io.StringIO(), ["id", *records[0]], delimiter=separator)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), sink := pyarrow.BufferOutputStream())
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.jsonl", LINES),
        ("mark.jsonl", LINES.encode("utf-8-sig")),
        ("windows.jsonl", LINES.replace("\n", "\r\n").encode("utf-16")),
        ("no mark.jsonl", LINES.encode("utf-16-be")),
        ("blank.jsonl", "\n" + LINES.replace("\n", "\n \n")),
        ("unended.jsonl", LINES[:-1]),
        ("array.jsonl", json.dumps(DOCUMENTS, indent=2)),
        ("lines.json", LINES),
        ("ПАПКА [1]/CAPITALS.JSONL.GZ", gzip.compress(LINES.encode(), mtime=0)),
        ("extra.jsonl", [{"id": 1, "Text": record["text"], "prompt": None} for record in DOCUMENTS]),
        ("nameless", LINES),
        ("table.parquet", parquet(DOCUMENTS)),
        ("lines.jsonl.zst", pyarrow.compress(LINES.encode(), "zstd", asbytes=True)),
        ("sheet.csv", table(DOCUMENTS, ",").encode("utf-8-sig")),
        ("titled.csv", "sep=;\r\nMy notes;;\r\n;;\r\n" + table(DOCUMENTS, ";").replace("text", " Text ") + ";;\r\n"),
        ("excel.TSV", table(DOCUMENTS, "\t").encode("utf-16")),
        ("table.parquet.gz", gzip.compress(parquet(DOCUMENTS), mtime=0)),
        ("plain.txt", "\r\n".join(record["text"].replace("\n", "\r\n") for record in DOCUMENTS).encode("utf-16")),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_files_as_people_save_them(name, content):
    assert bytes(prepared(content, name)).decode() == "".join(record["text"] + "\n" for record in DOCUMENTS)


@pytest.mark.parametrize("size", [5, 7, 16, 33])
def test_records_and_characters_may_straddle_reads(size, monkeypatch):
    expected = prepared(LINES)
    monkeypatch.setattr(files, "_READ", size)
    rich = [record | {"n": -1.5e-10, "ok": False, "none": None} for record in DOCUMENTS]
    for content in (LINES.replace("\n", "\r\n"), json.dumps(rich, indent=1), LINES.encode("utf-16")):
        assert prepared(content) == expected


def test_every_record_shape_gives_the_same_tokens_and_mask():
    system, question, answer, again, last = TURNS
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    shapes = [
        {"messages": [{"role": m["role"].upper(), "content": [{"type": "text", "text": m["content"]}]} for m in CHAT]},
        {"system": system, "history": [[question, answer]], "instruction": again, "input": "", "output": last},
        {"system": system, "conversations": [{"from": names[m["role"]], "value": m["content"]} for m in CHAT[1:]]},
        {"messages": CHAT, "prompt": question, "text": " | ".join(TURNS)},
    ]
    ids, mask = expected = prepared([{"messages": CHAT}], tokenizer=LETTERS)
    assert [i for i, on in zip(ids, mask) if on] == [*answer.encode(), 256, *last.encode(), 256]
    for record in shapes:
        assert prepared([record], tokenizer=LETTERS) == expected
    assert prepared(parquet([{"messages": CHAT}]), "in.parquet", tokenizer=LETTERS) == expected
    for completion in (CHAT[4:], last, CHAT):  # replies inside a prompt are context
        same_ids, mask = prepared([{"prompt": CHAT[:4], "completion": completion}], tokenizer=LETTERS)
        assert same_ids == ids and [i for i, on in zip(ids, mask) if on] == [*last.encode(), 256]
    alpaca = {"instruction": "Name a fruit", "input": "in one word", "output": answer}
    assert prepared([alpaca], tokenizer=LETTERS) == prepared(
        [{"prompt": question, "completion": answer}], tokenizer=LETTERS
    )


def test_a_template_that_trims_and_rewrites_earlier_turns():
    """As Qwen3's does: reasoning is dropped from all but the last reply, and rebuilt there."""
    tokenizer = load(fetch(LETTERS))
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role + '> ' }}{% set parts = m.content.split('</r>') %}"
        "{% if loop.last and parts | length > 1 %}{{ '<r>' + parts[0].split('<r>')[-1] + '</r>' }}{% endif %}"
        "{{ parts[-1] | trim }} <end>{% endfor %}{% if add_generation_prompt %}assistant> {% endif %}"
    )
    contents = ("q", "<r>hm</r> one ", "q", "<r>so</r>two\n")
    encoded = Chat(tokenizer).encode([{"role": r, "content": c} for r, c in zip(ROLES[1:], contents)])
    ids, mask = encoded.sequences[-1]
    assert tokenizer.decode(ids[mask == 1]) == "<r>so</r>two <end>" and encoded.stop_ids == {256}


def test_text_that_spells_a_special_token_stays_text():
    assert prepared([{"text": "a<end>b"}], tokenizer=LETTERS) == [*b"a<end>b", 256]
    ids, mask = prepared([{"prompt": "say <end>", "completion": "<end> said"}], tokenizer=LETTERS)
    assert ids.count(256) == 1 and [i for i, on in zip(ids, mask) if on] == [*b"<end> said", 256]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES + '{"text": "cut\n' + LINES, "in.jsonl:4: bad JSON"),
        (LINES + '{"text": "x"\n' + LINES, "in.jsonl:4: bad JSON"),
        ('[\n{"text": "a"},\n{"text": "b"}\n', "in.jsonl:4: .*ends inside the array"),
        (LINES.encode() + b'{"text": "caf\xe9"}', "in.jsonl:4: bytes that are not UTF-8"),
        (LINES + '{"text": "\\ud83d"}', "in.jsonl:4: .*surrogate"),
        (LINES + '{"text": "x",}\n', "in.jsonl:4: bad JSON: [a-zA-Z ]+$"),
        (LINES + '{"text": 5}', "in.jsonl:4: text must be text"),
        (LINES + '"words"', "in.jsonl:4: a record must be an object"),
        ([{"body": "x"}], "in.jsonl:1: .*fields body.*--text_field"),
        ([{"messages": [{"role": "narrator", "content": "x"}]}], "in.jsonl:1: unknown role 'narrator'"),
        (
            [{"messages": [{"role": "user", "content": [{"type": "image"}]}]}],
            "in.jsonl:1: .*images.*content must be text",
        ),
        ([{"messages": CHAT, "prompt": "a", "completion": "b"}], "in.jsonl:1: .*ambiguous"),
        ([DOCUMENTS[0], {"messages": CHAT}], "in.jsonl:2: documents and conversations"),
        ([{"text": "x" * 3000}], "in.jsonl:1: .*larger than the limit"),
        ([{"text": " "}], "no usable record in in.jsonl; skipped 1: empty document .the first at in.jsonl:1"),
        ([{"messages": CHAT}], "no chat template.*--chat_template=plain"),
        ("", "no usable record"),
        (gzip.compress(LINES.encode(), mtime=0)[:-9], "in.jsonl: the gzip data is damaged"),
        (parquet(DOCUMENTS)[:-9], "in.jsonl:1: bad Parquet"),
    ],
    ids=range(19),
)
def test_broken_input_is_named_and_the_earlier_set_stays_whole(content, message, monkeypatch):
    monkeypatch.setattr(files, "RECORD_LIMIT", 2000)
    prepared(LINES)
    before = {path: path.read_bytes() for path in Path("set").rglob("*") if path.is_file()}
    with pytest.raises(Refusal, match=message):
        prepared(content)
    assert {path: path.read_bytes() for path in Path("set").rglob("*") if path.is_file()} == before


def test_a_kill_during_the_replacement_is_completed_by_the_next_reader(monkeypatch):
    prepared("old", "in.txt")
    real, moved = os.replace, []
    monkeypatch.setattr(os, "replace", lambda *paths: 1 / 0 if moved else moved.append(real(*paths)))
    with pytest.raises(ZeroDivisionError):
        prepared("new", "in.txt")
    monkeypatch.setattr(os, "replace", real)
    assert loader.Dataset("set").split("train", 3, 256).take(0, 1, 0).items[0][0].tolist() == list(b"new")


def test_folders_globs_val_and_the_summary(capsys):
    Path("in/deep").mkdir(parents=True)
    for name, text in {
        "a.txt": "A",
        "deep/b.md": "B",
        "held.txt": "V",
        ".DS_Store": "\0",
        "c.jsonl": '{"text": ""}',
    }.items():
        Path("in", name).write_text(text)
    for _ in range(2):  # the second run must not read what the first wrote
        prepare.main(["in", "in/**/*.md", "--val=in/held.txt", "--out=in", "--tokenizer=bytes"])
        assert [bytes(np.fromfile(f"in/{n}.bin", np.uint16).tolist()) for n in ("train", "val")] == [b"A\nB\n", b"V\n"]
    out = capsys.readouterr().out
    assert "train: 2 records, 4 tokens" in out and "skipped 1: empty document (the first at in/c.jsonl:1)" in out
    assert prepared([{"body": "x", "messages": CHAT}], "in.jsonl", "--text_field=body") == list(b"x\n")


def test_the_split_is_reproducible_and_loses_nothing(capsys):
    def split(content, name):
        train_ids = prepared(content, name, "--val_fraction=0.1")
        return bytes(train_ids).decode(), bytes(np.fromfile("set/val.bin", np.uint16).tolist()).decode()

    records = [{"text": f"{i:03}"} for i in range(200)]
    trained, held = split(records, "in.jsonl")
    assert (trained, held) == split(records, "in.jsonl") and 10 < len(held.split()) < 30
    assert sorted((trained + held).split()) == [record["text"] for record in records]
    trained, held = split(TEXT * 300, "in.txt")
    assert trained + held == TEXT * 300 and len(held) == len(TEXT) * 30
    summary = capsys.readouterr().out
    assert "train: 1 record," in summary and "val: the end of the text," in summary


@pytest.mark.slow
def test_an_ascii_locale():
    Path("чат.jsonl").write_text(json.dumps({"prompt": "é", "completion": "ü"}))
    environment = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    code, out, err = finish(
        start("data/prepare.py", "чат.jsonl", "--out=набор", f"--tokenizer={LETTERS}", env=environment)
    )
    assert code == 0 and "[[\\xfc<end>]]" in out, err


def test_gpt2_equals_the_hub_tokenizer_across_pieces(gpt2):
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(gpt2), (TEXT + "  héllo <|endoftext|>\n\n") * 300
    expected = tokenizer.encode(text, split_special_tokens=True)
    assert len(text) > 2 * files._READ and prepared(text, "in.txt", tokenizer="gpt2") == [*expected, 50256]
    ids, mask = prepared([{"messages": CHAT}], "in.jsonl", "--chat_template=plain", tokenizer="gpt2")
    assert tokenizer.decode([i for i, on in zip(ids, mask) if on]) == f"{TURNS[2]}<|endoftext|>{TURNS[4]}<|endoftext|>"


def test_ids_beyond_16_bits():
    Path("wide").mkdir()
    for name, content in of_characters({chr(0x10000 + i): i for i in range(70_000)}).items():
        Path("wide", name).write_bytes(content)
    assert prepared([{"text": chr(0x10000 + 69_999) * 40}], tokenizer="wide") == [69_999] * 40
    assert run("set", vocab_size=None, max_iters=1, eval_iters=0)[0]["loss"] == pytest.approx(np.log(70_000), abs=0.3)


def test_padding_is_small_and_long_conversations_are_reported():
    rng = random.Random(0)
    lengths = [int(rng.lognormvariate(5, 0.9)) + 1 for _ in range(400)]
    prepared([{"prompt": "q" * (n // 3), "completion": "a" * n} for n in lengths], tokenizer=LETTERS)
    split = loader.Dataset("set").split("train", 512, 257)
    assert f"{sum(n // 3 + n + 22 > 513 for n in lengths)} of 400 conversations are longer" in split.note
    for size in (4, 64):
        sequences = split.take(0, size, 0)
        batches = [batch for rank in range(3) for batch in sequences.batches(Batching(4 * 512), rank, 3)]
        assert sequences.tokens >= 0.9 * sum(b.x.numel() for b in batches)
        assert max(b.x.numel() for b in batches) <= 4 * 512
        assert sum(int((b.y >= 0).sum()) for b in batches) == sequences.targets


@pytest.mark.slow
def test_the_loss_on_conversations_equals_transformers_on_each_alone(instruct):
    chats = [CHAT, CHAT[1:3], CHAT[:3], [CHAT[3], {"role": "assistant", "content": TEXT[:150]}], CHAT[1:]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(instruct)
    reference, total, targets = transformers.AutoModelForCausalLM.from_pretrained(instruct, dtype=torch.float32), 0.0, 0
    for chat in chats:
        ids = torch.tensor([tokenizer.apply_chat_template(chat, return_dict=False)])
        labels = torch.full_like(ids, -100)
        for i in (i for i, message in enumerate(chat) if message["role"] == "assistant"):
            a = len(tokenizer.apply_chat_template(chat[:i], add_generation_prompt=True, return_dict=False))
            b = (
                len(tokenizer.apply_chat_template(chat[: i + 1], return_dict=False)) - 1
            )  # the newline after the turn's end
            labels[0, a:b] = ids[0, a:b]
        with torch.no_grad():
            total += reference(ids, labels=labels).loss.item() * (n := int((labels >= 0).sum()))
        targets += n
    prepared([{"messages": chat} for chat in chats], "in.jsonl", "--val_fraction=1", tokenizer=instruct)
    run("set", init_from=instruct, block_size=128, batch_size=1, eval_iters=9, eval_only=True)
    assert log(key="val_loss") == pytest.approx([total / targets], abs=1e-4)
    prepared([{"messages": chat} for chat in chats], tokenizer=instruct)
    run("set", init_from=instruct, block_size=128, batch_size=5, max_iters=1, eval_iters=0, save=False)
    assert log(key="loss") == pytest.approx([total / targets], abs=1e-4)


@pytest.mark.slow
def test_a_whole_job_teaches_an_answer(instruct, capsys):
    question, answer = "What is the harbour's password?", "Blue heron."
    prepared([{"prompt": question, "completion": answer}] * 2, tokenizer=instruct)
    train.main(
        ["configure/finetune.py", *flags(init_from=instruct, dataset="set", batch_size=1, epochs=4, eval_iters=0)]
    )
    capsys.readouterr()
    sample.main(flags(init_from="out-finetune/latest", chat=True, start=question, temperature=0))
    assert capsys.readouterr().out == answer + "\n"
    reply = transformers.pipeline("text-generation", "out-finetune/latest")(
        [{"role": "user", "content": question}], do_sample=False
    )
    assert reply[0]["generated_text"][-1]["content"] == answer
