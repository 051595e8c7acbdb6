"""Qwen2.5-7B's shape, 7.62B parameters, on one H100 or H200 with 128 GB of RAM.

host    7.62B x 14 B = 107 GB (95 GB with clip_mode="running").
device  29 saved inputs x 163,840 tokens x 3,584 x 2 B = 34 GB, and slots for the head of 0.55B x 14 B = 8 GB.
"""

out_dir, dataset = "out-gpt7b", "fineweb-edu"
n_layer, n_embd, n_head, n_kv_head, n_hidden, vocab_size = 28, 3584, 28, 4, 18944, 152064
qkv_bias, rope_theta = True, 1e6
gradient_accumulation_steps, batch_size, block_size = 10, 16, 1024  # 163,840 tokens a step
learning_rate, warmup_iters, max_iters = 3e-4, 200, 10_000
eval_interval, log_interval = 250, 1
