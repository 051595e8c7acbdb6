"""Qwen2.5-14B's shape, 14.77B parameters, on one H100 or H200 with 256 GB of RAM.

host    14.77B x 14 B = 207 GB (182 GB with clip_mode="running").
device  49 saved inputs x 98,304 tokens x 5,120 x 2 B = 49 GB, and slots for the head of 0.78B x 14 B = 11 GB.
"""

out_dir = "out-gpt14b"
dataset = "fineweb-edu"

n_layer = 48
n_embd = 5120
n_head = 40
n_kv_head = 8
n_hidden = 13824
vocab_size = 152064
qkv_bias = True
rope_theta = 1e6

gradient_accumulation_steps = 6  # 98,304 tokens a step; under 65k, the GPU waits
batch_size = 8
block_size = 2048

learning_rate = 2e-4
warmup_iters = 200
max_iters = 10_000

eval_interval = 250
log_interval = 1
save_minutes = 120  # longer than the time between evaluations, which save too
