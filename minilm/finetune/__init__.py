"""Training that starts from a pretrained model: `--init_from`, LoRA, SFT and DPO."""
