"""Qwen2.5-7B's shape with a context of 524,288 tokens, on one GH200 (96 GB, and 480 GB of RAM).

A block's input is 524,288 x 3,584 x 2 B = 3.8 GB, and there are 29: those that the GPU cannot hold spill to
the host, beside 7.62B x 14 B = 107 GB of state. Token-wise work runs in 32 tiles of 16,384 tokens.
"""

out_dir = "out-gpt7b-512k"
dataset = "fineweb-edu"

n_layer = 28
n_embd = 3584
n_head = 28
n_kv_head = 4
n_hidden = 18944
vocab_size = 152064
qkv_bias = True
rope_theta = 1e7

gradient_accumulation_steps = 1
batch_size = 1
block_size = 524_288

learning_rate = 1e-4
warmup_iters = 20
max_iters = 1000

eval_interval = 50
eval_iters = 2
log_interval = 1
