"""Fine-tunes a chat model on conversations, however few or many. Give your own init_from and dataset.

On a GPU, raise step_tokens to 40k if you can. block_size follows the data, and the learning rate is 2e-5, or ten
times that with --lora_rank=16.
"""

out_dir = "out-chat"
init_from = "HuggingFaceTB/SmolLM2-135M-Instruct"
dataset = "chats"

epochs = 2
step_tokens = 8192
batch_size = 2

warmup_ratio = 0.05
weight_decay = 0.0

eval_interval = 100
log_interval = 1
