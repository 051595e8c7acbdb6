"""Conversations: what is trained on, by published chat templates and by odd ones; and what the summary admits."""

import gc
import json
import os
import pickle
import random
import re
import signal
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from helpers import ROOT, SMALL, assert_same, finish, flags, log, run, saved, start
from test_prepare import LETTERS, parquet, prepared
from test_ranks import torchrun

import sample
import train
from common.errors import Refusal
from data import loader, prepare, records, template, workers
from data.chat import Chat
from data.tokenizer import of_bytes
from engine.device import host_empty

PUBLISHED = Path(find_spec("trl").origin).parent / "chat_templates"
PATTERNS = (
    "llama3*",
    "mistral*",
    "qwen*",
    "gptoss*",
    "smollm2*",
    "deepseek_r1_distill*",
    "glm4*",
    "glm5.*",
    "nemotron_3_super*",
)
NAMES = sorted(
    {p.stem for pattern in PATTERNS for p in PUBLISHED.glob(pattern) if not re.search("training|_vl|large_4", p.stem)}
)
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tide",
            "description": "The tide at a quay.",
            "parameters": {
                "type": "object",
                "properties": {"quay": {"type": "string", "description": "Where."}},
                "required": ["quay"],
            },
        },
    }
]


def tokenizer_for(source):
    """Bytes, and whatever looks like a special token in the template."""
    table = tokenizers.Tokenizer.from_str(of_bytes()["tokenizer.json"].decode())
    table.add_special_tokens(
        ["<s>", "</s>", *sorted(set(re.findall(r"<[|｜][^|｜<>]+[|｜]>|<\|\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]", source)))]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=table, bos_token="<s>", eos_token="</s>", chat_template=source
    )


def trained_texts(tokenizer, sequences):
    """Each run of trained tokens, with all that is before it in its sequence."""
    for ids, mask in sequences:
        edges = np.flatnonzero(np.diff(mask.astype(int), prepend=0, append=0))
        yield from ((ids[:a].tolist(), tokenizer.decode(ids[a:b])) for a, b in zip(edges[::2], edges[1::2]))


def random_conversation(rng, turns, reasons, with_tools):
    words = iter(f"w{i}x" for i in range(10**6))
    messages = [{"role": "system", "content": next(words)}] * (rng.random() < 0.5)
    for _ in range(turns):
        messages.append({"role": "user", "content": next(words)})
        for calls in [True] * (with_tools and rng.random() < 0.5) + [False]:
            call = {
                "id": f"{len(messages):09}",
                "type": "function",
                "function": {"name": "tide", "arguments": {"quay": next(words)}},
            }
            reply = (
                {"role": "assistant", "content": "", "tool_calls": [call]}
                if calls
                else {"role": "assistant", "content": next(words)}
            )
            messages.append(reply | ({"reasoning": next(words)} if reasons and rng.random() < 0.6 else {}))
            messages += [{"role": "tool", "content": next(words), "tool_call_id": call["id"]}] * calls
    return messages


@pytest.mark.parametrize("name", NAMES)
def test_each_reply_is_trained_once_after_the_prompt_of_inference(name):
    source = (PUBLISHED / f"{name}.jinja").read_text()
    tokenizer, rng = tokenizer_for(source), random.Random(name)
    chat = Chat(tokenizer)
    field = next((field for field in ("reasoning_content", "thinking") if re.search(rf"[.'\"]{field}\b", source)), None)
    with_tools = "tool_calls" in source and not re.search("deepseek|mistral_v2", name)  # these take no tools' results
    for turns in (1, 2, 3, 3, 4, 19):
        messages = random_conversation(rng, turns, bool(field) or "deepseek" in name, with_tools)
        if "Conversation roles must alternate" in source and "system" not in source:
            messages = [message for message in messages if message["role"] != "system"]
        tools = TOOLS if with_tools else None
        encoded = chat.encode(messages, tools)
        places = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        for i, (prompt, text) in zip(places, trained_texts(tokenizer, encoded.sequences), strict=True):
            assert sorted(re.findall(r"w\d+x", text)) == sorted(re.findall(r"w\d+x", json.dumps(messages[i])))
            assert tokenizer.encode(text)[-1] in encoded.stop_ids and text.count("<think>") <= text.count("</think>")
            thinks = "reasoning" in messages[i]
            switches = {"reasoning_effort": "high"} if thinks and "medium" in name else {}
            history = [
                {field if key == "reasoning" else key: value for key, value in m.items() if field or key != "reasoning"}
                for m in messages[:i]
            ]
            if not field:  # R1's template cuts the inline reasoning of earlier turns, and leaves the line ends after it
                history = [
                    h | {"content": "\n\n" * ("reasoning" in m) + h["content"]} for h, m in zip(history, messages)
                ]
            assert prompt == tokenizer.apply_chat_template(
                history, tools, add_generation_prompt=True, return_dict=False, enable_thinking=thinks, **switches
            )
            assert (tokenizer.decode(prompt[-12:]) + text).rpartition("<think>")[2].count("</think>") <= 1
        assert not any("reply" in warning or "reasoning" in warning for warning in encoded.warnings)


