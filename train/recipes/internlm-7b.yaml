# InternLM 7B on Megatron's token files, under ZeRO-2.
#   torchrun --nproc_per_node 8 -m minilm pretrain --config train/recipes/internlm-7b.yaml --data_path corpus.bin --tokenizer tokenizer.json
#   minilm pretrain --config train/recipes/internlm-7b.yaml --dry_run --world_size 8 --target a100-80
#     7.32B parameters; the fullest rank has 33.4 GiB allocated and 40.6 reserved, of 77.6
preset: internlm-7b
split: 949,50,1
parallel: zero2
dtype: float16
recompute: full
batch_size: 8
global_batch_size: 64
optimizer: adamw
learning_rate: 1.5e-4
min_lr: 1e-5
lr_schedule: cosine
decay_iters: 320000
max_steps: 500000
warmup_iters: 0.01
weight_decay: 0.01
