"""A new attention layer: a sliding window, with a learnt gate on each head. It takes the flags of `pretrain`."""

import sys

import torch
from torch import Tensor, nn

from minilm import Attention, Config, Decoder, ModelConfig, Trainer


class GatedWindow(Attention):
    def __init__(self, config: ModelConfig, window: int = 64) -> None:
        super().__init__(config)
        self.window, self.gate = window, nn.Parameter(torch.zeros(config.n_heads))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        places = torch.arange(k.shape[2], device=k.device)
        distance = places[-q.shape[2] :, None] - places
        near = (distance >= 0) & (distance < self.window)
        out = super().attend(q, k, v, near if mask is None else near & mask)
        return out * (2 * self.gate.sigmoid())[:, None, None]


def model_fn(config: Config) -> Decoder:
    return Decoder(config, attention=GatedWindow)


if __name__ == "__main__":
    config = Config.from_args(["--out_dir", "out-window", "--max_steps", "100", *sys.argv[1:]])
    Trainer(config, model_fn=model_fn).fit()
