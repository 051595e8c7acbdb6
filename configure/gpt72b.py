"""Qwen2.5-72B's shape, 72.71B parameters, on one H200 (141 GB) with 1 TB of RAM.

host    72.71B x 12 B = 872 GB, and three gradient buffers of 1.25B x 2 B = 7 GB.
device  81 saved inputs x 49,152 tokens x 8,192 x 2 B = 65 GB, and slots for the head of 1.25B x 14 B = 17 GB.
"""

out_dir, dataset = "out-gpt72b", "fineweb-edu"
n_layer, n_embd, n_head, n_kv_head, n_hidden, vocab_size = 80, 8192, 64, 8, 29568, 152064
qkv_bias, rope_theta = True, 1e6
gradient_accumulation_steps, batch_size, block_size = 4, 3, 4096  # 49,152 tokens a step
clip_mode = "running"
learning_rate, warmup_iters, max_iters = 1e-4, 200, 10_000
eval_interval, log_interval, save_minutes = 250, 1, 180
