"""All that a record holds is trained on, counted in the summary, or the reason for a refusal."""

import datetime
import itertools
import json
import random
import re
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
from helpers import run
from test_chat import PUBLISHED, TOOLS, random_conversation, tokenizer_for, trained_texts, turn
from test_prepare import prepared
from test_pretrained import edit_config
from test_zoo import make

import sample
from common.errors import Refusal
from data import loader, records
from data.chat import Chat
from data.tokenizer import fetch, load

ASK, DONE = turn("user", "When?"), turn("assistant", "Soon.")
CALL = {"name": "tide", "arguments": {"quay": "Sligo"}}
CALLING, RESULT = turn("assistant", None, tool_calls=[CALL]), turn("tool", "noon")
PARTS = (  # takes reasoning as a part, and ids of nine characters
    "{% for m in messages %}[TURN]{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '[MUSE]' + p.thinking + '[/MUSE]' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}"
    "{% for c in m.tool_calls or [] %}{{ raise_exception('bad id') if c.id | length != 9 }}{{ c.function | tojson }}"
    "{% endfor %}</s>{% endfor %}{{ '[TURN]' if add_generation_prompt }}"
)


@pytest.fixture
def prepare_with(capsys):
    """Returns all the sequences as text with the trained parts in [[ ]], and the summary's lines of counts."""

    def prepare_with(style, content, *words, name="in.jsonl"):
        tokenizer = tokenizer_for(PARTS if style == "parts" else (PUBLISHED / f"{style}.jinja").read_text())
        tokenizer.save_pretrained("styled")
        ids, mask = prepared(content, name, *words, tokenizer="styled")
        runs = itertools.groupby(zip(ids, mask), key=lambda pair: pair[1])
        text = "".join(("[[{}]]" if on else "{}").format(tokenizer.decode([i for i, _ in run])) for on, run in runs)
        return text, capsys.readouterr().out.partition("the first conversation")[0]

    return prepare_with


def chat(*messages, **more):
    return [{"messages": list(messages), **more}]


def part(kind, **fields):
    return {"type": kind, **fields}


THOUGHT = turn("assistant", "Soon.", reasoning="Hm.")
LOOP = [ASK, CALLING | {"reasoning": "Hm."}, RESULT, DONE]
SAME = {  # a clean conversation, and other ways to write it
    "Anthropic's": (
        LOOP,
        [
            ASK,
            turn(
                "assistant",
                [
                    part("thinking", thinking="Hm.", signature="x"),
                    part("tool_use", id="t", name="tide", input=CALL["arguments"]),
                ],
            ),
            turn("user", [part("tool_result", tool_use_id="t", content=[part("text", text="noon")])]),
            DONE,
        ],
    ),
    "OpenAI's items": (
        LOOP,
        [
            turn("user", [part("input_text", text="When?")]),
            part("reasoning", summary=[part("summary_text", text="Hm.")]),
            part("function_call", call_id="c", name="tide", arguments=json.dumps(CALL["arguments"])),
            part("function_call_output", call_id="c", output="noon"),
            turn("assistant", [part("output_text", text="Soon.", annotations=[])]),
        ],
    ),
    "roles": (
        LOOP,
        [ASK, turn("tool_call", f"<think>Hm.</think>{json.dumps(CALL)}"), turn("environment", "noon"), DONE],
    ),
    "args": ([ASK, CALLING], [ASK, turn("assistant", "", tool_calls=[{"name": "tide", "args": CALL["arguments"]}])]),
    "a call as a part": ([ASK, CALLING], [ASK, turn("assistant", [part("tool_call", value=json.dumps(CALL))])]),
    "channels": ([ASK, THOUGHT], [ASK, turn("assistant", "Hm.", channel="analysis"), DONE | {"channel": "final"}]),
    "only the closing tag": ([ASK, THOUGHT], [ASK, turn("assistant", "Hm.\n</think>\n\nSoon.")]),
    "a switch": ([ASK, THOUGHT], [ASK, turn("assistant", "<think>Hm.</think>Soon.", reasoning="on")]),
    "NaN for nothing": ([ASK, CALLING], [ASK, CALLING | {"content": float("nan")}]),
    "a role for calls": ([ASK, CALLING], [ASK, turn("tool_call", "", tool_calls=[CALL | {"status": "done"}])]),
    "an encrypted thought": ([ASK, DONE], [ASK, part("reasoning", summary=[], encrypted_content="x"), DONE]),
    "a number": ([ASK, turn("assistant", "12")], [ASK, turn("assistant", 12)]),
    "results out of order": (
        [ASK, turn("assistant", "", tool_calls=[CALL, CALL]), RESULT, turn("tool", "dusk"), DONE],
        [
            ASK,
            turn("assistant", "", tool_calls=[CALL | {"id": "a"}, CALL | {"id": "b"}]),
            turn("tool", "dusk", tool_call_id="b"),
            RESULT | {"tool_call_id": "a"},
            DONE,
        ],
    ),
}


