"""Qwen2.5-7B's shape, 7.62B parameters, on one H100 or H200 with 128 GB of RAM.

host    7.62B x 14 B = 107 GB (95 GB with clip_mode="running").
device  29 saved inputs x 163,840 tokens x 3,584 x 2 B = 34 GB, and slots for the head of 0.55B x 14 B = 8 GB.
"""

out_dir = "out-gpt7b"
dataset = "fineweb-edu"

n_layer = 28
n_embd = 3584
n_head = 28
n_kv_head = 4
n_hidden = 18944
vocab_size = 152064
qkv_bias = True
rope_theta = 1e6

gradient_accumulation_steps = 10  # 163,840 tokens a step
batch_size = 16
block_size = 1024

learning_rate = 3e-4
warmup_iters = 200
max_iters = 10_000

eval_interval = 250
log_interval = 1
save_minutes = 90  # longer than the time between evaluations, which save too
