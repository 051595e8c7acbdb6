"""gpt-oss-120b teaches adapters on gpt-oss-20b, on one GPU of 24 GB with 80 GB of RAM. Point dataset at your own.

The teacher scores the sequences before the first step, in its published 65 GB, and is freed before the student loads.
Its 32 likeliest ids take 260 bytes of disk for each target.
"""

out_dir = "out-distill"
init_from = "openai/gpt-oss-20b"
dataset = "fineweb-edu"

objective = "distill"
teacher = "openai/gpt-oss-120b"
teacher_top_k = 32

lora_rank = 16
lora_alpha = 32

step_tokens = 32_768
batch_size = 2
block_size = 2048

learning_rate = 2e-4
warmup_ratio = 0.03
max_iters = 1000
weight_decay = 0.0

eval_interval = 100
log_interval = 1
