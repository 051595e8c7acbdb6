"""Qwen2.5-72B's shape, 72.71B parameters, on one H200 (141 GB) with 1 TB of RAM.

host    72.71B x 12 B = 872 GB, and three gradient buffers of 1.25B x 2 B = 7 GB.
device  81 saved inputs x 49,152 tokens x 8,192 x 2 B = 65 GB, and slots for the head of 1.25B x 14 B = 17 GB.
"""

out_dir = "out-gpt72b"
dataset = "fineweb-edu"

n_layer = 80
n_embd = 8192
n_head = 64
n_kv_head = 8
n_hidden = 29568
vocab_size = 152064
qkv_bias = True
rope_theta = 1e6

gradient_accumulation_steps = 4  # 49,152 tokens a step
batch_size = 3
block_size = 4096
clip_mode = "running"

learning_rate = 1e-4
warmup_iters = 200
max_iters = 10_000

eval_interval = 250
log_interval = 1
save_minutes = 240  # longer than the time between evaluations, which save too
