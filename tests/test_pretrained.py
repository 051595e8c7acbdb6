"""Published models, against transformers."""

import json
import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from helpers import TEXT, assert_near, finish, flags, log, run, start
from safetensors.torch import load_file, save_file

import sample
import train
from benchmarks.options import plan_for
from common import hub
from common.errors import Refusal
from configure.settings import Settings, complete
from data import loader, prepare
from engine.batch import Batch, Batching
from runs.build import fill_weights, open_engine

LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, rope_theta=500.0)
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=64, rope_theta=500.0)
FAMILIES = {
    "llama 2": ("llama", dict(num_key_value_heads=4, pad_token_id=32)),
    "llama 3.1": (
        "llama",
        dict(rope_parameters=LLAMA3 | {"original_max_position_embeddings": 48}, tie_word_embeddings=True),
    ),
    "llama with biases": ("llama", dict(attention_bias=True, mlp_bias=True)),
    "mistral": ("mistral", dict(sliding_window=16)),
    "qwen2": ("qwen2", dict(tie_word_embeddings=True, rope_parameters=dict(rope_type="default", rope_theta=1e6))),
    "qwen3": ("qwen3", dict(head_dim=16)),
    "mistral with a window": ("mistral", dict(sliding_window=5, rope_parameters=dict(rope_type="linear", factor=3.0))),
    "qwen2 with a window": ("qwen2", dict(use_sliding_window=True, sliding_window=4, max_window_layers=1)),
    "qwen3 with yarn": ("qwen3", dict(head_dim=16, rope_parameters=YARN, max_position_embeddings=256)),
    "llama with yarn": (
        "llama",
        dict(rope_parameters=YARN | dict(mscale=1.0, mscale_all_dim=0.5, beta_fast=4, truncate=False)),
    ),
}


def make(name="llama 2", dtype=torch.float32, shard="1GB"):
    family, more = FAMILIES[name]
    sizes = dict(vocab_size=256, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes | dict(num_key_value_heads=2) | more)
    theirs = transformers.AutoModelForCausalLM.from_config(config)
    for p in theirs.parameters():
        p.data += 0.1 * torch.randn_like(p)
    theirs.to(dtype).save_pretrained("source", max_shard_size=shard)
    return reopen("source")


def reopen(folder):
    theirs, notes = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(notes.values()), notes
    return theirs


def our_logits(folder, x):
    block_size = max(Settings.block_size, x.size(1))
    settings = Settings(init_from=str(folder), block_size=block_size, eval_only=True, device="cpu")
    folder, plan = plan_for(complete(settings))
    with open_engine(plan, threads=1) as engine:
        fill_weights(engine, folder)
        w, (batch,) = engine.forward([Batch(x, x)], engine.units)
        return folder.model.logits(w, batch.x)