def test_a_glm_reply_ends_with_the_next_roles_token():
    tokenizer = tokenizer_for((PUBLISHED / "glm4moe.jinja").read_text())
    encoded = Chat(tokenizer).encode(random_conversation(random.Random(1), 3, False, True), TOOLS)
    texts = [text for _, text in trained_texts(tokenizer, encoded.sequences)]
    assert all(text.endswith("<|observation|>" if "tide" in text else "<|user|>") for text in texts)
    assert sorted(tokenizer.convert_ids_to_tokens(list(encoded.stop_ids))) == ["<|observation|>", "<|user|>"]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def odd(reply="m.content", other="m.content", opens=""):
    body = "{{ m.role + ':' }}{% if m.role == 'assistant' %}{{ REPLY }}{% else %}{{ OTHER }}{% endif %}</s>"
    body = body.replace("REPLY", reply).replace("OTHER", other)
    return (
        "{% for m in messages %}"
        + body
        + "{% endfor %}{% if add_generation_prompt %}assistant:"
        + opens
        + "{% endif %}"
    )


ASK, PLAIN, THOUGHT = turn("user", "Q"), turn("assistant", "<b>A"), turn("assistant", "<think>R</think>A")
CUT = "m.content.split('</think>')[-1]"
LATE = "'' if m.role == 'system' else (messages[0].content + '/' if loop.last else '') + m.content"


@pytest.mark.parametrize(
    ("source", "messages", "expected"),
    [
        (odd(other=LATE), [turn("system", "S"), ASK, PLAIN], [("system:</s>user:S/Q</s>assistant:", "<b>A</s>")]),
        (odd("'[final]' + m.content"), [ASK, PLAIN], [("user:Q</s>assistant:", "[final]<b>A</s>")]),
        (odd("m.content + ' '"), [ASK, PLAIN], [("user:Q</s>assistant:", "<b>A </s>")]),
        (odd(CUT), [ASK, THOUGHT], [("user:Q</s>assistant:", "<think>R</think>A</s>")]),
        (odd(opens="<think>"), [ASK, PLAIN], [("user:Q</s>assistant:<think>", "</think><b>A</s>")]),
        (odd(CUT, opens="<think>\n"), [ASK, THOUGHT], [("user:Q</s>assistant:<think>\n", "R</think>A</s>")]),
        (
            odd(),
            [ASK, turn("assistant", "A", reasoning="R")],
            [("user:Q</s>assistant:", "<think>\nR\n</think>\n\nA</s>")],
        ),
        (odd("m.thinking ~ '|' ~ m.content"), [ASK, THOUGHT], [("user:Q</s>assistant:", "R|A</s>")]),
        (
            odd(),
            [ASK, PLAIN | {"train": False}, ASK, PLAIN],
            [("user:Q</s>assistant:<b>A</s>user:Q</s>assistant:", "<b>A</s>")],
        ),
        (
            odd(f"m.content if loop.last else {CUT}", opens="<think>"),
            [ASK, THOUGHT, ASK, THOUGHT],
            [
                ("user:Q</s>assistant:<think>", "R</think>A</s>"),
                ("user:Q</s>assistant:A</s>user:Q</s>assistant:<think>", "R</think>A</s>"),
            ],
        ),
    ],
    ids=range(10),
)
def test_odd_templates(source, messages, expected):
    tokenizer = tokenizer_for(source)
    assert [
        (tokenizer.decode(prompt), text)
        for prompt, text in trained_texts(tokenizer, Chat(tokenizer).encode(messages).sequences)
    ] == expected


