"""The 26.90B text parameters of Qwen3.5-27B, on one H100 or H200 with 384 GB of RAM. Point dataset at your own.

host    26.90B x 12 B = 323 GB, and three gradient buffers of 1.27B x 2 B = 8 GB.
device  65 saved inputs x 49,152 tokens x 5,120 x 2 B = 33 GB, and slots for the head of 1.27B x 14 B = 18 GB.
"""

out_dir, init_from, dataset = "out-qwen3.5-27b", "Qwen/Qwen3.5-27B", "fineweb-edu"
step_tokens, batch_size, block_size = 49_152, 4, 4096
clip_mode = "running"
learning_rate, warmup_iters, max_iters, weight_decay = 1e-5, 20, 1000, 0.0
eval_interval, log_interval, save_minutes = 100, 1, 120