def assert_same_logits(folder, theirs, atol=5e-6):
    x = torch.randint(256, (2, 16), generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(our_logits(folder, x), theirs(x).logits, rtol=0, atol=atol)


def edit_config(**changes):
    path = Path("source/config.json")
    path.write_text(json.dumps({k: v for k, v in (json.loads(path.read_text()) | changes).items() if v is not ...}))


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_and_ten_steps_equal_transformers(name, tokens):
    theirs = make(name)
    assert_same_logits("source", theirs)
    run(tokens, init_from="source", max_iters=10, decay_lr=False, learning_rate=1e-3, gradient_accumulation_steps=2)
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in theirs.parameters()]
    optimizer, split = torch.optim.AdamW(groups, 1e-3, (0.9, 0.95)), loader.Dataset(str(tokens)).split("train", 16, 256)
    for i, (ours, our_norm) in enumerate(zip(log(key="loss"), log(key="grad_norm"))):
        (batch,) = split.take(4 * i, 4, Settings.seed).batches(Batching(10**6))
        loss = torch.nn.functional.cross_entropy(theirs(batch.x).logits.flatten(0, 1), batch.y.flatten())
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        optimizer.step()
        assert (ours, our_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-5) and norm > 1
    ours = dict(reopen("out/latest").named_parameters())
    for key, p in theirs.named_parameters():
        # Softmax all but ignores a key's bias, so that gradient is mostly rounding, which Adam scales up to a step.
        assert_near({key: ours[key]}, {key: p}, 1e-3 if key.endswith("k_proj.bias") else 1e-5)
    assert_same_logits("out/latest", reopen("out/latest"))
    assert "rope_parameters" not in hub.read_json(Path("out/latest/config.json"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sharded_half_precision_with_a_4x_config(dtype):
    theirs = make("llama 3.1", dtype, shard="8KB")
    rope = json.loads(Path("source/config.json").read_text())["rope_parameters"]
    edit_config(rope_parameters=..., rope_theta=rope.pop("rope_theta"), rope_scaling=rope, head_dim=...)
    assert len(list(Path("source").glob("*.safetensors"))) > 2
    assert_same_logits("source", theirs)


@pytest.mark.parametrize("more", [{}, dict(qkv_bias=True, tie_embeddings=True), dict(qk_norm=True, qkv_bias=True)])
def test_a_model_trained_from_scratch_opens_in_transformers(more, capsys):
    Path("a.txt").write_text(TEXT + "é")
    prepare.main(["a.txt", "--out=bytes", "--tokenizer=bytes"])
    run("bytes", n_kv_head=1, **more)
    run("bytes", n_kv_head=1, max_iters=7, **more)
    assert_same_logits("out/latest", theirs := reopen("out/latest"))
    capsys.readouterr()
    sample.main(flags(start="The é", temperature=0, max_new_tokens=9, device="cpu"))
    greedy = theirs.generate(torch.tensor([list("The é".encode())]), max_new_tokens=9, do_sample=False)[0]
    assert capsys.readouterr().out == bytes(greedy.tolist()).decode(errors="replace") + "\n"
    if not more:
        assert transformers.AutoTokenizer.from_pretrained("out/latest").encode("é \n") == list("é \n".encode())


def test_sampling_options(tokens, capsys):
    def text(**options):
        capsys.readouterr()
        sample.main(flags(start="The", max_new_tokens=20, device="cpu", tokenizer="bytes") + flags(**options))
        return capsys.readouterr().out.removesuffix("\n")

    run(tokens, max_iters=60, lr_decay_iters=60, learning_rate=0.02, eval_iters=0)
    greedy = text(temperature=0)
    assert text(top_k=1) == text(temperature=1e-9) == greedy and text() == text() != text(seed=1)
    assert len(set(text(num_samples=3, temperature=2).split("\n---------------\n"))) == 3
    assert text(temperature=0, stop=greedy[8:10]) == "The" + greedy[3:].partition(greedy[8:10])[0]
    with pytest.raises(Refusal, match="no tokenizer"):
        sample.main([])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(model_type="no_such_family"), "no_such_family"),
        (dict(architectures=["LlamaForSequenceClassification"]), "SequenceClassification"),
        (dict(hidden_act="gelu"), "activation 'gelu'"),
        (dict(rope_parameters=dict(rope_type="longrope")), "rotary type 'longrope'"),
        (dict(rope_scaling=dict(type="dynamic"), rope_parameters=...), "rotary type 'dynamic'"),
        (dict(rope_parameters=YARN | dict(short_factor=[1.0])), "rotary parameter short_factor"),
        (dict(partial_rotary_factor=0.5), "partial_rotary_factor"),
        (dict(quantization_config={"bits": 4}), "quantised"),
        (dict(hidden_size=...), "hidden_size"),
        (dict(intermediate_size=40), r"mlp.*has the shape"),
        (dict(num_hidden_layers=3), "missing the tensor model.layers.2"),
        (dict(num_hidden_layers=1), "extra tensor, model.layers.1"),
        (dict(tie_word_embeddings=True), "lm_head.weight differs"),
        (dict(num_hidden_layers=10**3, intermediate_size=10**7), "does not fit"),
    ],
)
def test_a_config_that_does_not_match_is_refused(changes, message, tokens):
    make()
    edit_config(**changes)
    with pytest.raises(Refusal, match=message):
        run(tokens, init_from="source")


@pytest.mark.parametrize("fault", ["truncated", "malformed", "non-finite", "I8", "pickled", "not valid JSON"])
def test_broken_weights_are_refused(fault, tokens):
    make()
    weights = load_file(path := Path("source/model.safetensors"))
    if fault == "non-finite":
        weights["model.norm.weight"][3] = math.nan
    if fault == "I8":
        weights["lm_head.weight"] = weights["lm_head.weight"].char()
    save_file(weights, "changed")
    content = Path("changed").read_bytes()
    path.write_bytes({"truncated": content[:-9], "malformed": b"<html>" * 9}.get(fault, content))
    if fault == "pickled":
        path.rename("source/pytorch_model.bin")
    if fault == "not valid JSON":
        Path("source/config.json").write_text("{")
    with pytest.raises(Refusal, match=fault):
        run(tokens, init_from="source")