@pytest.mark.parametrize("other", ["m.content", "loop.index ~ m.content"], ids=["plain", "counts its turns"])
def test_a_long_conversation_is_one_sequence_and_takes_linear_work(other, monkeypatch):
    rendered, real, turns = [], template.Template.render, 1000 if other == "m.content" else 30
    monkeypatch.setattr(
        template.Template, "render", lambda self, ms, *a, **k: rendered.append(len(ms)) or real(self, ms, *a, **k)
    )
    tokenizer, messages = tokenizer_for(odd(other=other)), [ASK, PLAIN] * turns
    ((ids, mask),) = Chat(tokenizer).encode(messages).sequences
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template(messages, tokenize=False) and mask.sum() == 5 * turns
    assert turns < 1000 or sum(rendered) < 20 * turns


CALL = {"name": "tide", "arguments": {"quay": "Sligo"}}
USE = [ASK, turn("assistant", None, tool_calls=[{"function": CALL}]), turn("tool", "high"), turn("assistant", "High.")]


def test_tool_use_in_every_form_gives_the_same_sequences():
    as_text = CALL | {"arguments": json.dumps(CALL["arguments"])}
    share = [("human", "Q"), ("function_call", json.dumps(CALL)), ("observation", "high"), ("gpt", "High.")]
    forms = [
        {"messages": USE, "tools": TOOLS},
        {
            "messages": [ASK, turn("assistant", None, function_call=as_text), turn("function", "high"), USE[3]],
            "functions": [TOOLS[0]["function"]],
        },
        {
            "conversations": [{"from": role, "value": value} for role, value in share],
            "tools": json.dumps([TOOLS[0]["function"]]),
        },
    ]
    results = [prepared([form], "in.jsonl", "--chat_template=plain", tokenizer=LETTERS) for form in forms]
    other = {
        "messages": [ASK, turn("assistant", "", tool_calls=[{"function": {"name": "x", "arguments": {"day": 1}}}])]
    }
    ids, mask = prepared(
        parquet([forms[0] | {"messages": [turn("user", "Q", tool_calls=None), *USE[1:]]}, other]),
        "in.parquet",
        "--chat_template=plain",
        tokenizer=LETTERS,
    )
    assert results[0] == results[1] == results[2] == (ids[: len(results[0][0])], mask[: len(results[0][0])])
    ids, mask = results[0]
    assert (
        bytes(i for i, on in zip(ids, mask) if on and i < 256).decode()
        == f"<tool_call>{json.dumps(CALL)}</tool_call>High."
    )
    assert b"The tide at a quay" in bytes(i for i in ids if i < 256)


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"system_prompt": "S", "instruction": "Q", "context": "C", "response": "A"}, ""),
        ({"System": "S", "Question": "Q\nC", "Answer": "A"}, ""),
        ({"lead": "S", "frage": "Q\nC", "antwort": "A"}, "--rename=lead:system,Frage:prompt,antwort:completion"),
        (
            {
                "messages": [
                    turn("system", [{"type": "text", "value": "S"}]),
                    turn("user", "Q\nC"),
                    turn("assistant", "A", weight=1),
                ]
            },
            "",
        ),
        (
            {"system": "S", "prompt": "Q\nC", "chosen": "A", "rejected": "B"},
            "--rename=chosen:completion --ignore=rejected",
        ),
        (
            {"system": "S", "conversations": [turn("user", "Q\nC")], "chosen": turn("gpt", "A"), "rejected": "B"},
            "--rename=chosen:completion --ignore=rejected",
        ),
        ({"system": "S", "prompt": "Q\nC", "completion": "A", "label": True}, "--rename=label:train"),
    ],
    ids=range(7),
)
def test_common_shapes(record, words):
    expected = prepared(
        [{"messages": [turn("system", "S"), turn("user", "Q\nC"), turn("assistant", "A")]}], tokenizer=LETTERS
    )
    bad = [record | {"label": False, "completion": "B"}] * ("label" in record)
    assert prepared([record, *bad], "in.jsonl", *words.split(), tokenizer=LETTERS) == expected


