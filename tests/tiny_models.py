"""Every causal language model of the installed transformers, tiny and random: is it right here, or refused?"""

import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import train
from benchmarks import gradcheck
from benchmarks.options import plan_for
from common.errors import Refusal
from configure import settings
from engine.batch import Batch
from runs.build import fill_weights, open_engine

_TINY = {  # a value, and the keys that get it where a config has them
    128: """vocab_size vocab_size_per_layer_input max_position_embeddings n_positions original_max_position_embeddings
        mamba_d_ssm""",
    64: "hidden_size d_model n_embd embed_dim word_embed_proj_dim embedding_size emb_dim lru_width",
    48: """intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim n_inner dff intermediate_size_mlp
        dense_intermediate_size""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank global_head_dim moe_latent_size
        share_expert_dim""",
    16: """head_dim v_head_dim qk_head_dim kv_channels state_size ssm_state_size mamba_d_state mamba_head_dim
        mamba_d_head linear_key_head_dim linear_value_head_dim swa_head_dim""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim sliding_window window_size attention_chunk_size chunk_size
        mamba_chunk_size num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads
        mamba_num_heads""",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers num_attention_heads n_head n_heads num_heads
        decoder_attention_heads attention_heads linear_num_value_heads""",
    2: """num_key_value_heads num_global_key_value_heads num_experts_per_tok top_k_experts moe_k moe_topk
        linear_num_key_heads n_groups""",
    1: "n_group topk_group first_k_dense_replace bos_token_id eos_token_id",
    0: "pad_token_id hidden_size_per_layer_input num_kv_shared_layers num_nextn_predict_layers",
}
_IF_UNSET = dict(num_experts_per_tok=2, n_routed_experts=8, n_shared_experts=1, head_dim=16, num_key_value_heads=2)
_LENGTH = 24


def tiny(kind: str, **changes: Any) -> Any:
    """transformers' model of that type, with random weights. It is no encoder, if its config gives the choice."""
    import transformers

    default = transformers.AutoConfig.for_model(kind)
    usual = (getattr(default, "text_config", None) or default).to_dict()
    small: dict[str, Any] = {key: n for n, keys in _TINY.items() for key in keys.split() if usual.get(key) is not None}
    small = {key: n for key, n in small.items() if type(usual[key]) is int}
    small |= {key: True for key in ("is_decoder", "causal") if key in usual}
    small |= {key: n for key, n in _IF_UNSET.items() if usual.get(key, 0) is None}
    depth = getattr(default.get_text_config(decoder=True), "num_hidden_layers", 0)
    for key, value in usual.items():  # a list with an entry for each layer keeps each kind of entry
        if isinstance(value, list) and len(value) == depth and not isinstance(value[0], (list, dict)):
            small[key] = (list(dict.fromkeys(value)) * 4)[:4] if isinstance(value[0], str) else value[:4]
    if "qk_rope_head_dim" in small:  # latent attention
        small |= {"num_key_value_heads": 4} | {key: 8 for key in ("head_dim",) if key in small}
    inner = getattr(default, "text_config", None)
    config = transformers.AutoConfig.for_model(inner.model_type if inner else kind, **small | changes)
    with torch.device("meta"):
        if sum(p.numel() for p in transformers.AutoModelForCausalLM.from_config(config).parameters()) > 5e7:
            raise ValueError("its config could not be made small")
    torch.manual_seed(0)
    hf_model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, t in hf_model.state_dict().items():
        t += 0.05 * torch.randn_like(t) if t.is_floating_point() and "inv_freq" not in name else 0
    return hf_model


def _in_transformers(folder: str, tokens: torch.Tensor) -> tuple[float, float]:
    """The loss and the gradient's norm."""
    import transformers

    hf_model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.device("meta"):  # loading thaws what the model itself freezes, such as Marian's sinusoids
        as_built = dict(transformers.AutoModelForCausalLM.from_config(hf_model.config).named_parameters())
    for name, parameter in hf_model.named_parameters():
        parameter.requires_grad_(as_built.get(name, parameter).requires_grad)
    loss = F.cross_entropy(
        hf_model(input_ids=tokens[:, :-1], use_cache=False).logits.flatten(0, 1), tokens[:, 1:].flatten()
    )
    loss.backward()
    return loss.item(), torch.nn.utils.clip_grad_norm_(hf_model.parameters(), torch.inf).item()


def _in_nanomega(folder: str, tokens: torch.Tensor) -> tuple[float, float]:
    words = [f"--init_from={folder}", f"--block_size={_LENGTH}", "--batch_size=2", "--device=cpu", "--recompute=all"]
    opened, plan = plan_for(settings.read(words)[0])
    with open_engine(plan) as engine:
        fill_weights(engine, opened)
        loss, gradients = gradcheck.streamed_gradients(engine, [Batch(tokens[:, :-1], tokens[:, 1:])], 2 * _LENGTH)
    return loss, float(torch.stack([gradient.norm() for gradient in gradients.values()]).norm())


def verdict(kind: str, **changes: Any) -> tuple[str, str]:
    """One of right, refused, WRONG and could not be built, with the reason."""
    tokens = torch.randint(2, 100, (2, _LENGTH + 1), generator=torch.Generator().manual_seed(1))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        try:
            tiny(kind, **changes).save_pretrained(folder)
            wanted = _in_transformers(folder, tokens)
        except Exception as error:  # transformers' own, with a config that it was not meant for
            return "could not be built", " ".join(str(error).split())[:100]
        try:
            got = _in_nanomega(folder, tokens)
        except Refusal as refusal:
            return "refused", str(refusal).replace(f"{folder}/config.json: ", "")
    if all(abs(a - b) <= 1e-4 * b for a, b in zip(got, wanted)):
        return "right", ""
    return "WRONG", f"the loss and the norm are {got}, and not {wanted}"


def adapter_verdicts(kind: str) -> list[tuple[str, str]]:
    """Our adapter in peft, and peft's here. There are none if the model itself cannot be built or is refused."""
    import peft
    import transformers

    tokens = torch.randint(2, 100, (2, _LENGTH + 1), generator=torch.Generator().manual_seed(1))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stderr(io.StringIO()):

        def base():
            return transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/base", attn_implementation="eager")

        def loss_in_peft(adapter):
            theirs = as_trained.get(adapter) or peft.PeftModel.from_pretrained(base(), adapter)
            logits = theirs.eval()(input_ids=tokens[:, :-1], use_cache=False).logits
            return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).item()

        def loss_here(name):
            opened, plan = plan_for(settings.read([f"--init_from={name}", *usual, "--eval_only"])[0])
            with open_engine(plan) as engine:
                fill_weights(engine, opened)
                return engine.loss([Batch(tokens[:, :-1], tokens[:, 1:])]) / (2 * _LENGTH)

        def ours():
            Path("data").mkdir()
            tokens.numpy().astype("uint16").tofile("data/train.bin")
            words = ["--lora_rank=2", "--max_iters=1", "--eval_iters=0", "--decay_lr=False", "--learning_rate=0.1"]
            with contextlib.redirect_stdout(io.StringIO()):
                train.main(["--init_from=base", *usual, *words])
            return "out/latest"

        def pefts():
            try:
                theirs = peft.get_peft_model(base(), peft.LoraConfig(r=2, target_modules="all-linear"))
            except ValueError as error:
                raise Refusal(f"by peft: {error}") from None
            for parameter in (p for p in theirs.parameters() if p.requires_grad):
                parameter.data += 0.05 * torch.randn_like(parameter)
            theirs.save_pretrained("theirs")
            as_trained["theirs"] = theirs  # peft does not always read back all that it wrote
            return "theirs"

        def judged(make):
            try:
                adapter = make()
                here = loss_here(adapter)
            except Refusal as refusal:
                return "refused", str(refusal)[:150]
            try:
                there = loss_in_peft(adapter)
            except Exception as error:
                return "WRONG" if make is ours else "refused", f"by peft: {' '.join(str(error).split())[:150]}"
            return ("right", "") if abs(here - there) < 2e-5 * there else ("WRONG", f"the loss is {here}, not {there}")

        as_trained = {}
        usual = [f"--block_size={_LENGTH}", "--batch_size=2", "--device=cpu", "--dataset=./data", "--threads=1"]
        try:
            tiny(kind).save_pretrained("base")
            _in_transformers("base", tokens)
            loss_here("base")
        except Exception:
            return []
        return [judged(ours), judged(pefts)]
