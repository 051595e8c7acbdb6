"""Adapters on gpt-oss-120b's attention, on one GPU of 32 GB with 256 GB of RAM. Point dataset at your own.

host    116.83B frozen x 2 B = 234 GB, and 12M in adapters x 14 B = 0.2 GB.
device  two slots for a block of 3.21B x 2 B = 13 GB, and 37 saved inputs x 32,768 tokens x 2,880 x 2 B = 7 GB.
step    The weights go up twice in a step, 467 GB in all, so more tokens a step cost little more time.
"""

out_dir, init_from, dataset = "out-gpt-oss-120b-lora", "openai/gpt-oss-120b", "fineweb-edu"
lora_rank, lora_alpha = 16, 32
step_tokens, batch_size, block_size = 32_768, 4, 4096
learning_rate, warmup_iters, max_iters, weight_decay = 2e-4, 20, 1000, 0.0
eval_interval, log_interval = 100, 1
