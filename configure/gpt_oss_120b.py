"""All 116.83B parameters of gpt-oss-120b, on one H200 (141 GB) with 1.5 TB of RAM. Point dataset at your own.

host    116.83B x 12 B = 1,402 GB, and three gradient buffers of 3.21B x 2 B = 19 GB.
device  37 saved inputs x 327,680 tokens x 2,880 x 2 B = 70 GB, and slots for a block of 3.21B x 14 B = 45 GB.
step    A token uses only 5.1B parameters, while PCIe and Adam move all of them, so a step must be long. And each
        micro-batch adds to all of a block's fp32 sums, 12 B x 3.21B, so a micro-batch must be large.
"""

out_dir = "out-gpt-oss-120b"
init_from = "openai/gpt-oss-120b"
dataset = "fineweb-edu"

step_tokens = 327_680
batch_size = 8  # 32,768 tokens at a time
block_size = 4096
clip_mode = "running"

learning_rate = 1e-5
warmup_iters = 20
max_iters = 1000
weight_decay = 0.0

eval_interval = 100
log_interval = 1
save_minutes = 240  # a save takes 12 minutes at 2 GB/s
