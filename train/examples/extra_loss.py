"""An extra loss term, PaLM's z-loss, with both terms in metrics.jsonl. It takes the flags of `pretrain`."""

import sys

import torch.nn.functional as F
from torch import Tensor

from minilm import Batch, Config, Trainer

WEIGHT = 1e-4


def with_z_loss(logits: Tensor, batch: Batch) -> Tensor:
    """Summed over the targets, like every loss here: the trainer divides by their number on all ranks."""
    logits, targets = logits.flatten(0, 1).float(), batch.targets.flatten()
    language = F.cross_entropy(logits, targets, reduction="sum")
    z_loss = logits.logsumexp(dim=-1).square().sum()
    trainer.log(cross_entropy=language / len(targets), z_loss=z_loss / len(targets))
    return language + WEIGHT * z_loss


if __name__ == "__main__":
    config = Config.from_args(["--out_dir", "out-z-loss", "--max_steps", "100", *sys.argv[1:]])
    trainer = Trainer(config, loss_fn=with_z_loss)
    for stats in trainer.steps():
        trainer.log(z_share=WEIGHT * stats.own["z_loss"] / stats.loss)
