"""Models that are published with a vision tower: the text model trains, and all else comes through unchanged."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from helpers import assert_same, run, saved
from safetensors.torch import save_file
from test_pretrained import edit_config, our_logits
from test_zoo import CHATS, FAMILIES, SIZES, quantise, stored

from common.errors import Refusal
from data import prepare

TEXT = {"qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text", "mistral3": "ministral3"}
VISION = dict(hidden_size=16, intermediate_size=16, depth=1, num_heads=2, out_hidden_size=32, num_position_embeddings=4)
PIXTRAL = dict(model_type="pixtral", hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
RUN = dict(init_from="source", block_size=96, eval_iters=0, max_iters=2)


def reopen(folder):
    theirs, notes = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not notes["missing_keys"] and all(name.startswith("mtp.") for name in notes["unexpected_keys"]), notes
    return theirs


def rewrite(weights):
    save_file(weights, "new", {"format": "pt"})
    Path("new").replace("source/model.safetensors")


def make(kind, tied=False):
    torch.manual_seed(0)
    text = SIZES | FAMILIES[TEXT[kind]] | dict(model_type=TEXT[kind], tie_word_embeddings=tied)
    vision = PIXTRAL if kind == "mistral3" else VISION
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision, tie_word_embeddings=tied)
    theirs = transformers.AutoModelForImageTextToText.from_config(config)
    for p in theirs.parameters():
        p.data += 0.1 * torch.randn_like(p)
    theirs.save_pretrained("source", save_original_format=kind == "mistral3")
    if kind != "mistral3":
        rewrite(stored("source") | {"mtp.fc.weight": torch.randn(3, 5).bfloat16(), "mtp.count": torch.tensor(7)})
    Path("source/preprocessor_config.json").write_text('{"size": 14}')
    return reopen("source")


def assert_same_logits(folder, theirs):
    x = torch.randint(12, 256, (2, 70), generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(our_logits(folder, x), theirs(input_ids=x).logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "tied"), [("qwen3_5", True), ("qwen3_5_moe", False), ("mistral3", False), ("mistral3", True)]
)
def test_the_result_opens_where_the_original_did(kind, tied):
    assert_same_logits("source", make(kind, tied))
    whole = run(CHATS, "whole", **RUN | dict(max_iters=3))
    run(CHATS, **RUN | dict(max_iters=1))
    original, config = stored("source"), json.loads(Path("source/config.json").read_text())
    Path("source/model.safetensors").rename("elsewhere")  # from here on there is only the checkpoint, soon replaced
    assert run(CHATS, **RUN | dict(max_iters=3), save_minutes=1e-9) == whole
    assert_same(saved("out/latest"), saved("whole/latest"))
    result = stored("out/latest")
    assert (
        result.keys() == original.keys()
        and json.loads(Path("out/latest/config.json").read_text()).keys() == config.keys()
    )
    for name, t in original.items():
        assert t.dtype == result[name].dtype and t.equal(result[name]) != (
            "language_model" in name or "lm_head" in name
        )
    assert Path("out/latest/preprocessor_config.json").read_text() == '{"size": 14}'
    assert_same_logits("out/latest", reopen("out/latest"))


def test_an_fp8_release_is_decoded_with_what_it_carries():
    make("mistral3")
    quantise("fp8  whole")
    run(CHATS, **RUN | dict(max_iters=0))
    assert_same(stored("out/latest"), stored("plain"))
    assert_same_logits("source", reopen("out/latest"))


def test_damage_to_what_is_carried_is_noticed():
    make("qwen3_5")
    run(CHATS, **RUN)
    (path := Path("out/latest/model-carried.safetensors")).write_bytes(path.read_bytes()[:-64] + bytes(64))
    with pytest.raises(Refusal, match="model-carried.safetensors is damaged"):
        run(CHATS, **RUN)


@pytest.mark.parametrize("kind", ["qwen3_5_moe", "mistral3"])
def test_random_init_gives_a_text_model(kind):
    make(kind)
    run(CHATS, **RUN, random_init=True)
    theirs, notes = transformers.AutoModelForCausalLM.from_pretrained("out/latest", output_loading_info=True)
    assert not any(notes.values()) and theirs.config.model_type == TEXT[kind]
    assert_same_logits("out/latest", theirs)


@pytest.mark.parametrize(
    "change",
    [
        dict(attn_output_gate=False),
        dict(layer_types=["mamba"] * 2),
        dict(linear_num_value_heads=3),
        dict(hidden_act="gelu"),
    ],
    ids=str,
)
def test_a_key_of_the_text_model_is_refused_by_name(change):
    make("qwen3_5")
    edit_config(text_config=json.loads(Path("source/config.json").read_text())["text_config"] | change)
    with pytest.raises(Refusal, match=next(iter(change))):
        run(CHATS, **RUN)


def test_an_extra_tensor_inside_the_text_model_is_not_carried_in_silence():
    make("qwen3_5")
    rewrite(stored("source") | {"model.language_model.layers.0.mlp.down_proj.bias": torch.ones(32)})
    with pytest.raises(Refusal, match="extra tensor.*down_proj.bias"):
        run(CHATS, **RUN)


REPLY = {"role": "assistant", "content": "A cat."}


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [{"role": "user", "content": "<image>What is it?"}, REPLY], "images": ["a.png"]},
        {"messages": [{"role": "user", "content": "What is it?", "images": ["a.png"]}, REPLY]},
        {"messages": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}, REPLY]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}, REPLY]},
        {"text": "A cat.", "image": {"path": "a.png"}},
    ],
)
def test_data_with_images_is_refused(record):
    Path("a.jsonl").write_text(json.dumps(record))
    with pytest.raises(Refusal, match=r"a.jsonl:1: the record has images .*\(image"):
        prepare.main(["a.jsonl", "--out=set", "--tokenizer=bytes"])