@pytest.mark.parametrize("case", SAME)
def test_other_spellings_give_the_clean_result(case, prepare_with):
    clean, other = (prepare_with("qwen3", chat(*messages))[0] for messages in SAME[case])
    assert other == clean and "[[" in clean


SCHEMA = TOOLS[0]["function"]["parameters"]
BARE = [{"name": "tide", "description": "d", "parameters": {"quay": {"type": "str"}}}]


@pytest.mark.parametrize(
    ("style", "content", "in_the_text", "in_the_summary"),
    [
        ("qwen3", [dict(input=[ASK], output="Soon.", reasoning="off")], "[[Soon.", "records: reasoning"),
        ("qwen3", chat(ASK, turn("assistant", ""), ASK, DONE), "assistant\n<|im_end|>", "an empty reply"),
        ("qwen3", [dict(prompt="", completion="A"), *chat(ASK, DONE)], "[[Soon.", "skipped 1: no prompt"),
        ("qwen3", chat(ASK, turn("assistant", "x.split('</think>')")), "[[x.split('</think>')", "taken for text"),
        ("qwen3", [dict(query="When?", answers=json.dumps([CALL]), tools=TOOLS)], "[[<tool_call>", "nothing was"),
        (
            "qwen3",
            chat(ASK, turn("assistant", "", tool_calls=[dict(name="f", arguments={"a": None})])),
            "",
            "null argument",
        ),
        (
            "qwen3",
            chat(ASK, turn("assistant", "", tool_calls=[dict(name="f", arguments={"</s>": 1})])),
            "",
            "spell a special",
        ),
        ("qwen3", chat(ASK, DONE, id=1, weight=1, split="train", loss=0.4), "[[Soon.", "records: loss"),
        ("qwen3", chat(ASK, DONE, pii_masked=True, weight_kg=0), "[[Soon.", "records: pii_masked"),
        ("qwen3", chat(ASK, turn("assistant", "It is </think>\nthere.")), "[[It is </think>", "taken for text"),
        ("qwen3", chat(ASK, THOUGHT, chat_template_kwargs={"enable_thinking": False}), "[[<think>\nHm.", "thinking on"),
        ("smollm2", chat(ASK, THOUGHT), "[[<think>\nHm.", "has no place"),
        ("parts", chat(ASK, THOUGHT), "[[[MUSE]Hm.[/MUSE]Soon.", "nothing was"),
        ("parts", chat(ASK, turn("assistant", "", tool_calls=[CALL | {"id": "x" * 30}])), "Sligo", "are replaced"),
        ("gptoss", chat(ASK, CALLING, turn("tool", {"at": "noon"}), DONE), '{"at": "noon"}', "today's date"),
        ("gptoss", chat(ASK, DONE, tools=[dict(name="f", description="d", input_schema=SCHEMA)]), "quay: string", ""),
        ("gptoss", chat(ASK, DONE, chat_template_kwargs={"reasoning_effort": "high"}), "Reasoning: high", ""),
    ],
    ids=lambda value: re.sub(r"\W+", " ", value) if isinstance(value, str) else "",
)
def test_it_is_right_or_counted(style, content, in_the_text, in_the_summary, prepare_with):
    text, summary = prepare_with(style, content)
    assert in_the_text in text and in_the_summary in summary


