# MiniMind's pretraining script, under DDP.
#   torchrun --nproc_per_node 8 -m minilm pretrain --config train/recipes/minimind.yaml --data_path pretrain.jsonl
#   minilm pretrain --config train/recipes/minimind.yaml --dry_run --world_size 8 --target a100-80
#     0.38B parameters; the fullest rank has 29.4 GiB allocated and 30.4 reserved, of 77.6
dim: 1024
n_layers: 32
max_seq_len: 1024
batch_size: 24
accumulation_steps: 32
optimizer: adamw
learning_rate: 2e-4
lr_schedule: cosine
