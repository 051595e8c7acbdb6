"""Adapters on gpt-oss-120b's attention, on one GPU of 32 GB with 256 GB of RAM. Point dataset at your own.

host    116.83B frozen x 2 B = 234 GB, and 12M in adapters x 14 B = 0.2 GB.
device  two slots for a block of 3.21B x 2 B = 13 GB, and 37 saved inputs x 32,768 tokens x 2,880 x 2 B = 7 GB.
step    The weights go up twice in a step, 467 GB in all, so more tokens a step cost little more time.
"""

out_dir = "out-gpt-oss-120b-lora"
init_from = "openai/gpt-oss-120b"
dataset = "fineweb-edu"

lora_rank = 16
lora_alpha = 32

step_tokens = 32_768
batch_size = 4
block_size = 4096

learning_rate = 2e-4
warmup_iters = 20
max_iters = 1000
weight_decay = 0.0

eval_interval = 100
log_interval = 1