@pytest.mark.parametrize("flag", [{"weight": 0}, {"loss": False}, {"train": "false"}, {"masked": True}], ids=str)
def test_a_reply_that_is_marked_is_context_only(flag):
    assert records.recognise({"messages": [ASK, PLAIN | flag, ASK, PLAIN]}, {}) == [
        ASK,
        PLAIN | {"train": False},
        ASK,
        PLAIN,
    ]


def test_the_summary_names_all_that_was_left_out(capsys):
    Path("odd.jinja").write_text(odd(other="'' if m.role == 'system' else m.content").replace("</s>", "<end>"))
    record = {
        "id": 7,
        "empty": "",
        "messages": [ASK | {"name": "n"}, turn("assistant", "<end>")],
    }
    prepared([record] * 2, "in.jsonl", "--chat_template=odd.jinja", tokenizer=LETTERS)
    out = capsys.readouterr().out
    for line in (
        "records: id",
        "records: a message's name",
        "records spell a special",
    ):
        assert f" 2 of the {line}" in out
    assert "empty" not in out and prepared(
        [{"text": "a<end>b<end>"}], "in.jsonl", "--special_tokens", tokenizer=LETTERS
    ) == [97, 256, 98, 256]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "in.jsonl",
            [{"prompt": "Q", "chosen": "A", "rejected": "B"}],
            "1: this is preference data.*--rename=chosen:completion",
        ),
        ("in.jsonl", [{"messages": [ASK, PLAIN], "label": False}], "1: this is preference data.*--rename=label:train"),
        ("in.jsonl", [{"messages": [ASK, PLAIN | {"weight": 0.5}]}], "1: weight is 0.5"),
        ("in.jsonl", [{"question": "Q", "answer": "7", "solution": "3 + 4"}], "1: the record is ambiguous"),
        ("in.jsonl", [{"messages": USE}], "1: the chat template cannot write tool calls"),
        ("in.csv", "prompt,completion\nQ,A\nQ,A, and more\n", "3: the row has more cells"),
        ("in.csv", 'prompt,completion\nQ,"A\nQ,A\n', "2: bad table"),
        ("in.csv", "Q,A\n", "1: the table has no header"),
        ("in.csv", "prompt,completion,Prompt\nQ,A,Q\n", "1: two columns have the same name"),
    ],
    ids=range(9),
)
def test_what_would_train_the_wrong_thing_is_refused(name, content, message):
    with pytest.raises(Refusal, match=f"{name}:{message}"):
        prepared(content, name, tokenizer=LETTERS)


@pytest.mark.parametrize(
    ("content", "text"), [('id, text\n1, "a, b"\n', "a, b"), ("id, text\n1, a\n", "a"), ("id,text\n1,  a\n", "  a")]
)
def test_a_space_after_the_separator_is_layout_only_if_the_header_has_it(content, text):
    assert prepared(content, "in.csv", tokenizer=LETTERS) == prepared([{"text": text}], tokenizer=LETTERS)


def test_a_folder_from_the_hub(capsys):
    Path("hub/data").mkdir(parents=True)
    for name, content in {
        "README.md": b"---\ncard",
        "cover.png": b"\0",
        "data/train-0.parquet": parquet([{"text": "a"}]),
        "data/test-0.parquet": parquet([{"text": "b"}]),
    }.items():
        Path("hub", name).write_bytes(content)
    prepare.main(["hub", "--out=set", "--tokenizer=bytes", "--val_fraction=0"])
    assert (
        np.fromfile("set/train.bin", np.uint16).tolist() == list(b"a\n")
        and capsys.readouterr().out.count("skipped 1") == 3
    )
    with pytest.raises(Refusal, match="both the input and --val"):
        prepare.main(["hub/data/test-0.parquet", "--val=hub/data/test-0.parquet", "--out=set", "--tokenizer=bytes"])


LOOPS = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
FOREVER = "{% if messages[0].content == 'slow' %}" + LOOPS + "{% endif %}"


