"""The 122.11B text parameters of Qwen3.5-122B-A10B, on one H200 (141 GB) with 1.5 TB of RAM. Point dataset at your own.

host    122.11B x 12 B = 1,465 GB, and three gradient buffers of 2.51B x 2 B = 15 GB.
device  49 saved inputs x 229,376 tokens x 3,072 x 2 B = 69 GB, and slots for a block of 2.51B x 14 B = 35 GB.
step    A token uses only 9.0B parameters, while the link and Adam move all of them, so a step must be long.
"""

out_dir, init_from, dataset = "out-qwen3.5-122b", "Qwen/Qwen3.5-122B-A10B", "fineweb-edu"
step_tokens, batch_size, block_size = 229_376, 8, 4096  # 32,768 tokens at a time
clip_mode = "running"
learning_rate, warmup_iters, max_iters, weight_decay = 1e-5, 20, 1000, 0.0
eval_interval, log_interval, save_minutes = 100, 1, 240  # a save takes 12 minutes at 2 GB/s
