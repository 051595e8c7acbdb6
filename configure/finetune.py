"""A short fine-tune of a small published model, which a laptop can run. Point init_from and dataset at your own.

host    134.5M x 16 B = 2.2 GB in float32. On a GPU, add --step_tokens=32768 --block_size=4096.
"""

out_dir, init_from = "out-finetune", "HuggingFaceTB/SmolLM2-135M"
gradient_accumulation_steps, batch_size, block_size = 1, 4, 256
learning_rate, warmup_iters, max_iters, weight_decay = 3e-5, 3, 30, 0.0
eval_interval, eval_iters, log_interval = 15, 4, 1
