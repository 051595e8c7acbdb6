"""prepare.py trains on the text that a file holds, drops nothing that a reply depends on, and splits by content."""

import csv
import io
import json
import random
import re
import shlex
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from test_chat import TOOLS, turn
from test_prepare import LETTERS, parquet, prepared
from test_records import ASK, BARE, CALL, CALLING, DONE, RESULT, THOUGHT, chat, part, prepare_with  # noqa: F401
from test_the_job import write

from common.errors import Refusal
from data import files, prepare

# ruff: noqa: F811  (the fixture prepare_with is imported)

OTHER = turn("assistant", "Late.")
TRAINED = r"(?s)\[\[(.*?)\]\]"
WRAPPED = "<|im_start|>user\nWhen?<|im_end|>\n<|im_start|>assistant\n"


def as_table(records, printed=json.dumps):
    writer = csv.DictWriter(text := io.StringIO(), list(dict.fromkeys(key for record in records for key in record)))
    writer.writeheader()
    for record in records:
        writer.writerow({key: printed(v) if isinstance(v, (list, dict)) else v for key, v in record.items()})
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "clean"),
    [
        (
            "in.jsonl",
            chat(ASK, turn("assistant", [part("reasoning", value="Hm."), part("text", value="Soon.")])),
            THOUGHT,
        ),
        ("in.jsonl", chat(ASK, turn("assistant", "<think>\nHm.\n</think>\n"), DONE), THOUGHT),
        ("in.jsonl", [dict(prompt="When?", completion=0)], turn("assistant", "0")),
        ("in.jsonl", [dict(prompt="When?", completion=json.dumps([DONE]))], turn("assistant", json.dumps([DONE]))),
        ("in.csv", as_table([dict(prompt=[ASK], completion=[DONE])], repr), DONE),
        ("in.txt", chat(ASK, DONE), DONE),
        ("in.jsonl", chat(ASK, DONE, id="a7", source="a book", tags=["sea"], checked=True, asked="When?"), DONE),
    ],
    ids=range(7),
)
def test_it_is_read_as_what_it_is(name, content, clean, prepare_with):
    assert prepare_with("qwen3", content, name=name)[0] == prepare_with("qwen3", chat(ASK, clean))[0]


@pytest.mark.parametrize(
    ("style", "content", "message"),
    [
        ("qwen3", [dict(question="Which?", passage="At two.", choices=[1, 2], answer="B")], "--ignore=passage,choices"),
        ("qwen3", chat(ASK, DONE, source="The tide turns at two. " * 20), "--ignore=source"),
        ("qwen3", chat(ASK | {"documents": ["At two."]}, DONE), "--ignore=documents"),
        ("qwen3", chat(ASK, DONE, prompt="Be brief."), "--ignore=prompt"),
        ("qwen3", chat(ASK, turn("assistant", [part("text", text="A", train=False)])), "--ignore=train"),
        ("qwen3", chat(ASK, DONE | {"learn": False}, ASK, DONE), "--rename=learn:train"),
        ("qwen3", [dict(prompt="When?", chosen="A", rejected="B")], "--rename=chosen:completion --ignore=rejected"),
        ("qwen3", [dict(text="Soon.", question="When?")], "--rename=text:completion"),
        ("qwen3", [dict(prompt="When?", answer="A", solution="B")], "--ignore=solution"),
        ("qwen3", [dict(prompt=WRAPPED, completion="Soon.")], "--special_tokens=False"),
        ("qwen3", [dict(prompt="What are <|im_start|> and <|im_end|> for?", completion="A")], "--special_tokens=True"),
        ("smollm2", chat(ASK, DONE, tools=TOOLS), "--ignore=tools,functions"),
        ("gptoss", chat(ASK, DONE, tools=BARE), "--ignore=tools,functions"),
        ("gptoss", chat(turn("system", "Kind."), turn("developer", "French."), ASK, DONE), "--chat_template=plain"),
        (
            "qwen3",
            [dict(text="When?", role="prompter", replies=[dict(text="Soon.", role="assistant")])],
            "replies beside",
        ),
        ("qwen3", [dict(prompt="When?", completion=["Soon.", "Late."])], "must be one text"),
        ("qwen3", [dict(prompt="When?", completion={"at": "two"})], "must be text"),
        ("qwen3", chat(ASK, DONE, OTHER), "two replies follow each other"),
        ("qwen3", chat(ASK, DONE, chat_template_kwargs={"facts": ["At two."]}), "does not read the variable"),
        ("qwen3", chat(ASK, CALLING, turn("tool", "<tool_response>x</tool_response>"), DONE), "adds again"),
        ("gptoss", chat(ASK, CALLING | dict(content="Wait.", reasoning="Hm.")), "template refuses"),
    ],
    ids=range(21),
)
def test_it_is_refused_and_the_flags_that_are_advised_work(style, content, message, prepare_with):
    with pytest.raises(Refusal, match=f"in.jsonl:1: .*{message}"):
        prepare_with(style, content)
    if message.startswith("--"):
        assert "[[" in prepare_with(style, content, *shlex.split(message))[0]


