# Mixtral at its full width and context, cut to 12 of its 32 layers for eight devices.
#   torchrun --nproc_per_node 8 -m minilm pretrain --config train/recipes/mixtral.yaml --data_path corpus.bin --tokenizer mistralai/Mixtral-8x7B-v0.1
#   minilm pretrain --config train/recipes/mixtral.yaml --dry_run --world_size 8 --target h100
#     17.68B parameters; the fullest rank has 45.7 GiB allocated and 52.4 reserved, of 77.6
preset: mixtral-8x7b
n_layers: 12
parallel: fsdp
tp: 4
cp: 2
ep: 2
dtype: bfloat16
batch_size: 1
global_batch_size: 8
