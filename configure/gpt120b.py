"""120.27B parameters on one H200 (141 GB) with 1.5 TB of RAM.

This shows the system, and yields no useful model: in its week it sees 0.4B tokens, where this size wants trillions.

host    120.27B x 12 B = 1,443 GB, and three gradient buffers of 1.38B x 2 B = 8 GB. A global clip would need 1,684.
device  87 saved inputs x 40,960 tokens x 12,288 x 2 B = 88 GB, and slots for a block of 1.38B x 14 B = 19 GB.
step    At most 65,536 tokens fit. Each saves 2.1 MB of inputs, and the host has little RAM left for those that spill.
disk    A checkpoint is 1,443 GB, and takes 12 minutes to save at 2 GB/s.
"""

out_dir = "out-gpt120b"
dataset = "fineweb-edu"

n_layer = 86
n_embd = 12288
n_head = 96
n_kv_head = 8
n_hidden = 28672
vocab_size = 50304

gradient_accumulation_steps = 5  # 40,960 tokens a step; under 24k, the GPU waits
batch_size = 2
block_size = 4096
clip_mode = "running"

learning_rate = 6e-5
warmup_iters = 200
max_iters = 10_000

eval_interval = 250
log_interval = 1
save_minutes = 330  # longer than the time between evaluations, which save too
