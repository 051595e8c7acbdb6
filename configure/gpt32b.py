"""Qwen2.5-32B's shape, 32.76B parameters, on one H100 or H200 with 512 GB of RAM (128 GB with state_dir).

host    32.76B x 12 B = 393 GB, and three gradient buffers of 0.78B x 2 B = 5 GB.
device  65 saved inputs x 65,536 tokens x 5,120 x 2 B = 44 GB, and slots for the head of 0.78B x 14 B = 11 GB.
"""

out_dir = "out-gpt32b"
dataset = "fineweb-edu"

n_layer = 64
n_embd = 5120
n_head = 40
n_kv_head = 8
n_hidden = 27648
vocab_size = 152064
qkv_bias = True
rope_theta = 1e6

gradient_accumulation_steps = 4  # 65,536 tokens a step
batch_size = 4
block_size = 4096
clip_mode = "running"

learning_rate = 1.5e-4
warmup_iters = 200
max_iters = 10_000

eval_interval = 250
log_interval = 1
save_minutes = 180  # longer than the time between evaluations, which save too