@pytest.mark.parametrize("fault", ["killed", "MemoryError", "slow"])
def test_a_record_that_a_worker_cannot_finish_is_named(fault, monkeypatch):
    def encode(self, messages, *rest, real=Chat.encode):
        if messages[0]["content"] == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        return bytearray(2**62) if messages[0]["content"] == "MemoryError" else real(self, messages, *rest)

    monkeypatch.setattr(Chat, "encode", encode)
    monkeypatch.setattr(template, "_SECONDS", 0.3)
    Path("a.jinja").write_text(FOREVER + odd().replace("</s>", "<end>"))
    with pytest.raises(
        Refusal, match="in.jsonl:3: .*" + ("not finished" if fault == "slow" else workers.OUT_OF_MEMORY)
    ):
        prepared(
            [{"prompt": prompt, "completion": "A"} for prompt in ("Q", "Q", fault, "Q")],
            "in.jsonl",
            "--chat_template=a.jinja",
            tokenizer=LETTERS,
        )


def test_a_worker_survives_the_host_memory_that_an_earlier_run_left_as_garbage(monkeypatch):
    def encode(self, messages, *rest, real=Chat.encode):
        lists = [[i] for i in range(1_000_000)]  # they take the addresses at which the parent has its buffers
        gc.collect()
        assert lists[-1] == [999_999]
        return real(self, messages, *rest)

    conversations = [{"prompt": "Q", "completion": "A"}] * 2
    Path("a.jinja").write_text(odd().replace("</s>", "<end>"))
    clean = prepared(conversations, "in.jsonl", "--chat_template=a.jinja", tokenizer=LETTERS)
    monkeypatch.setattr(Chat, "encode", encode)
    gc.disable()  # so that the garbage is still there when the workers fork
    try:
        cycle = [host_empty(1 << 20, torch.uint8) for _ in range(256)]
        cycle.append(cycle)
        del cycle
        found = prepared(conversations, "in.jsonl", "--chat_template=a.jinja", tokenizer=LETTERS)
    finally:
        gc.enable()
    assert found == clean


@pytest.mark.slow
def test_ctrl_c_ends_a_template_that_runs_on():
    Path("a.jinja").write_text(FOREVER + odd().replace("</s>", "<end>"))
    Path("in.jsonl").write_text('{"prompt": "slow", "completion": "A"}')
    process = start("data/prepare.py", "in.jsonl", "--out=set", f"--tokenizer={LETTERS}", "--chat_template=a.jinja")
    while (
        not any(path.read_text() for path in Path(f"/proc/{process.pid}/task").glob("*/children"))
        or not Path("set/.partial").exists()
    ):
        assert process.poll() is None
        time.sleep(0.02)
    time.sleep(0.3)
    process.send_signal(signal.SIGINT)
    assert finish(process) == (130, "", "interrupted\n") and not Path("set").exists()


IDS = np.arange(4000, dtype=np.uint32) * 17 + 9


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (IDS.tobytes(), None),
        (np.array([20240801, 7, 4000] + [0] * 253, np.int32).tobytes() + IDS.tobytes(), None),
        (np.array([20240801, 7, 5000] + [0] * 253, np.int32).tobytes() + IDS.tobytes(), "llm.c shard"),
        (IDS.astype(np.int64).tobytes(), "64-bit ids"),
        (IDS.astype(np.uint16).tobytes(), "too narrow for the 70,000"),
        (b"\x93NUMPY" + IDS.tobytes(), "NumPy"),
    ],
    ids=range(6),
)
def test_token_files_of_other_tools(content, message):
    Path("train.bin").write_bytes(content)
    Path("meta.pkl").write_bytes(pickle.dumps({"vocab_size": 70000}))
    if message:
        with pytest.raises(Refusal, match=message):
            loader.Dataset(".").split("train", 3999, 70000)
    else:
        assert loader.Dataset(".").split("train", 3999, 70000).take(0, 1, 0).items[0][0].tolist() == IDS[:-1].tolist()


def test_a_tokenizer_under_the_wrong_class_keeps_its_white_space_and_one_template():
    Path("model").mkdir()
    Path("model/tokenizer.json").write_bytes(Path(LETTERS, "tokenizer.json").read_bytes())
    Path("model/tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizerFast", "chat_template": "old"}')
    assert (
        bytes(prepared("one two\n  three", "in.txt", "--chat_template=plain", tokenizer="model")[:15])
        == b"one two\n  three"
    )
    assert '"old"' not in Path("set/tokenizer/tokenizer_config.json").read_text()


