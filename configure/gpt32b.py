"""Qwen2.5-32B's shape, 32.76B parameters, on one H100 or H200 with 512 GB of RAM (128 GB with state_dir).

host    32.76B x 12 B = 393 GB, and three gradient buffers of 0.78B x 2 B = 5 GB.
device  65 saved inputs x 65,536 tokens x 5,120 x 2 B = 44 GB, and slots for the head of 0.78B x 14 B = 11 GB.
"""

out_dir, dataset = "out-gpt32b", "fineweb-edu"
n_layer, n_embd, n_head, n_kv_head, n_hidden, vocab_size = 64, 5120, 40, 8, 27648, 152064
qkv_bias, rope_theta = True, 1e6
gradient_accumulation_steps, batch_size, block_size = 4, 4, 4096  # 65,536 tokens a step
clip_mode = "running"
learning_rate, warmup_iters, max_iters = 1.5e-4, 200, 10_000
eval_interval, log_interval, save_minutes = 250, 1, 120
