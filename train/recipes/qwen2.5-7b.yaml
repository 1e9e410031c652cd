# Qwen2.5 7B on Ascend, with tensor and pipeline parallelism, without recomputation and with it.
#   torchrun --nproc_per_node 8 -m minilm pretrain --config train/recipes/qwen2.5-7b.yaml --data_path corpus.bin --tokenizer Qwen/Qwen2.5-7B
#   minilm pretrain --config train/recipes/qwen2.5-7b.yaml --dry_run --world_size 8 --target ascend910b
#     7.62B parameters; the fullest rank has 42.3 GiB allocated and 45.1 reserved, of 59.4
#   minilm pretrain --config train/recipes/qwen2.5-7b.yaml --dry_run --world_size 8 --target ascend910b --recompute full
#     7.62B parameters; the fullest rank has 26.9 GiB allocated and 28.9 reserved, of 59.4
preset: qwen2.5-7b
tp: 2
pp: 2
dtype: bfloat16
max_seq_len: 8192
batch_size: 1
global_batch_size: 32
