"""A loss on hidden states: a penalty on the size of a middle block's output. It takes the flags of `pretrain`."""

import sys
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from minilm import Batch, Config, Trainer

WEIGHT = 0.1
kept: dict[str, Tensor] = {}


def keep_output(_block: Any, _inputs: Any, output: tuple[Tensor, Any]) -> None:
    kept["hidden"] = output[0]  # [sequences, time, dim]; beside it is the experts' routing


def with_penalty(logits: Tensor, batch: Batch) -> Tensor:
    """Called after each micro-batch's forward pass. Both terms are summed over the targets."""
    language = F.cross_entropy(logits.flatten(0, 1).float(), batch.targets.flatten(), reduction="sum")
    is_target = batch.targets >= 0
    penalty = (kept.pop("hidden").float().square().mean(dim=-1) * is_target).sum()
    trainer.log(cross_entropy=language / is_target.sum(), penalty=penalty / is_target.sum())
    return language + WEIGHT * penalty


if __name__ == "__main__":
    config = Config.from_args(["--out_dir", "out-hidden-loss", "--max_steps", "100", *sys.argv[1:]])
    trainer = Trainer(config, loss_fn=with_penalty)
    trainer.model.get_submodule(f"layers.{config.n_layers // 2}").register_forward_hook(keep_output)
    trainer.fit()
