"""All 30.53B parameters of Qwen3-30B-A3B, on one H100 or H200 with 512 GB of RAM. Point dataset at your own.

host    30.53B x 12 B = 366 GB, and three gradient buffers of 0.62B x 2 B = 4 GB.
device  49 saved inputs x 196,608 tokens x 2,048 x 2 B = 39 GB, and slots for a block of 0.62B x 14 B = 9 GB.
step    A token uses only 3.0B parameters, while PCIe and Adam move all of them, so a step must be long.
"""

out_dir = "out-qwen3-30b-a3b"
init_from = "Qwen/Qwen3-30B-A3B"
dataset = "fineweb-edu"

step_tokens = 196_608
batch_size = 8  # 32,768 tokens at a time
block_size = 4096
clip_mode = "running"

learning_rate = 1e-5
warmup_iters = 20
max_iters = 1000
weight_decay = 0.0

eval_interval = 100
log_interval = 1
save_minutes = 120
