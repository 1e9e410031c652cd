# LLaMA-Factory's full fine-tuning of Qwen3-VL-30B-A3B on conversations with pictures, on two nodes of eight devices.
#   torchrun --nnodes 2 --node_rank $NODE --master_addr $FIRST_NODE --nproc_per_node 8 -m minilm sft --config train/recipes/qwen3-vl-30b.yaml --data_path chats.jsonl
#   minilm sft --config train/recipes/qwen3-vl-30b.yaml --dry_run --world_size 16 --target ascend910c
#     31.07B parameters; the fullest rank has 39.7 GiB allocated and 52.2 reserved, of 59.7
init_from: Qwen/Qwen3-VL-30B-A3B-Instruct
stage: sft
max_seq_len: 16384
image_max_pixels: 262144
parallel: fsdp
cp: 2
dtype: bfloat16
recompute: full
batch_size: 1
global_batch_size: 8
learning_rate: 1e-4
lr_schedule: cosine
warmup_iters: 0.1
