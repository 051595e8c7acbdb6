"""A short fine-tune of a small published model, which a laptop can run. Point init_from and dataset at your own.

host    134.5M x 16 B = 2.2 GB in float32. On a GPU, add --step_tokens=32768 --block_size=4096.
"""

out_dir = "out-finetune"
init_from = "HuggingFaceTB/SmolLM2-135M"
dataset = "stdlib"  # Python's own source

gradient_accumulation_steps = 1
batch_size = 4
block_size = 256

learning_rate = 3e-5
warmup_iters = 3
max_iters = 30
weight_decay = 0.0

eval_interval = 15
eval_iters = 4
log_interval = 1