def test_formatted_text_gets_its_real_tokens_or_stays_a_quotation(prepare_with):
    prepare_with("qwen3", chat(ASK, DONE))
    records = [{"text": f"{WRAPPED}Soon.<|im_end|>"}]
    with pytest.raises(Refusal, match="in.jsonl:1: the text looks formatted"):
        prepared(records, tokenizer="styled")
    real, quoted = (prepared(records, "in.jsonl", f"--special_tokens={it}", tokenizer="styled") for it in (True, False))
    assert len(quoted) - len(real) >= 2 * len("|im_start|>" + "|im_end|>")
    with pytest.raises(Refusal, match="turn tokens already"):
        prepare_with("qwen3", [dict(prompt="When?", chosen="A<|im_end|>", rejected="B")], "--pairs", "--special_tokens")


@pytest.mark.parametrize(
    ("record", "chosen", "rejected"),
    [
        (dict(messages=[ASK, CALLING, RESULT, DONE], rejected_response="Late."), [CALLING, RESULT, DONE], [OTHER]),
        (dict(prompt="When?", chosen=0, rejected=2), [turn("assistant", "0")], [turn("assistant", "2")]),
        (
            dict(prompt="When?", chosen="Human: hi\n\nAssistant: ho", rejected="Late."),
            [turn("assistant", "Human: hi\n\nAssistant: ho")],
            [OTHER],
        ),
    ],
    ids=range(3),
)
def test_a_pairs_sides(record, chosen, rejected, prepare_with):
    expected = prepare_with("qwen3", [*chat(ASK, *chosen), *chat(ASK, *rejected)], "--one_row")[0]
    assert prepare_with("qwen3", [record], "--pairs")[0] == expected


@pytest.mark.parametrize("style", ["qwen3", "qwen3_5_think", "glm4moe", "gptoss", "mistral_medium_3_5"])
def test_both_sides_have_one_prompt_where_only_one_reasons(style, prepare_with):
    text, _ = prepare_with(style, [dict(prompt=[ASK], chosen=[THOUGHT], rejected=[OTHER])], "--pairs")
    first, chosen, second, rejected, _ = re.split(TRAINED, text)
    assert second.endswith(first) and len(second) - len(first) < 2 and "Hm." in chosen and "Late." in rejected


