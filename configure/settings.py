"""Every setting of a training run, with its type, range and default."""

import math
import re
from dataclasses import KW_ONLY, asdict, dataclass, replace
from typing import Any, Literal

import torch

from common import cards
from common import gpu as _gpu
from common.errors import Refusal, nearest
from common.options import option, parse, read_config
from layers.lora import Tuning
from layers.objectives import OBJECTIVES
from model import GPT
from plan.rates import MACHINES
from zoo import forks
from zoo.bridge.model import Bridged
from zoo.experts import Mixture

_SIZES = ("n_layer", "n_head", "n_kv_head", "n_embd", "n_hidden", "vocab_size")
SHAPE = (*_SIZES, "tie_embeddings", "qk_norm", "rope_theta")  # the settings that a model folder decides


# Of each two, the later one counts.
REPLACES = {"max_iters": "epochs", "gradient_accumulation_steps": "step_tokens", "warmup_iters": "warmup_ratio"}


@dataclass(frozen=True)
@forks.with_added_fields
class Settings:
    """usage: python train.py [CONFIG.py ...] [--key=value ...], applied left to right"""

    out_dir: str = option("out", "where the log and the checkpoints go")
    init_from: str = option("scratch", "scratch, resume, a Hugging Face name or a model folder")
    dataset: str = option("stdlib", "a name under data/, or a folder; stdlib is Python's own source")
    seed: int = option(1337, "for the weights, the data order and dropout", 0)

    n_layer: int = option(4, "blocks", 1, 2000)
    n_head: int = option(4, "attention heads", 1, 2**16)
    n_kv_head: int | None = option(None, "key/value heads (default: n_head)", 1, 2**16)
    n_embd: int = option(128, "width", 2, 2**20)
    n_hidden: int | None = option(None, "MLP width (default: about 8/3 of n_embd)", 1, 2**24)
    vocab_size: int | None = option(None, "vocabulary (default: the data set's, else 50304)", 1, 2**31)
    tie_embeddings: bool = option(False, "the head uses the embedding's weights")
    qk_norm: bool = option(False, "RMSNorm on queries and keys, as in Qwen3")
    qkv_bias: bool = option(False, "biases on queries, keys and values, as in Qwen2")
    rope_theta: float = option(10000.0, "the base of the rotary positions", 1)
    dropout: float = option(0.0, "on the embedding and on both branches of each block", 0, 1)

    block_size: int = option(128, "tokens in a row", 1, 2**26)
    batch_size: int = option(8, "rows in a micro-batch", 1, 2**20)
    gradient_accumulation_steps: int = option(1, "micro-batches in a step, over all ranks", 1, 2**24)
    max_iters: int = option(800, "optimizer steps in the whole run", 0, 2**63)
    epochs: float | None = option(None, "passes over the data, in place of max_iters", 0, 10**7)

    learning_rate: float = option(3e-3, "the peak rate", 0)
    decay_lr: bool = option(True, "warm up, then follow the schedule; False keeps the rate constant")
    warmup_iters: int = option(50, "steps of linear warm-up", 0, 2**63)
    lr_decay_iters: int | None = option(None, "the step at which the decay ends (default: the last)", 0, 2**63)
    min_lr: float | None = option(None, "the final rate (default: a tenth of the peak)", 0)
    weight_decay: float = option(0.1, "on tensors with two or more dimensions", 0)
    beta1: float = option(0.9, "AdamW's decay of the mean gradient", 0, 1)
    beta2: float = option(0.95, "AdamW's decay of the mean squared gradient", 0, 1)
    grad_clip: float = option(1.0, "the largest gradient norm; 0 turns clipping off", 0)
    clip_mode: Literal["global", "running"] = option("global", "global is exact; running estimates, and needs less RAM")

    log_interval: int = option(10, "steps between printed lines; log.jsonl gets every step", 1)
    eval_interval: int = option(200, "steps between evaluations", 1)
    eval_iters: int = option(20, "batches in an evaluation; 0 turns evaluation off", 0)
    eval_only: bool = option(False, "log one evaluation and exit")
    save: bool = option(True, "write checkpoints")
    save_minutes: float = option(60.0, "minutes between timed checkpoints; 0 turns them off", 0)
    always_save_checkpoint: bool = option(True, "False: an evaluation saves only the best so far, as out_dir/best")
    overwrite: bool = option(False, "start anew instead of continuing from the checkpoint in out_dir")
    wandb_log: bool = option(False, "log to Weights & Biases too")
    wandb_project: str = option("nanomega", "the wandb project")
    wandb_run_name: str | None = option(None, "the wandb run's name")

    device: str | None = option(None, "cpu, cuda or cuda:N (default: cuda where there is one)")
    dtype: Literal["bfloat16", "float32"] | None = option(None, "of compute (default: bfloat16 on a GPU that has it)")
    compile: bool | None = option(None, "torch.compile the templates (default: on a GPU)")
    threads: int | None = option(None, "CPU threads of this process (default: its share of the cores)", 1, 2**16)
    tile_size: int = option(16384, "longer rows run in tiles of this many tokens; the head takes a quarter of it", 4)
    state_dir: str | None = option(None, "a scratch folder on disk for the state that only Adam reads")
    dry_run: bool = option(False, "print the plan and exit, with 0 only if the memory fits")
    gpu_memory_gb: float | None = option(None, "plan for this much device memory instead of what is free", 0, 10**9)
    host_memory_gb: float | None = option(None, "plan for this much RAM instead of what is free", 0, 10**9)

    _: KW_ONLY
    recompute: Literal["auto", "all"] = option(
        "auto", "auto keeps activations while spare memory lasts; all keeps none"
    )
    random_init: bool = option(False, "init_from gives only the shape and the tokenizer; the weights start at random")
    router_loss: float = option(0.0, "the coefficient of the experts' balance loss, whatever a config.json says", 0)
    balance_each_layer: bool = option(False, "take that loss layer by layer, not pooled as transformers does")
    step_tokens: int | None = option(None, "a step takes the next whole rows that fit in this many tokens", 1, 2**34)
    freeze: str | None = option(None, "tensors that never change: patterns over their names, with commas between them")
    lora_rank: int = option(0, "train adapters of this rank in place of the model; 0 trains the model", 0, 2**16)
    lora_alpha: float | None = option(None, "adapters are scaled by this over the rank (default: the rank)", 1e-9)
    lora_targets: str | None = option(
        None, "the matrices to adapt, as in q_proj,v_proj or all-linear,experts (default: all-linear)"
    )
    state_ram_gb: float = option(0.0, "with state_dir: this much of that state stays in RAM", 0, 10**9)
    bias: bool = option(False, "nanoGPT's setting, which can only be False; see qkv_bias")
    keep_checkpoints: int = option(1, "how many checkpoints' weights stay; only the last has the optimizer", 1, 2**31)
    save_optimizer: bool = option(True, "False saves the weights alone, which cannot be resumed")
    machine: str | None = option(None, f"the card that a dry run plans and predicts for: {', '.join(MACHINES)}")
    objective: str = option("cross_entropy", f"what is minimised: {', '.join(OBJECTIVES)}")
    dpo_beta: float = option(0.1, "for dpo: the scale of the rewards; more keeps the model nearer to its start", 1e-9)
    teacher: str | None = option(None, "for distill: the model to learn from, which shares the student's tokenizer")
    teacher_top_k: int = option(32, "for distill: how many of the teacher's likeliest tokens are kept", 1, 2**20)
    schedule: Literal["cosine", "linear", "wsd"] = option("cosine", "of the decay; wsd is linear over the last fifth")
    warmup_ratio: float | None = option(None, "warm-up as a share of the run, in place of warmup_iters", 0, 1)
    more_val: str | None = option(None, "other data sets to evaluate on, with commas between them")

    @property
    def torch_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.dtype == "bfloat16" else torch.float32

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def keeps_gradients(self) -> bool:
        """Whether the host holds every unit's gradient until the whole norm is known."""
        return self.clip_mode == "global" and self.grad_clip > 0

    @property
    def trains(self) -> bool:
        """Whether the run has any use for an optimizer. One that only converts or merges a model has none."""
        return not self.eval_only and bool(self.max_iters or self.epochs or self.save_optimizer or self.lora_rank)

    @property
    def _sides(self) -> int:
        """The sequences in what counts as one row: two, for pairs."""
        return 2 if self.objective in OBJECTIVES and OBJECTIVES[self.objective].pairs else 1

    def _warmup_and_end(self) -> tuple[int, int]:
        """In steps, once `max_iters` is the run's length."""
        end = self.max_iters if self.lr_decay_iters is None else self.lr_decay_iters
        return self.warmup_iters if self.warmup_ratio is None else math.ceil(round(self.warmup_ratio * end, 9)), end

    @property
    def rows(self) -> int:
        """In a step, if they are of full length."""
        if self.step_tokens:
            return max(1, self.step_tokens // (self.block_size * self._sides))
        return self.batch_size * self.gradient_accumulation_steps

    @property
    def micro_batches(self) -> int:
        return -(-self.rows // self.batch_size)


def read(argv: list[str], kind: Any = Settings) -> tuple[Any, dict[str, Any]]:
    """The settings, as a `kind` (which may add some of its own), and those of them that the user gave."""
    given: dict[str, Any] = {}
    for key, word in parse(kind, argv):
        for name, value in [(key, word)] if key else read_config(kind, word, asdict(kind(**given))):
            given[name] = value
            given.pop(REPLACES.get(name, ""), None)
    s = kind(**given)
    if not s.out_dir.strip():
        raise Refusal("out_dir is empty; name a folder, or . for this one")
    if s.overwrite and s.init_from == "resume":
        raise Refusal("overwrite=True would remove the checkpoint that init_from=resume continues from")
    # A run that is resumed has more settings in its checkpoint, and is completed once those are known.
    return follow_device(s) if s.init_from == "resume" else complete(s), given


def complete(s: Settings) -> Settings:
    """Fill in the defaults that depend on the device, and refuse settings that contradict each other."""
    s = follow_device(s)
    if s.state_dir and s.keeps_gradients and not s.eval_only:
        raise Refusal("state_dir needs --clip_mode=running or --grad_clip=0: a global clip keeps every gradient in RAM")
    if s.objective not in OBJECTIVES:
        raise Refusal(f"objective must be {' or '.join(OBJECTIVES)}{nearest(s.objective, OBJECTIVES)}")
    if (s.objective == "distill") != bool(s.teacher):
        raise Refusal("objective=distill needs a teacher, and a teacher needs objective=distill")
    if s.bias:
        raise Refusal("bias=True is not implemented; qkv_bias=True gives the biases that Qwen2 has")
    if not s.lora_rank and (s.lora_alpha or s.lora_targets):
        raise Refusal("lora_alpha and lora_targets need a lora_rank")
    if s.step_tokens and s.step_tokens < s.block_size:
        raise Refusal(f"step_tokens={s.step_tokens} must hold a row of block_size={s.block_size}")
    if s.eval_only and not s.eval_iters:
        raise Refusal("eval_only has nothing to do with eval_iters=0")
    return s


def follow_device(s: Settings) -> Settings:
    """Fill in the defaults that depend on the device."""
    if s.machine:
        s = replace(s, machine=cards.named(s.machine).name)
    present = _gpu.count()
    elsewhere = s.dry_run and (s.gpu_memory_gb is not None or s.machine)  # the plan is for another machine's GPU
    if not present and not elsewhere and s.device != "cpu":
        _gpu.refuse_unusable()
    device = s.device or ("cuda" if present or elsewhere else "cpu")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        raise Refusal(f"device must be cpu, cuda or cuda:N, not {device!r}")
    gpu, index = device != "cpu", int(device.partition(":")[2] or 0)
    here = gpu and not elsewhere
    if here and index >= present:
        way_out = "give --machine or --gpu_memory_gb to plan for one" if s.dry_run else "use --device=cpu"
        raise Refusal(f"device={device}, but torch {torch.__version__} sees {present or 'no'} CUDA devices; {way_out}")
    if here:
        _gpu.refuse_without_kernels(index)
    old = here and torch.cuda.get_device_capability(index) < (8, 0)
    if old and s.dtype == "bfloat16":
        raise Refusal(f"{torch.cuda.get_device_name(index)} has no bfloat16; use --dtype=float32")
    dtype: Any = s.dtype or ("bfloat16" if gpu and not old else "float32")
    return replace(s, device=device, dtype=dtype, compile=gpu and not old if s.compile is None else s.compile)


def new_model(s: Settings, data_vocabulary: int | None = None) -> GPT:
    """The model that the settings describe."""
    n_kv_head, step = s.n_kv_head or s.n_head, 256 if s.n_embd >= 768 else 32
    if s.n_embd % (2 * s.n_head):
        raise Refusal(f"n_embd={s.n_embd} must divide into n_head={s.n_head} heads of an even size")
    if s.n_head % n_kv_head:
        raise Refusal(f"n_head={s.n_head} must be a multiple of n_kv_head={n_kv_head}")
    return GPT(
        n_layer=s.n_layer,
        n_embd=s.n_embd,
        n_head=s.n_head,
        n_kv_head=n_kv_head,
        head_dim=s.n_embd // s.n_head,
        n_hidden=s.n_hidden or -(-8 * s.n_embd // (3 * step)) * step,
        vocab_size=s.vocab_size or data_vocabulary or 50304,
        tie_embeddings=s.tie_embeddings,
        qk_norm=s.qk_norm,
        biases=("q_proj", "k_proj", "v_proj", *(["o_proj"] if s.qk_norm else [])) if s.qkv_bias else (),  # as in Qwen3
        rope_theta=s.rope_theta,
        **forks.chosen(s),
    )


def listed(text: str | None) -> list[str]:
    return [word.strip() for word in (text or "").split(",") if word.strip()]


def adapters_of(s: Settings) -> Tuning:
    if not s.lora_rank:
        return Tuning()
    return Tuning(rank=s.lora_rank, alpha=s.lora_alpha or s.lora_rank, targets=tuple(listed(s.lora_targets)) or ("*",))


def _packed_for(tuning: Tuning, s: Settings) -> Tuning:
    """Frozen tensors stay as they were published, unless they go into checkpoints, from which they return decoded."""
    if s.lora_rank or s.eval_only:
        return replace(tuning, packed=tuning.published)
    return replace(tuning, packed=frozenset(it for it in tuning.published if it[0] in tuning.frozen and not s.save))


def _check_bridged(c: Bridged, s: Settings) -> None:
    if unavailable := [name for name in ("dropout", "router_loss") if getattr(s, name)]:
        raise Refusal(f"{unavailable[0]} is not implemented for a model that goes through the bridge")
    if 0 < c.parts.positions < s.block_size:
        raise Refusal(f"block_size={s.block_size}, but the model has learnt only {c.parts.positions} positions")
    if s._sides * s.batch_size * s.block_size * c.widest >= 2**31:
        raise Refusal("a micro-batch this large needs tiles, which the bridge lacks; lower batch_size or block_size")


def for_run(c: GPT, s: Settings) -> GPT:
    """`c` with what belongs to the run and not to the weights."""
    if s.on_gpu and c.head_dim % 8:
        raise Refusal(f"the GPU's fused attention needs a head size that is a multiple of 8, not {c.head_dim}")
    if isinstance(c, Bridged):
        _check_bridged(c, s)
    too_wide = s._sides * s.batch_size * s.block_size * c.widest >= 2**31
    tile = s.tile_size if s.block_size > s.tile_size or too_wide else 0
    c = replace(c, dropout=s.dropout, tile=tile, row_length=s.block_size)
    if s.lora_rank and not c.tuning.rank:
        c = replace(c, tuning=replace(adapters_of(s), frozen=c.tuning.frozen, published=c.tuning.published))
    c = replace(c, tuning=_packed_for(c.tuning, s))
    if isinstance(c, Mixture):
        return replace(c, router_loss=s.router_loss, balance_each_layer=s.balance_each_layer)
    if s.router_loss:
        raise Refusal(f"router_loss={s.router_loss}, but this model has no experts")
    return c
