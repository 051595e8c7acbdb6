"""Fine-tunes a chat model on conversations, however few or many. Give your own init_from and dataset.

On a GPU, raise step_tokens to 40k if you can. With --lora_rank=16, take ten times the learning rate.
"""

out_dir = "out-chat"
init_from = "HuggingFaceTB/SmolLM2-135M-Instruct"
dataset = "chats"

epochs = 2
step_tokens = 8192
block_size = 2048
batch_size = 2

learning_rate = 2e-5
warmup_ratio = 0.05
weight_decay = 0.0

eval_interval = 100
log_interval = 1
