"""Every setting of a training run, with its type, range and default.

The defaults here are for a small model from scratch. runs/defaults.py has those that follow the job, which --help
marks with a star.

An option may also declare:

    replaces    another setting that says the same in other terms; of the two, the later one given counts
    needs       a setting or property without which it has no effect, which earns a warning
    resume      what a resumed run does if it differs from the checkpoint's record:
                    (nothing)   it goes on if the command gives the setting, and is refused if that is only left out
                    free        it goes on
                    machine     the same, and a default is not recorded, as it follows the machine
                    fixed       it is refused
                    model/data  the model or the data itself is compared instead
                    command     it is about one command, and is not recorded
"""

import math
import sys
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal

from common import cards, gpu
from common.errors import Refusal, nearest
from common.options import facts_of, option, parse, read_config
from layers.architecture import Model
from layers.lora import LoRA
from layers.objectives import OBJECTIVES
from model import GPT
from zoo import forks

_EVAL_EXAMPLES, _EVAL_TOKENS = 160, 2**18  # by default, an evaluation during a run stops at whichever comes first


@dataclass(frozen=True)
@forks.with_added_fields
class Settings:
    """usage: python train.py [CONFIG.py ...] [--key=value ...], applied left to right

    A default with a * follows the job and the data; docs/settings.md says how.
    """

    out_dir: str = option("out", "where the log and the checkpoints go", resume="command", topic="The run")
    init_from: str = option("scratch", "scratch, resume, a folder, or NAME[@REVISION] on the hub", resume="command")
    branch_from: str | None = option(None, "another run's checkpoint, which out_dir continues", resume="command")
    random_init: bool = option(False, "init_from gives only the architecture", resume="fixed", needs="pretrained")
    dataset: str = option("stdlib", "a name under data/, or a folder; a published model needs one", resume="data")
    seed: int = option(1337, "for the weights, the data order and dropout", 0)
    max_iters: int = option(800, "* optimizer steps in the whole run", 0, 2**63, resume="free", replaces="epochs")
    epochs: float | None = option(None, "passes over the data, in place of max_iters", 0, 10**7, resume="free")

    n_layer: int = option(4, "blocks", 1, 2000, resume="model", topic="A model from scratch")
    n_head: int = option(4, "attention heads", 1, 2**16, resume="model")
    n_kv_head: int | None = option(None, "key/value heads (default: n_head)", 1, 2**16, resume="model")
    n_embd: int = option(128, "width", 2, 2**20, resume="model")
    n_hidden: int | None = option(None, "MLP width (default: about 8/3 of n_embd)", 1, 2**24, resume="model")
    vocab_size: int | None = option(None, "vocabulary (default: the data set's, else 50304)", 1, 2**31, resume="model")
    tie_embeddings: bool = option(False, "the head uses the embedding's weights", resume="model")
    qk_norm: bool = option(False, "RMSNorm on queries and keys, as in Qwen3", resume="model")
    qkv_bias: bool = option(False, "biases on queries, keys and values, as in Qwen2", resume="model")
    rope_theta: float = option(10000.0, "the base of the rotary positions", 1, resume="model")
    bias: bool = option(False, "nanoGPT's setting, which can only be False; see qkv_bias")

    block_size: int = option(128, "* tokens in a sequence", 1, 2**26, topic="A step")
    batch_size: int = option(8, "sequences, or pairs, in a micro-batch", 1, 2**20)
    gradient_accumulation_steps: int = option(1, "micro-batches, over all ranks", 1, 2**24, replaces="step_tokens")
    step_tokens: int | None = option(None, "a step takes the next whole sequences that fit in this many", 1, 2**34)

    learning_rate: float = option(3e-3, "* the peak learning rate", 0, topic="The optimizer")
    decay_lr: bool = option(True, "warm up, then follow the schedule; False keeps the learning rate constant")
    warmup_iters: int = option(50, "* steps of linear warm-up", 0, 2**63, replaces="warmup_ratio", needs="decay_lr")
    warmup_ratio: float | None = option(None, "the warm-up as a fraction of the run", 0, 1, needs="decay_lr")
    schedule: Literal["cosine", "linear", "wsd"] = option("cosine", "wsd is constant until its end", needs="decay_lr")
    lr_decay_iters: int | None = option(None, "where the decay ends (default: last step)", 0, 2**63, needs="decay_lr")
    cooldown_iters: int | None = option(None, "the steps of wsd's decay (default: a fifth of the run)", 1, 2**63)
    min_lr: float | None = option(None, "the final learning rate (default: a tenth of the peak)", 0, needs="decay_lr")
    weight_decay: float = option(0.1, "on tensors with two or more dimensions", 0)
    beta1: float = option(0.9, "AdamW's decay of the mean gradient", 0, 1)
    beta2: float = option(0.95, "AdamW's decay of the mean squared gradient", 0, 1)
    grad_clip: float = option(1.0, "the largest gradient norm; 0 turns clipping off", 0)
    clip_mode: Literal["global", "running"] = option("global", "running estimates, in less RAM", needs="grad_clip")

    objective: str = option("cross_entropy", f"one of {', '.join(OBJECTIVES)}", resume="fixed", topic="The loss")
    dpo_beta: float = option(0.1, "the scale of DPO's rewards; more stays nearer to the start", 1e-9, needs="pairs")
    teacher: str | None = option(None, "for distill: the model to learn from, with the same tokenizer", resume="fixed")
    teacher_top_k: int = option(32, "how many of its likeliest tokens count", 1, 2**20, resume="fixed", needs="teacher")
    dropout: float = option(0.0, "on the embedding and on both branches of each block", 0, 1)
    router_loss: float = option(0.0, "the coefficient of the experts' balance loss, whatever a config.json says", 0)
    balance_each_layer: bool = option(False, "take that loss layer by layer, and not pooled", needs="router_loss")

    lora_rank: int = option(0, "train adapters of this rank only", 0, 2**16, resume="fixed", topic="What is trained")
    lora_alpha: float | None = option(
        None, "adapters scale by this over the rank (default: rank)", 1e-9, resume="fixed"
    )
    lora_targets: str | None = option(None, "as in q_proj,v_proj or experts (default: all-linear)", resume="fixed")
    lora_modules_to_save: str | None = option(None, "as in lm_head: modules that train in full beside", resume="fixed")
    freeze: str | None = option(None, "patterns over tensors' names, with commas between them", resume="fixed")

    eval_interval: int = option(200, "steps between evaluations", 1, resume="free", topic="Evaluation and the log")
    eval_iters: int | None = option(None, "* batches in an evaluation; 0 turns evaluation off", 0, resume="free")
    more_val: str | None = option(None, "more data sets to evaluate on, with commas", resume="free", needs="evaluates")
    eval_only: bool = option(False, "log one evaluation and exit", resume="command")
    log_interval: int = option(10, "steps between printed lines; log.jsonl gets every step", 1, resume="free")
    wandb_log: bool = option(False, "log to Weights & Biases too", resume="free")
    wandb_project: str = option("nanomega", "the wandb project", resume="free", needs="wandb_log")
    wandb_run_name: str | None = option(None, "the wandb run's name", resume="free", needs="wandb_log")

    save: bool = option(True, "write checkpoints", resume="free", topic="Checkpoints")
    save_minutes: float = option(60.0, "minutes between timed checkpoints; 0 turns them off", 0, resume="free")
    always_save_checkpoint: bool = option(
        True, "False: evaluations save the best only", resume="free", needs="evaluates"
    )
    keep_checkpoints: int = option(1, "how many checkpoints' weights stay", 1, 2**31, needs="save")
    keep_optimizers: int = option(1, "how many checkpoints stay resumable", 1, 2**31, needs="save_optimizer")
    save_optimizer: bool = option(True, "False saves the weights alone, which cannot be resumed", needs="save")
    overwrite: bool = option(False, "start anew instead of continuing from out_dir's checkpoint", resume="command")
    allow_new_mathematics: bool = option(False, "open a checkpoint although the model's code differs", resume="command")

    device: str | None = option(None, "cpu, cuda or cuda:N (default: cuda if any)", resume="machine", topic="Machine")
    dtype: Literal["bfloat16", "float32"] | None = option(None, "(default: bfloat16 on a GPU)", resume="machine")
    compile: bool | None = option(None, "use torch.compile (default: on a GPU)", resume="machine")
    threads: int | None = option(None, "CPU threads (default: this rank's share of the cores)", 1, 2**16, resume="free")
    recompute: Literal["auto", "all"] = option("auto", "auto keeps activations while memory lasts", resume="free")
    tile_size: int = option(16384, "longer sequences run in tiles; the head takes a quarter of it", 4, resume="free")
    state_dir: str | None = option(None, "a scratch folder on disk for the optimizer state", resume="free")
    state_ram_gb: float = option(
        0.0, "this much of that state stays in RAM", 0, 10**9, resume="free", needs="state_dir"
    )

    dry_run: bool = option(False, "print the plan and exit, with 0 only if it fits", resume="command", topic="The plan")
    machine: str | None = option(None, f"plan for one of {', '.join(cards.CARDS)}", resume="command", needs="dry_run")
    gpu_memory_gb: float | None = option(
        None, "plan for this much GPU memory, not what is free", 0, 10**9, resume="free"
    )
    host_memory_gb: float | None = option(None, "plan for this much RAM, not what is free", 0, 10**9, resume="free")

    @property
    def pretrained(self) -> bool:
        return self.init_from != "scratch"

    @property
    def trains(self) -> bool:
        """Whether the run has any use for an optimizer. One that only converts or merges a model has none."""
        return not self.eval_only and bool(self.max_iters or self.epochs or self.save_optimizer or self.lora_rank)

    @property
    def fine_tunes(self) -> bool:
        return self.pretrained and not self.random_init

    @property
    def evaluates(self) -> bool:
        return self.eval_iters != 0

    @property
    def eval_examples(self) -> int:
        """How many examples an evaluation takes, if there are that many."""
        if self.eval_iters is not None:
            return self.eval_iters * self.batch_size
        return sys.maxsize if self.eval_only else min(_EVAL_EXAMPLES, math.ceil(_EVAL_TOKENS / self.block_size))

    @property
    def pairs(self) -> bool:
        """Whether an example is a chosen and a rejected sequence, where it is usually one sequence."""
        return self.objective in OBJECTIVES and OBJECTIVES[self.objective].pairs

    @property
    def examples(self) -> int:
        """How many examples a step takes, if they are of full length."""
        if self.step_tokens:
            return max(1, self.step_tokens // (self.block_size * (2 if self.pairs else 1)))
        return self.batch_size * self.gradient_accumulation_steps

    @property
    def decay_end(self) -> int:
        return self.max_iters if self.lr_decay_iters is None else self.lr_decay_iters

    @property
    def warmup_end(self) -> int:
        if self.warmup_ratio is None:
            return self.warmup_iters
        return math.ceil(round(self.warmup_ratio * self.decay_end, 9))

    @property
    def lora(self) -> LoRA | None:
        targets = tuple(listed(self.lora_targets)) or ("*",)
        return LoRA(self.lora_rank, self.lora_alpha or self.lora_rank, targets) if self.lora_rank else None


REPLACES = facts_of(Settings, "replaces")


def on_resuming(*rules: str) -> list[str]:
    """Lists the settings that declare one of those rules."""
    return [name for name, rule in facts_of(Settings, "resume").items() if rule in rules]


def read(argv: list[str], kind: Any = Settings) -> tuple[Any, dict[str, Any]]:
    """Returns the settings, as a `kind` (which may add some of its own), and those of them that the user gave."""
    given: dict[str, Any] = {}
    for key, word in parse(kind, argv):
        for name, value in [(key, word)] if key else read_config(kind, word, asdict(kind(**given))):
            given[name] = value
            given.pop(REPLACES.get(name, ""), None)
    settings = kind(**given)
    if not settings.out_dir.strip():
        raise Refusal("out_dir is empty; name a folder, or . for this one")
    if settings.overwrite and settings.init_from == "resume":
        raise Refusal("overwrite=True would remove the checkpoint that init_from=resume continues from")
    if settings.branch_from:
        if "init_from" in given:
            raise Refusal("branch_from takes the model and the settings from its checkpoint; leave init_from out")
        settings = replace(settings, init_from="resume")
    # A run that is resumed has more settings in its checkpoint, and is completed once those are known.
    return _follow_machine(settings) if settings.init_from == "resume" else complete(settings), given


def complete(settings: Settings) -> Settings:
    """Fills in the defaults that depend on the machine, and refuses settings that contradict each other."""
    settings = _follow_machine(settings)
    if settings.state_dir and settings.clip_mode == "global" and settings.grad_clip and not settings.eval_only:
        raise Refusal("state_dir needs --clip_mode=running or --grad_clip=0: a global clip keeps every gradient in RAM")
    if settings.objective not in OBJECTIVES:
        raise Refusal(f"objective must be {' or '.join(OBJECTIVES)}{nearest(settings.objective, OBJECTIVES)}")
    if (settings.objective == "distill") != bool(settings.teacher):
        raise Refusal("objective=distill needs a teacher, and a teacher needs objective=distill")
    if settings.bias:
        raise Refusal("bias=True is not implemented; qkv_bias=True gives the biases that Qwen2 has")
    if not settings.lora_rank and (settings.lora_alpha or settings.lora_targets or settings.lora_modules_to_save):
        raise Refusal("lora_alpha, lora_targets and lora_modules_to_save need a lora_rank")
    if settings.step_tokens and settings.step_tokens < settings.block_size:
        raise Refusal(
            f"step_tokens={settings.step_tokens} must hold a sequence of block_size={settings.block_size}; give "
            f"--step_tokens={settings.block_size} or a lower block_size"
        )
    if settings.cooldown_iters and not (settings.schedule == "wsd" and settings.decay_lr):
        raise Refusal("cooldown_iters needs --schedule=wsd and --decay_lr=True")
    if settings.eval_only and not settings.evaluates:
        raise Refusal("eval_only has nothing to do with eval_iters=0")
    return settings


def _follow_machine(settings: Settings) -> Settings:
    machine = settings.machine and cards.named(settings.machine).name
    elsewhere = settings.dry_run and bool(machine or settings.gpu_memory_gb is not None)
    device, dtype, compile = gpu.choose(settings.device, settings.dtype, elsewhere)
    compile = compile if settings.compile is None else settings.compile
    return replace(settings, machine=machine, device=device, dtype=dtype, compile=compile)


def new_model(s: Settings, data_vocabulary: int | None = None) -> GPT:
    """Builds the model that a run from scratch trains."""
    n_kv_head = s.n_kv_head or s.n_head
    if s.n_embd % (2 * s.n_head):
        raise Refusal(f"n_embd={s.n_embd} must divide into n_head={s.n_head} heads of an even size")
    if s.n_head % n_kv_head:
        raise Refusal(f"n_head={s.n_head} must be a multiple of n_kv_head={n_kv_head}")
    multiple = 256 if s.n_embd >= 768 else 32
    biases = ("q_proj", "k_proj", "v_proj", "o_proj") if s.qk_norm else ("q_proj", "k_proj", "v_proj")  # as in Qwen
    return GPT(
        n_layer=s.n_layer,
        n_embd=s.n_embd,
        n_head=s.n_head,
        n_kv_head=n_kv_head,
        head_dim=s.n_embd // s.n_head,
        n_hidden=s.n_hidden or math.ceil(8 * s.n_embd / (3 * multiple)) * multiple,
        vocab_size=s.vocab_size or data_vocabulary or 50304,
        tie_embeddings=s.tie_embeddings,
        qk_norm=s.qk_norm,
        biases=biases if s.qkv_bias else (),
        rope_theta=s.rope_theta,
        **forks.chosen(s),
    )


def settings_of(model: Model) -> dict[str, Any]:
    """Returns the values that the model has for the settings that describe one."""
    values = {name: getattr(model, name, None) for name in on_resuming("model")}
    return values | {"qkv_bias": "q_proj" in getattr(model, "biases", ())}


def with_fields(model: Any, values: dict[str, Any]) -> Model:
    """Sets a model's fields from the settings. One that it does not have would be without effect, and is refused."""
    if lacking := sorted(values.keys() - {field.name for field in fields(model)}):
        needs = "a hand-written family with experts" if lacking[0] == "router_loss" else "a hand-written family"
        raise Refusal(f"{lacking[0]} is not implemented for this model, only for {needs}; docs/models.md lists those")
    return replace(model, **values)


def with_regularisers(model: Model, settings: Settings) -> Model:
    values = {name: getattr(settings, name) for name in ("dropout", "router_loss") if getattr(settings, name)}
    if settings.balance_each_layer and hasattr(model, "balance_each_layer"):
        values["balance_each_layer"] = True
    return with_fields(model, values)


def listed(text: str | None) -> list[str]:
    return [word.strip() for word in (text or "").split(",") if word.strip()]
