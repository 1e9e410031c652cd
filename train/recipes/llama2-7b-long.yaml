# Llama 2 7B at eight times its context, with ring attention.
#   torchrun --nproc_per_node 8 -m minilm pretrain --config train/recipes/llama2-7b-long.yaml --data_path corpus.bin --init_from meta-llama/Llama-2-7b-hf
#   minilm pretrain --config train/recipes/llama2-7b-long.yaml --dry_run --world_size 8 --target a100-80
#     6.74B parameters; the fullest rank has 32.1 GiB allocated and 35.8 reserved, of 77.6
preset: llama2-7b
max_seq_len: 32768
rope_scaling: yarn
rope_factor: 8
document_mask: true
parallel: zero2
tp: 2
cp: 4
cp_method: ring
dtype: bfloat16
batch_size: 1
global_batch_size: 8
learning_rate: 2e-5
