"""All 30.53B parameters of Qwen3-30B-A3B, on one H100 or H200 with 512 GB of RAM. Point dataset at your own.

host    30.53B x 12 B = 366 GB, and three gradient buffers of 0.62B x 2 B = 4 GB.
device  49 saved inputs x 196,608 tokens x 2,048 x 2 B = 39 GB, and slots for a block of 0.62B x 14 B = 9 GB.
step    A token uses only 3.0B parameters, while the link and Adam move all of them, so a step must be long.
"""

out_dir, init_from, dataset = "out-qwen3-30b-a3b", "Qwen/Qwen3-30B-A3B", "fineweb-edu"
step_tokens, batch_size, block_size = 196_608, 8, 4096  # 32,768 tokens at a time
clip_mode = "running"
learning_rate, warmup_iters, max_iters, weight_decay = 1e-5, 20, 1000, 0.0
eval_interval, log_interval, save_minutes = 100, 1, 120
