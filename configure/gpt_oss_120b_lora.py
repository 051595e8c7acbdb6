"""Adapters on gpt-oss-120b, on a desktop: one GPU of 24 GB, and 80 GB of RAM. Point dataset at your own.

host    114.66B expert weights x 0.53 B, as published = 61 GB, and 2.17B others x 2 B = 4 GB.
device  one decoded block of 3.19B x 2 B = 6 GB, two slots for a packed one = 3.5 GB, and the saved inputs that fit.
step    The weights go up twice in a step, 130 GB in all, so more tokens a step are more efficient.

With 96 GB of RAM, --lora_targets=all-linear,experts adapts the experts too. On a larger GPU, raise batch_size to 8.
"""

out_dir = "out-gpt-oss-120b-lora"
init_from = "openai/gpt-oss-120b"
dataset = "fineweb-edu"

lora_rank = 16
lora_alpha = 32

step_tokens = 32_768
batch_size = 2
block_size = 2048

learning_rate = 2e-4
warmup_iters = 20
max_iters = 1000
weight_decay = 0.0

eval_interval = 100
log_interval = 1
