"""Preference tuning of a chat model with DPO. Make the data set with:

python data/prepare.py YOUR_PAIRS.jsonl --pairs=True --out=data/pairs --tokenizer=HuggingFaceTB/SmolLM2-135M-Instruct

The model is its own reference. block_size follows the data, and the learning rate is 1e-6, or ten times that with
--lora_rank=16.
"""

out_dir = "out-dpo"
init_from = "HuggingFaceTB/SmolLM2-135M-Instruct"
dataset = "pairs"

objective = "dpo"
dpo_beta = 0.1

epochs = 1
batch_size = 2  # pairs in a micro-batch
gradient_accumulation_steps = 16

warmup_ratio = 0.1
weight_decay = 0.0

eval_interval = 50
log_interval = 1
