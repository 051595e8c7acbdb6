"""The 122.11B text parameters of Qwen3.5-122B-A10B, on one H200 (141 GB) with 1.5 TB of RAM. Point dataset at your own.

host    122.11B x 12 B = 1,465 GB, and three gradient buffers of 2.51B x 2 B = 15 GB.
device  49 saved inputs x 229,376 tokens x 3,072 x 2 B = 69 GB, and slots for a block of 2.51B x 14 B = 35 GB.
step    A token uses only 9.0B parameters, while PCIe and Adam move all of them, so a step must be long.
"""

out_dir = "out-qwen3.5-122b"
init_from = "Qwen/Qwen3.5-122B-A10B"
dataset = "fineweb-edu"

step_tokens = 229_376
batch_size = 8  # 32,768 tokens at a time
block_size = 4096
clip_mode = "running"

learning_rate = 1e-5
warmup_iters = 20
max_iters = 1000
weight_decay = 0.0

eval_interval = 100
log_interval = 1
save_minutes = 240  # a save takes 12 minutes at 2 GB/s
