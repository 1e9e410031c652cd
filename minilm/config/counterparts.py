"""Other tools' flags and their equivalents here, for errors about unknown flags and for docs/migrating.md."""

import re

# By tool: their flags, and ours. Where both sides list equally many, they pair up.
COUNTERPARTS = {
    "MiniMind": {
        "--hidden_size --num_hidden_layers": "`--dim`, `--n_layers`",
        "--save_dir --use_compile --beta": "`--out_dir`, `--compile`, `--dpo_beta`",
        "--save_weight --lora_name": "A run is named by its `--out_dir`, which gets a run folder and no `.pth`",
        "--from_weight": "`--init_from`, with the path of the `.pth`, and `--tokenizer`",
        "--from_resume --ddp --local_rank --disable_db": "No effect: a run always resumes, and the launcher decides",
    },
    "Megatron-LM": {
        "--num-layers --hidden-size --ffn-hidden-size": "`--n_layers`, `--dim`, `--ffn_dim`",
        "--num-attention-heads --num-query-groups --kv-channels": "`--n_heads`, `--n_kv_heads`, `--head_dim`",
        "--group-query-attention": "`--n_kv_heads` alone",
        "--use-rope-scaling --rope-scaling-factor": "`--rope_scaling llama3`, `--rope_factor`",
        "--seq-length --max-position-embeddings": "`--max_seq_len`",
        "--rotary-base --norm-epsilon": "`--rope_theta`, `--norm_eps`",
        "--untie-embeddings-and-output-weights": "`--no_tie_embeddings`",
        "--qk-layernorm --add-qkv-bias": "`--qk_norm`, `--qkv_bias`",
        "--swiglu --normalization --position-embedding-type --disable-bias-linear": (
            "Always SwiGLU, RMSNorm and RoPE, with no other bias"
        ),
        "--attention-dropout --hidden-dropout": "There is no dropout",
        "--init-method-std": "The first weights follow from `--dim`",
        "--num-experts": "`--use_moe --n_experts`",
        "--moe-router-topk --moe-aux-loss-coeff": "`--experts_per_token`, `--aux_loss_weight`",
        "--moe-router-score-function --moe-router-bias-update-rate": "`--scoring_func`, `--bias_update_speed`",
        "--moe-router-enable-expert-bias": "`--scoring_func sigmoid`",
        "--moe-router-num-groups --moe-router-group-topk": "`--n_group`, `--topk_group`",
        "--moe-router-topk-scaling-factor --moe-ffn-hidden-size": "`--routed_scaling_factor`, `--ffn_dim`",
        "--moe-layer-freq": "`--first_k_dense_replace`",
        "--multi-latent-attention": "`--kv_lora_rank` alone",
        "--qk-head-dim --qk-pos-emb-head-dim": "`--qk_nope_head_dim`, `--qk_rope_head_dim`",
        "--mtp-num-layers": "There is no multi-token prediction",
        "--tokenizer-model --tokenizer-type --vocab-file --merge-file": "`--tokenizer`, with a tokenizer.json",
        "--train-data-path --valid-data-path": "`--data_path`, `--val_path`",
        "--reset-attention-mask --reset-position-ids": "`--document_mask`",
        "--micro-batch-size --train-iters": "`--batch_size`, `--max_steps`",
        "--train-samples": "`--max_tokens`, as samples times their length",
        "--rampup-batch-size": "`--branch_from` with a larger `--global_batch_size`",
        "--lr --lr-decay-style": "`--learning_rate`, `--lr_schedule`",
        "--lr-decay-iters --lr-wsd-decay-iters": "`--decay_iters`",
        "--lr-warmup-iters --lr-warmup-fraction": "`--warmup_iters`, a fraction if below 1",
        "--adam-beta1 --adam-beta2": "`--adam_betas`, which takes both",
        "--adam-eps": "It is always 1e-10",
        "--clip-grad --recompute-granularity": "`--grad_clip`, `--recompute`",
        "--recompute-activations": "`--recompute selective`",
        "--bf16 --fp16": "`--dtype bfloat16`, `--dtype float16`",
        "--tensor-model-parallel-size --sequence-parallel": "`--tp`, which is always sequence-parallel",
        "--pipeline-model-parallel-size --context-parallel-size --expert-model-parallel-size": "`--pp`, `--cp`, `--ep`",
        "--num-layers-per-virtual-pipeline-stage": "`--pp_schedule interleaved`, which gives each rank two stages",
        "--cp-comm-type --context-parallel-algo": "`--cp_method`",
        "--use-distributed-optimizer": "`--parallel zero2`",
        "--save --load": "`--out_dir`, where a run also resumes",
        "--finetune --pretrained-checkpoint": "`--init_from`",
        "--eval-iters --exit-duration-in-mins": "`--eval_tokens`, `--max_minutes`",
        "--exit-signal-handler": "A signal always saves",
        "--tensorboard-dir": "`--report_to tensorboard`",
    },
    "DeepSpeed": {
        "--deepspeed --deepspeed_config --zero_optimization --zero_stage": (
            "`--parallel zero2` for stages 1 and 2, and `--parallel fsdp` for stage 3"
        ),
        "--train_batch_size --train_micro_batch_size_per_gpu": "`--global_batch_size`, `--batch_size`",
        "--gradient_accumulation_steps --gradient_clipping": "`--accumulation_steps`, `--grad_clip`",
        "--steps_per_print --scheduler": "`--log_interval`, `--lr_schedule`",
        "--activation_checkpointing --deepspeed_activation_checkpointing": "`--recompute full`",
        "--wall_clock_breakdown --flops_profiler": "`--profile`",
        "--offload_optimizer --offload_param --cpu_optimizer": "There is no offloading; `minilm plan` finds what fits",
        "--num_gpus --num_nodes --hostfile": "The launcher, `torchrun`, starts the processes",
    },
    "The trainer of transformers": {
        "--model_name_or_path --tokenizer_name --output_dir": "`--init_from`, `--tokenizer`, `--out_dir`",
        "--train_file --validation_file --block_size": "`--data_path`, `--val_path`, `--max_seq_len`",
        "--dataset_name --dataset_config_name": "`--data_path hf:NAME:CONFIGURATION`",
        "--per_device_train_batch_size --gradient_accumulation_steps": "`--batch_size`, `--accumulation_steps`",
        "--per_device_eval_batch_size": "Evaluation takes `--batch_size` too",
        "--num_train_epochs --lr_scheduler_type --optim": "`--epochs`, `--lr_schedule`, `--optimizer`",
        "--warmup_steps --warmup_ratio": "`--warmup_iters`, a fraction if below 1",
        "--adam_beta1 --adam_beta2": "`--adam_betas`, which takes both",
        "--adam_epsilon": "It is always 1e-10",
        "--max_grad_norm --gradient_checkpointing": "`--grad_clip`, `--recompute full`",
        "--torch_compile --fsdp --ddp_timeout": "`--compile`, `--parallel fsdp`, `--dist_timeout`",
        "--logging_steps --eval_steps --save_steps": "`--log_interval`, `--eval_interval`, `--save_interval`",
        "--eval_strategy --save_strategy": "`--eval_interval`, `--save_interval`",
        "--save_total_limit --dataloader_num_workers": "`--keep_checkpoints`, `--num_workers`",
        "--overwrite_output_dir": "`--overwrite`",
        "--resume_from_checkpoint": "The run in `--out_dir` resumes by itself, and `--branch_from` takes a checkpoint",
        "--run_name": "A run is named by its `--out_dir`",
        "--do_train --do_eval": "A run always does both",
    },
}


def counterpart(name: str) -> str | None:
    """Return advice on what replaces another tool's flag `--name`, spelt with underscores, or None if it is unknown."""
    for rows in COUNTERPARTS.values():
        for theirs, ours in rows.items():
            names, parts = [flag[2:].replace("-", "_") for flag in theirs.split()], ours.split(", ")
            if name in names:
                are_paired = len(parts) == len(names) and all(re.fullmatch("`[^`]*`", part) for part in parts)
                advice = parts[names.index(name)] if are_paired else ours
                return ("use " + advice if advice.startswith("`") else advice[0].lower() + advice[1:]).replace("`", "")
    return None
