"""Qwen2.5-7B's shape with a context of 524,288 tokens, on one GH200 (96 GB, and 480 GB of RAM).

A block's input is 524,288 x 3,584 x 2 B = 3.8 GB, and there are 29: those that the device cannot hold spill to
the host, beside 7.62B x 14 B = 107 GB of state. Token-wise work runs in 32 tiles of 16,384 tokens.
"""

out_dir, dataset = "out-gpt7b-512k", "fineweb-edu"
n_layer, n_embd, n_head, n_kv_head, n_hidden, vocab_size = 28, 3584, 28, 4, 18944, 152064
qkv_bias, rope_theta = True, 1e7
gradient_accumulation_steps, batch_size, block_size = 1, 1, 524_288
learning_rate, warmup_iters, max_iters = 1e-4, 20, 1000
eval_interval, eval_iters, log_interval = 50, 2, 1