def test_a_stored_tied_head_and_old_rotary_tables_are_no_fault():
    theirs, weights = make("qwen2"), load_file("source/model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
    save_file(weights, "changed")
    Path("changed").replace("source/model.safetensors")
    assert_same_logits("source", theirs)


def test_gated_and_unknown_names_and_the_plan_before_any_weights(tokens, monkeypatch):
    from huggingface_hub import errors

    make()
    asked = []

    def download(name, file, revision):
        asked.append(file)
        if name == "a/gated":
            raise errors.GatedRepoError.__new__(errors.GatedRepoError)
        if name == "a/unknown":
            raise errors.LocalEntryNotFoundError("404")
        if revision == "v9":
            raise errors.RevisionNotFoundError.__new__(errors.RevisionNotFoundError)
        return f"source/{file}"

    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: os.listdir("source"))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    for name, message in (
        ("a/gated", "a/gated is gated"),
        ("a/unknown", "a/unknown is no folder"),
        ("a/large@v9", "a/large has no revision v9"),
        ("a/large", "not fit"),
    ):
        with pytest.raises(Refusal, match=message):
            run(tokens, init_from=name, host_memory_gb=0.1)
    assert not any(name.endswith(".safetensors") for name in asked)


def test_the_config_and_the_weights_come_from_one_commit(tokens, monkeypatch):
    theirs, commits = make(), ["first", "second"]

    def download(name, file, revision):
        (folder := Path(revision or commits.pop(0))).mkdir(exist_ok=True)  # main moves on after every look at it
        return shutil.copy(Path("source", file), folder)

    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: os.listdir("source"))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert_same_logits("a/model", theirs)
    assert Path("first/model.safetensors").exists() and not Path("second").exists()
    run(tokens, init_from="a/model@refs-7", lora_rank=2, max_iters=1)
    config = json.loads(Path("out/latest/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("a/model", "refs-7")


@pytest.mark.slow
def test_a_cached_model_opens_with_no_network_and_without_its_side_files(tokens):
    make()
    cached = Path("cache/models--a--model")
    shutil.copytree("source", cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("0" * 40)
    env = os.environ | {"HF_HUB_CACHE": "cache", "HF_HUB_OFFLINE": "1"}
    words = flags(init_from="a/model", dataset=tokens, block_size=16, eval_only=True)
    code, out, err = finish(start("train.py", *words, env=env))
    assert code == 0 and "validation loss" in out, err


@pytest.mark.slow
def test_the_real_smollm2(smollm, capsys):
    theirs, codec = reopen(smollm), transformers.AutoTokenizer.from_pretrained(smollm)
    Path("a.txt").write_text(TEXT)
    prepare.main(["a.txt", "--out=text", f"--tokenizer={smollm}", "--val_fraction=0.3"])
    train.main(
        ["configure/finetune.py", *flags(dataset="text", block_size=32, batch_size=2, max_iters=3, device="cpu")]
    )
    sequences = torch.from_numpy(np.fromfile("text/val.bin", np.uint16).astype(np.int64)).unfold(0, 33, 32)
    before, after = log("out-finetune", "val_loss")
    assert len(sequences) % 2 and before == pytest.approx(theirs(sequences, labels=sequences).loss.item(), abs=1e-4)
    assert after < before - 0.1
    assert_same_logits("out-finetune/latest", reopen("out-finetune/latest"), atol=5e-4)
    assert Path("out-finetune/latest/tokenizer.json").exists()

    capsys.readouterr()
    sample.main(flags(init_from=smollm, start="Gravity is", temperature=0, max_new_tokens=8, device="cpu"))
    greedy = theirs.generate(**codec("Gravity is", return_tensors="pt"), max_new_tokens=8, do_sample=False)
    assert capsys.readouterr().out == codec.decode(greedy[0]) + "\n"

    prepare.main(["a.txt", "--out=bytes", "--tokenizer=bytes"])
    with pytest.raises(Refusal, match="another tokenizer"):
        run("bytes", init_from=smollm)
