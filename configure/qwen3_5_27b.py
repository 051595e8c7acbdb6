"""The 26.90B text parameters of Qwen3.5-27B, on one H100 or H200 with 384 GB of RAM. Point dataset at your own.

host    26.90B x 12 B = 323 GB, and three gradient buffers of 1.27B x 2 B = 8 GB.
device  65 saved inputs x 49,152 tokens x 5,120 x 2 B = 33 GB, and slots for the head of 1.27B x 14 B = 18 GB.
"""

out_dir = "out-qwen3.5-27b"
init_from = "Qwen/Qwen3.5-27B"
dataset = "fineweb-edu"

step_tokens = 49_152
batch_size = 4
block_size = 4096
clip_mode = "running"

learning_rate = 1e-5
warmup_iters = 20
max_iters = 1000
weight_decay = 0.0

eval_interval = 100
log_interval = 1
save_minutes = 120
