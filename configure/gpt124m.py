"""GPT-2 small's size, 123.6M parameters, on any GPU with 12 GB.

host    123.6M x 14 B = 1.7 GB.
device  13 saved inputs x 131,072 tokens x 768 x 2 B = 2.6 GB, and logits for 4,096 tokens x 50,304 x 12 B = 2.5 GB.
"""

out_dir, dataset = "out-gpt124m", "fineweb-edu"
n_layer, n_embd, n_head, n_hidden, vocab_size, tie_embeddings = 12, 768, 12, 2048, 50304, True
gradient_accumulation_steps, batch_size, block_size = 8, 16, 1024  # 131,072 tokens a step
learning_rate, warmup_iters, max_iters = 6e-4, 700, 20_000  # 2.6B tokens
eval_interval = 1000