def nested(depth):
    return [nested(depth - 1)] if depth else 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (chat(ASK, turn("assistant", [part("text", text="A", train=False)])), "a part's train looks like a loss flag"),
        (chat(ASK, DONE | {"loss_mask": [0, 1]}), "loss_mask looks like a loss flag"),
        (chat(ASK, turn("assistant", [part("tool_result", content="x"), part("text", text="A")])), "goes on after"),
        (chat(ASK, DONE, weight=0), "weight looks like a loss flag"),
        (chat(ASK, DONE | {"toolCalls": [CALL]}), "toolcalls looks like a tool call"),
        (chat(ASK, turn("assistant", "", tool_calls=[{"name": "tide", "quay": "Sligo"}])), "no arguments, as quay"),
        ([dict(prompt="When?", text="Soon.")], "prompt beside its text"),
        ([dict(text="Soon.", dialog=[ASK, DONE])], "dialog beside its text"),
        (chat(ASK, DONE, meta=nested(70)), "nested more than 64 deep"),
        (chat(ASK, turn("assistant", "", tool_calls=json.dumps(nested(70)))), "nested more than 64 deep"),
    ],
    ids=range(10),
)
def test_what_is_unread_and_would_change_the_training_is_refused(content, message, prepare_with):
    with pytest.raises(Refusal, match=f"in.jsonl:1: .*{message}"):
        prepare_with("qwen3", content)


def test_a_stray_quotation_mark_in_a_tsv_is_named(prepare_with):
    with pytest.raises(Refusal, match="in.tsv:2: a quotation mark"):
        prepare_with("qwen3", 'prompt\tcompletion\nA\t"so\nB\tC\nD\t3"\n', name="in.tsv")
    assert "one\ntwo" in prepare_with("qwen3", 'prompt\tcompletion\nA\t"one\ntwo"\n', name="in.tsv")[0]


def test_arrows_json_columns_are_decoded(prepare_with):
    as_json = pyarrow.array([[json.dumps(message) for message in LOOP]]).cast(pyarrow.list_(pyarrow.json_()))
    pyarrow.parquet.write_table(pyarrow.table({"messages": as_json}), "table")
    assert prepare_with("qwen3", Path("table").read_bytes())[0] == prepare_with("qwen3", chat(*LOOP))[0]


def test_the_converter_in_a_refusal_fails_until_it_is_filled_in(prepare_with):
    record = {"frage": "When?", "antwort": "Soon."}
    with pytest.raises(Refusal, match="(?s)--convert=FILE.py.*its keys are 'frage', 'antwort'") as refusal:
        prepare_with("qwen3", [record])
    skeleton = str(refusal.value).partition(":\n")[2]
    Path("mine.py").write_text(skeleton)
    with pytest.raises(Refusal, match="FILL_IN"):
        prepare_with("qwen3", [record], "--convert=mine.py")
    Path("mine.py").write_text(
        skeleton.replace("FILL_IN", "record['frage']", 1).replace("FILL_IN", "record['antwort']")
    )
    assert prepare_with("qwen3", [record], "--convert=mine.py")[0] == prepare_with("qwen3", chat(ASK, DONE))[0]


def test_a_converter_may_skip_and_its_faults_are_named(prepare_with):
    Path("mine.py").write_text(
        "def convert(r):\n    return [None, {'prompt': r['q'], 'completion': 'A'}, r][int(r['n'])]\n"
    )
    assert "skipped 1: the converter" in prepare_with("qwen3", "q;n\nQ;0\nQ;1\n", "--convert=mine.py", name="in.csv")[1]
    before = Path("set/train.bin").read_bytes()
    for n, message in (
        (2, "in what mine.py returned, a record has"),
        (3, "the converter failed at mine.py:2: IndexError"),
    ):
        with pytest.raises(Refusal, match=f"in.jsonl:2: {message}"):
            prepare_with("qwen3", [dict(q="Q", n=1), dict(q="Q", n=n)], "--convert=mine.py")
    assert Path("set/train.bin").read_bytes() == before


@pytest.mark.parametrize("style", ["mistral_medium_3_5", "qwen3_5_think", "gptoss"])
def test_a_tool_loop_with_reasoning_is_trained_after_the_prompt_of_inference(style):
    tokenizer, field = (
        tokenizer_for((PUBLISHED / f"{style}.jinja").read_text()),
        "thinking" if "oss" in style else "reasoning_content",
    )
    call = {"id": "123456789", "type": "function", "function": CALL}
    history = [
        ASK,
        turn("assistant", "", tool_calls=[call], **{field: "Hm."}),
        RESULT | {"tool_call_id": call["id"]},
        DONE | {field: "So."},
    ]
    sequences = Chat(tokenizer).encode(records.recognise({"messages": history}, {}), TOOLS).sequences
    switch = {"reasoning_effort": "high"} if "mistral" in style else {}
    for i, (prompt, text) in zip((1, 3), trained_texts(tokenizer, sequences), strict=True):
        assert prompt == tokenizer.apply_chat_template(
            history[:i], TOOLS, add_generation_prompt=True, return_dict=False, **switch
        )
        assert history[i][field] in text and ("[THINK]" in text) == ("mistral" in style)


