"""All 116.83B parameters of gpt-oss-120b, on one H200 (141 GB) with 1.5 TB of RAM. Point dataset at your own.

host    116.83B x 12 B = 1,402 GB, and three gradient buffers of 3.21B x 2 B = 19 GB.
device  37 saved inputs x 327,680 tokens x 2,880 x 2 B = 70 GB, and slots for a block of 3.21B x 14 B = 45 GB.
step    A token uses only 5.1B parameters, while the link and Adam move all of them, so a step must be long. And each
        micro-batch adds to all of a block's fp32 sums, 12 B x 3.21B, so a micro-batch must be large.
"""

out_dir, init_from, dataset = "out-gpt-oss-120b", "openai/gpt-oss-120b", "fineweb-edu"
step_tokens, batch_size, block_size = 327_680, 8, 4096  # 32,768 tokens at a time
clip_mode = "running"
learning_rate, warmup_iters, max_iters, weight_decay = 1e-5, 20, 1000, 0.0
eval_interval, log_interval, save_minutes = 100, 1, 240  # a save takes 12 minutes at 2 GB/s
