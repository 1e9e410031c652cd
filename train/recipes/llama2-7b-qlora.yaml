# Llama 2 7B by QLoRA, on one device.
#   minilm sft --config train/recipes/llama2-7b-qlora.yaml --init_from meta-llama/Llama-2-7b-hf --data_path chats.jsonl
#   minilm sft --config train/recipes/llama2-7b-qlora.yaml --dry_run --target rtx4090
#     6.74B parameters; the fullest rank has 5.2 GiB allocated and 5.5 reserved, of 23.1
preset: llama2-7b
stage: sft
lora_rank: 16
quantize: nf4
max_seq_len: 1024
batch_size: 1
global_batch_size: 16
learning_rate: 2e-4