def random_record(chance, pairs):
    """Returns a record, and for each marker in it, whether it must be trained, be context, or may be left out."""
    markers = {}

    def mark(kind):
        markers[marker := f"m{len(markers)}z"] = kind
        return marker

    def content(kind):
        shape = chance.choices(["text", "parts", "list", "object"], [24, 6, 1, 1])[0]
        if shape == "text":
            return mark(kind)
        return {
            "parts": lambda: [part("text", text=mark(kind)) for _ in "ab"],
            "list": lambda: [mark(kind), mark(kind)],
            "object": lambda: {"a": mark(kind)},
        }[shape]()

    def extras():
        keys = chance.choices([[], ["id"], ["tags"], ["declared"], ["passage"]], [24, 3, 3, 3, 1])[0]
        return {key: mark("context" if key == "passage" else "free") for key in keys}

    def reply(kind):
        thought = {"reasoning": mark("free" if kind == "context" else kind)} if chance.random() < 0.3 else {}
        return turn("assistant", content(kind), **thought, **extras())

    def asked():
        return turn("user", content("context"), **extras())

    record = extras() | ({"system": mark("context")} if chance.random() < 0.3 else {})
    if chance.random() < 0.4:
        sides = ["chosen", "rejected"] if pairs else [chance.choice(["completion", "answer"])]
        record |= {"prompt": content("context")} | {side: content("trained") for side in sides}
        return record | ({"context": mark("context")} if chance.random() < 0.3 else {}), markers
    history = [asked()]
    if chance.random() < 0.5:
        history += [reply("context" if pairs else "trained"), asked()]
    if not pairs:
        if chance.random() < 0.3:
            history += [turn("assistant", None, tool_calls=[CALL | {"arguments": {"quay": mark("trained")}}])]
            history += [turn("tool", mark("context"))]
        return record | {"messages": [*history, reply("trained")]}, markers
    chosen, rejected = reply("trained"), reply("trained")
    shapes = [
        dict(prompt=history, chosen=[chosen], rejected=[rejected]),
        dict(chosen=[*history, chosen], rejected=[*history, rejected]),
        dict(messages=[*history, chosen], rejected_response=[rejected]),
    ]
    return record | chance.choice(shapes), markers


@pytest.mark.parametrize("pairs", [False, True])
@pytest.mark.parametrize("name", ["in.jsonl", "in.json", "in.csv", "printed.csv", "in.parquet"])
def test_a_marker_in_any_string_is_on_its_side_of_the_mask_or_the_file_is_refused(name, pairs, prepare_with):
    chance, accepted = random.Random(f"{name}{pairs}"), 0
    for _ in range(16):
        record, markers = random_record(chance, pairs)
        try:
            writers = {"in.json": json.dumps, "in.csv": as_table, "printed.csv": lambda r: as_table(r, repr)}
            content = (writers | {"in.parquet": parquet}).get(name, list)([record])
            text, _ = prepare_with("qwen3", content, f"--pairs={pairs}", "--ignore=declared", name=name)
        except (Refusal, pyarrow.ArrowException):
            continue
        if "csv" in name and re.search(r"\{'a': |\['m\d+z', ", str(record)):  # in a cell, these are text
            continue
        accepted += 1
        trained = "".join(re.findall(TRAINED, text))
        for marker, kind in markers.items():
            assert kind == "free" or (marker in text and (marker in trained) == (kind == "trained")), (record, text)
        assert not set("{}'\"") & set(re.sub(r"(?s)<tool_call>.*?</tool_call>", "", text)), (record, text)
    assert accepted >= 5


def sides_of(inputs, *words):
    prepare.main([*inputs, "--out=set", f"--tokenizer={LETTERS}", *words])
    texts = (
        bytes(i for i in np.fromfile(f"set/{split}.bin", np.uint16).tolist() if i < 256) for split in ("train", "val")
    )
    return [set(re.findall(rb"<(\w+)>", text)) for text in texts]


