# DeepSeek-V3 at its full width, cut to 8 of its 61 layers and 16 of its 256 experts for eight devices.
#   torchrun --nproc_per_node 8 -m minilm pretrain --config train/recipes/deepseek-v3.yaml --data_path corpus.bin --tokenizer deepseek-ai/DeepSeek-V3
#   minilm pretrain --config train/recipes/deepseek-v3.yaml --dry_run --world_size 8 --target h100
#     8.99B parameters; the fullest rank has 57.9 GiB allocated and 59.9 reserved, of 77.6
preset: deepseek-v3
n_layers: 8
first_k_dense_replace: 1
n_experts: 16
tp: 2
pp: 2
ep: 2
pp_schedule: dualpipev
dtype: bfloat16
batch_size: 1
global_batch_size: 16
