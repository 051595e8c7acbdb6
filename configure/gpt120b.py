"""120.27B parameters on one H200 (141 GB) with 1.5 TB of RAM.

host    120.27B x 12 B = 1,443 GB, and three gradient buffers of 1.38B x 2 B = 8 GB. A global clip would need 1,684.
device  87 saved inputs x 40,960 tokens x 12,288 x 2 B = 88 GB, and slots for a block of 1.38B x 14 B = 19 GB.
"""

out_dir, dataset = "out-gpt120b", "fineweb-edu"
n_layer, n_embd, n_head, n_kv_head, n_hidden, vocab_size = 86, 12288, 96, 8, 28672, 50304
gradient_accumulation_steps, batch_size, block_size = 5, 2, 4096  # 40,960 tokens a step; under 19k, the GPU waits
clip_mode = "running"
learning_rate, warmup_iters, max_iters = 6e-5, 200, 10_000
eval_interval, log_interval, save_minutes = 250, 1, 240  # a save takes 12 minutes at 2 GB/s