def spread_of_lengths(n=300):
    rng = random.Random(0)
    records = [{"prompt": f"{i}?", "completion": "a" * int(rng.lognormvariate(3.5, 0.9) + 1)} for i in range(n)]
    prepared(records, tokenizer=LETTERS)
    return loader.Dataset("set").split("train", 512, 257)


def test_step_tokens_fills_steps_and_an_epoch_is_each_conversation_once(capsys):
    split, usual = spread_of_lengths(), dict(vocab_size=257, block_size=512, eval_iters=0, n_layer=1)
    run("set", "rows", **usual, max_iters=0)
    assert "steps are mostly empty" in capsys.readouterr().out
    run("set", **usual, step_tokens=2048, epochs=1)
    tokens = log(key="tokens")
    assert max(tokens) <= 2048 and np.mean(tokens[:-1]) > 0.9 * 2048 and sum(tokens) == split.lengths.sum()
    assert "mostly empty" not in capsys.readouterr().out


@pytest.mark.slow
def test_step_tokens_resumes_exactly_and_on_any_ranks():
    usual = dict(vocab_size=257, block_size=96, step_tokens=300, eval_iters=0)
    chats = ROOT / "tests/stored/format1/data"
    whole = run(chats, "whole", **usual)
    run(chats, **usual, max_iters=2)
    assert run(chats, **usual) == whole
    assert_same(saved("out/latest"), saved("whole/latest"))
    torchrun(2, **usual, out_dir="ranks", max_iters=3)
    for found, expected in zip(run(chats, "ranks", **usual), whole, strict=True):
        assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_a_small_model_that_is_taught_a_tool_call_makes_it(capsys):
    tools = [{"name": "tide"}]
    thought = [turn("user", "Why?"), turn("assistant", "Moon.", reasoning="Pull.")]
    Path("a.jinja").write_text((PUBLISHED / "qwen3.jinja").read_text().replace("<|im_end|>", "<end>"))
    Path("tools.json").write_text(json.dumps(tools))
    data = [
        {"messages": USE[:2], "tools": tools},
        {"messages": thought},
        {"messages": [thought[0], turn("assistant", "Moon!")]},
    ]
    prepared(data, "in.jsonl", "--chat_template=a.jinja", tokenizer=LETTERS)
    sizes = dict(vocab_size=257, n_embd=48, block_size=640, batch_size=3, max_iters=150, lr_decay_iters=150)
    train.main(flags(**SMALL | sizes | dict(eval_iters=0, learning_rate=0.01), dataset="set"))

    def reply(*words):
        capsys.readouterr()
        sample.main(["--chat", "--temperature=0", *words])
        return capsys.readouterr().out.strip()

    assert (
        reply("--start=Q", "--tools=tools.json", "--thinking=False") == f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"
    )
    assert reply("--start=Why?", "--thinking=True") == "<think>\nPull.\n</think>\n\nMoon."
    assert reply("--start=Why?", "--thinking=False") == "Moon!"


@pytest.mark.parametrize("adapters", [False, True])
@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_base_model_learns_to_stop(adapters, smollm, instruct, capsys):
    prepare.main(
        [str(ROOT / "data/example.jsonl"), "--out=chats", f"--tokenizer={smollm}", f"--chat_template={instruct}"]
    )
    words = ["configure/finetune.py", *flags(dataset="chats", eval_iters=0, threads=2)]
    if adapters:
        words += flags(lora_rank=8, learning_rate=3e-4)
        with pytest.raises(Refusal, match="could not learn to stop.*--lora_modules_to_save=embed_tokens"):
            train.main(words)
        words.append("--lora_modules_to_save=embed_tokens")
    else:
        train.main([*words, f"--init_from={instruct}", "--max_iters=1", "--batch_size=1", "--save=False"])
        assert "never trained" not in "".join(capsys.readouterr())
    train.main(words)
    assert "<|im_end|>, which ends each reply; it starts as a copy of <|endoftext|>" in capsys.readouterr().out
    sample.main(flags(out_dir="out-finetune", chat=True, start="What is nanomega?", num_samples=6, max_new_tokens=60))
    replies = capsys.readouterr().out.split("\n---------------\n")
    assert sum(len(reply) < 150 and "assistant" not in reply for reply in replies) >= 5, replies
