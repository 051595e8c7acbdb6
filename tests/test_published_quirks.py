"""Published models load as transformers loads them, however their files are spelt."""

import json
from pathlib import Path

import pytest
import tiny_models
import torch
import transformers
from helpers import run
from test_adapters import X
from test_carried import VISION, rewrite
from test_carried import reopen as reopen_with_vision
from test_pretrained import edit_config, our_logits
from test_zoo import CHATS, SIZES, make, quantise, reopen, stored

from common.errors import Refusal

RUN = dict(init_from="source", block_size=96, eval_iters=0, max_iters=2)


def test_a_routers_bias_that_is_a_frozen_parameter_keeps_its_bits():
    theirs = tiny_models.tiny("ernie4_5_moe", vocab_size=264, moe_layer_end_index=3)
    name = "model.layers.1.mlp.gate.moe_statics.e_score_correction_bias"
    theirs.state_dict()[name].copy_(1 + torch.arange(8.0) / 2048)
    theirs.save_pretrained("source")
    run(CHATS, **RUN, dtype="bfloat16")
    assert reopen("out/latest").state_dict()[name].equal(theirs.state_dict()[name])


@pytest.mark.parametrize(
    ("config", "scales"),
    [
        (dict(fmt="float8_e4m3fn", weight_block_size=[12, 8]), "weight_scale_inv"),
        ({}, "weight_scale_inv"),
        (dict(weight_block_size=[128, 128]), "scale"),
        (dict(weight_block_size=[12, 8]), "qscale_weight"),
    ],
)
def test_fp8_goes_by_the_tensors(config, scales):
    make("qwen3_moe", hidden_size=48, head_dim=12, moe_intermediate_size=24)
    quantise("fp8")
    rewrite({name.replace("weight_scale_inv", scales): t for name, t in stored("source").items()})
    edit_config(quantization_config={"quant_method": "fp8", **config})
    losses = [run(CHATS, f"out-{name}", **RUN | dict(init_from=name), lora_rank=2) for name in ("source", "plain")]
    assert losses[0] == losses[1]
    torch.testing.assert_close(our_logits("source", X), reopen("plain")(X).logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize("tied", [False, True])
def test_the_text_model_of_qwen3_vl_trains_and_its_checkpoint_is_not_quantised(tied):
    rope = dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 1, 1], mrope_interleaved=True)
    parts = dict(
        text_config=SIZES | dict(rope_parameters=rope), vision_config=VISION | dict(deepstack_visual_indexes=[0])
    )
    config = transformers.AutoConfig.for_model("qwen3_vl", **parts, tie_word_embeddings=tied)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained("source")
    text = json.loads(Path("source/config.json").read_text())["text_config"]
    edit_config(text_config=text | dict(quantization_config={"quant_method": "fp8"}))
    run(CHATS, **RUN, learning_rate=0.01)
    assert "quantization_config" not in Path("out/latest/config.json").read_text()
    theirs = reopen_with_vision("out/latest")
    torch.testing.assert_close(our_logits("out/latest", X), theirs(input_ids=X).logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "name", "refused"),
    [
        ("glm4_moe", "model.layers.0.self_attn.o_proj.bias", True),
        ("glm4_moe", "model.layers.4.eh_proj.weight", False),
        ("gpt2", "transformer.h.0.attn.bias", False),
    ],
)
def test_a_tensor_that_its_layer_does_not_take_is_refused(kind, name, refused):
    tiny_models.tiny(kind, vocab_size=264).save_pretrained("source")
    rewrite(stored("source") | {name: torch.ones(64)})
    if refused:
        with pytest.raises(Refusal, match=f"{name}, which its layer has no use for"):
            run(CHATS, **RUN)
        Path("source/nanomega.json").write_text('{"files": [], "links": []}')  # a checkpoint of ours still opens
    run(CHATS, **RUN)
    assert name in stored("out/latest")
