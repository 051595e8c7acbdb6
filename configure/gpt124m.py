"""GPT-2 small's size, 123.6M parameters, on any GPU with 12 GB.

host    123.6M x 14 B = 1.7 GB.
device  13 saved inputs x 131,072 tokens x 768 x 2 B = 2.6 GB, and logits for 4,096 tokens x 50,304 x 12 B = 2.5 GB.
"""

out_dir = "out-gpt124m"
dataset = "fineweb-edu"

n_layer = 12
n_embd = 768
n_head = 12
n_hidden = 2048
vocab_size = 50304
tie_embeddings = True

gradient_accumulation_steps = 8  # 131,072 tokens a step
batch_size = 16
block_size = 1024

learning_rate = 6e-4
warmup_iters = 700
max_iters = 20_000  # 2.6B tokens

eval_interval = 1000