@pytest.mark.parametrize("seed", range(18))
def test_no_prompt_is_on_both_sides_whatever_the_order(seed):
    chance, kind = random.Random(seed), ["documents", "chats", "pairs"][seed % 3]
    n = chance.choice([2, 5, 30, 150])
    records = []
    for i in range(n):
        prompt = f"<p{i if i < 2 else chance.randrange(n)}>"
        opening = [turn("user", "Hi"), DONE] if seed % 2 else []
        reply = turn("assistant", f"reply {chance.randrange(2)}")
        shapes = dict(documents={"text": prompt}, chats={"messages": [*opening, turn("user", prompt), reply]})
        records.append(shapes.get(kind) or dict(prompt=prompt, chosen=[reply], rejected="no"))
    words = [f"--val_fraction={chance.choice([0.05, 0.3, 0.9])}", f"--pairs={kind == 'pairs'}"]
    words += ["--weights=2,1"] * (chance.random() < 0.5)
    results = []
    for _ in range(2):
        chance.shuffle(records)
        results.append(sides_of([write("a.jsonl", records[: n // 2]), write("b.jsonl", records[n // 2 :])], *words))
    trained, held = results[0]
    assert trained and held and not trained & held and results[1] == results[0]
    assert len(trained | held) == len(set(re.findall(r"<p\d+>", str(records))))


def test_one_prompt_for_all_leaves_neither_side_empty():
    records = [dict(prompt="A joke?", completion=f"<j{i}>") for i in range(9)]
    assert list(map(len, sides_of([write("a.jsonl", records)]))) == [8, 1]


def test_the_only_document_of_a_mixture_is_not_taken_to_fill_the_validation_split():
    records = [dict(prompt=f"<p{i}>", completion="a") for i in range(9)]
    trained, held = sides_of([write("a.jsonl", records), write("b.jsonl", [{"text": "<d>"}])], "--weights=3,1")
    assert b"d" in trained and len(held) == 1


def test_records_of_val_are_left_out_of_training(capsys):
    records = [dict(prompt=f"<p{i}>", completion="a") for i in range(5)]
    trained, held = sides_of([write("a.jsonl", records)], f"--val={write('b.jsonl', records[3:])}")
    assert (len(trained), len(held), trained & held) == (
        3,
        2,
        set(),
    ) and "skipped 2: also in" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["test/data.jsonl", "gsm_test.jsonl", "eval.jsonl"])
def test_a_folders_test_split_is_not_trained_on(name):
    Path("test/in/test").mkdir(parents=True)
    write("test/in/latest.jsonl", [{"text": "<a>"}]), write(f"test/in/{name}", [{"text": "<b>"}])
    assert sides_of(["test/in"], "--val_fraction=0") == [{b"a"}, set()]
    with pytest.raises(Refusal, match="set is a prepared data set"):
        prepare.main(["set", "--out=other", "--tokenizer=bytes"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", "id,text\n1,a\n2," + "x," * 5000),
        ("in.parquet", parquet([{"text": "a"}, {"text": "b"}, {"text": "x" * 2500}])),
    ],
    ids=["csv", "parquet"],
)
def test_the_record_limit_holds_for_tables(name, content, monkeypatch):
    monkeypatch.setattr(files, "RECORD_LIMIT", 2000)
    with pytest.raises(Refusal, match=f"{name}:3: a record is larger than the limit"):
        prepared(content, name)


def test_large_rows_of_parquet_are_read_a_few_at_a_time(monkeypatch):
    sizes, real = [], pyarrow.parquet.ParquetFile.iter_batches

    def noting(*args, **options):
        for batch in real(*args, **options):
            sizes.append(len(batch))
            yield batch

    monkeypatch.setattr(pyarrow.parquet.ParquetFile, "iter_batches", noting)
    monkeypatch.setattr(files, "_PARQUET_BATCH", 3500)
    prepared(parquet([{"text": "x" * 1000}] * 100), "in.parquet")
    assert max(sizes) == 3 and sum(sizes) == 100


@pytest.mark.parametrize("times", [10, 100_000])
def test_a_template_that_writes_without_end_is_refused(times):
    Path("a.jinja").write_text(f"{{% set s = 'x' * 1000000 %}}{{% for i in range({times}) %}}{{{{ s }}}}{{% endfor %}}")
    with pytest.raises(Refusal, match="in.jsonl:1: the chat template writes"):
        prepared(chat(ASK, DONE), "in.jsonl", "--chat_template=a.jinja", tokenizer=LETTERS)