@pytest.mark.parametrize("style", ["qwen3", "gptoss", "glm4moe"])
@pytest.mark.parametrize("turns", [3, 20])
def test_one_row_has_every_reply_as_it_was_generated(style, turns, prepare_with):
    record = chat(*random_conversation(random.Random(turns), turns, True, True), tools=TOOLS)
    split, summary = prepare_with(style, record)
    tokens = loader.Dataset("set").split("train", 10**6, 999).lengths + 1
    text, _ = prepare_with(style, record, "--one_row")
    (length,) = loader.Dataset("set").split("train", 10**6, 999).lengths + 1
    assert re.findall(r"(?s)\[\[(.*?)\]\]", text) == re.findall(r"(?s)\[\[(.*?)\]\]", split)
    words = re.findall(r"w\d+x", text)
    assert len(words) == len({*words}) and {*words} == {*re.findall(r"w\d+x", split)}
    assert f"cost {tokens.sum() - length:,} more tokens" in summary
    assert style != "qwen3" or text.count("<|im_start|>") == text.count("<|im_end|>") + text.endswith("assistant\n")


def test_the_day_and_other_variables_can_be_fixed_and_sampling_takes_them(prepare_with):
    fixed = '--template_args={"today": "2020-02-29", "reasoning_effort": "low"}'
    text, summary = prepare_with("gptoss", chat(ASK, DONE), fixed)
    assert "2020-02-29" in text and "Reasoning: low" in text and "warning" not in summary
    tokenizer = load(fetch("styled"))
    prompt = sample._prompt(sample.Options(chat=True, start="When?", template_args=fixed.partition("=")[2]), tokenizer)
    assert text.startswith(tokenizer.decode(prompt) + "[[")
    assert str(datetime.date.today()) in prepare_with("gptoss", chat(ASK, DONE))[0]
    with pytest.raises(Refusal, match="--template_args must be JSON"):
        prepare_with("gptoss", chat(ASK, DONE), "--template_args=high")


def test_faults_of_tokenizers_and_configs(tokens, capsys):
    Path("tekken").mkdir()
    Path("tekken/tekken.json").write_text("{}")
    with pytest.raises(Refusal, match="its tekken.json is not read"):
        fetch("tekken")

    make("ministral3")
    rope = json.loads(Path("source/config.json").read_text())["rope_parameters"]
    edit_config(rope_parameters=rope | {"attn_factor": 0.9})
    tokenizer = tokenizer_for("")
    tokenizer.save_pretrained("source")
    tokenizer.add_tokens(["<ebb>"])
    tokenizer.save_pretrained("more")
    prepared([{"text": "the <ebb> " * 9}], tokenizer="more")
    usual = dict(init_from="source", lora_rank=2, max_iters=1, eval_iters=0)
    with pytest.raises(Refusal, match="the token <ebb>.*rows are frozen.*--lora_modules_to_save=lm_head,embed_tokens"):
        run("set", **usual)
    run("set", **usual, lora_modules_to_save="lm_head,embed_tokens")
    assert "attn_factor is ignored" in capsys.readouterr().err


def test_an_old_mistral_tokenizer_splits_as_the_model_was_trained_to():
    words = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "Te", *(f"w{i}" for i in range(100_000))]
    table = tokenizers.Tokenizer(tokenizers.models.BPE({word: i for i, word in enumerate(words)}, [("T", "e")]))
    steps = tokenizers.pre_tokenizers
    table.pre_tokenizer = steps.Sequence(
        [steps.Split(tokenizers.Regex(r"'T|\w+|."), "isolated"), steps.ByteLevel(False, use_regex=False)]
    )
    Path("old").mkdir()
    table.save("old/tokenizer.json")
    Path("old/tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    Path("old/config.json").write_text('{"model_type": "mistral", "transformers_version": "4.44.0"}')
    assert words.index("Te") in prepared([{"text": "'Te"}], tokenizer="old")
    assert words.index("Te") not in table.encode("'Te").ids
