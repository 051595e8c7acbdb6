"""Qwen2.5-14B's shape, 14.77B parameters, on one H100 or H200 with 256 GB of RAM.

host    14.77B x 14 B = 207 GB (182 GB with clip_mode="running").
device  49 saved inputs x 98,304 tokens x 5,120 x 2 B = 49 GB, and slots for the head of 0.78B x 14 B = 11 GB.
"""

out_dir, dataset = "out-gpt14b", "fineweb-edu"
n_layer, n_embd, n_head, n_kv_head, n_hidden, vocab_size = 48, 5120, 40, 8, 13824, 152064
qkv_bias, rope_theta = True, 1e6
gradient_accumulation_steps, batch_size, block_size = 6, 8, 2048  # 98,304 tokens a step; under 49k, the GPU waits
learning_rate, warmup_iters, max_iters = 2e-4, 200, 10_000
eval_interval, log_interval = 250, 1
