"""DeepSeek-V3's router, which balances the experts without a loss (Wang et al., 2024).

Each expert has a bias that counts in choosing it, but not in its weight. No gradient reaches that bias: after each
step it moves a little, up for the experts that got too few tokens and down for the others.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from minilm.config.model import ModelConfig
from minilm.model.layers import Role


class BiasedRouter(nn.Module):
    bias: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.top_k, self.normalise = config.experts_per_token, config.norm_topk_prob
        self.groups, self.top_groups = config.n_group, config.topk_group or config.n_group
        self.scale = config.routed_scaling_factor
        self.register_buffer("bias", torch.zeros(config.n_experts))
        self.roles = {"bias": Role(init="zeros", group="vectors")}

    def forward(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the chosen experts' weights and indices, [batch, time, top k], and all experts' normalised scores."""
        scores = logits.sigmoid()
        chosen = self._within_best_groups(scores.detach() + self.bias).topk(self.top_k, dim=-1).indices
        weights = scores.gather(-1, chosen)
        return self.scale * (_shares(weights) if self.normalise else weights), chosen, _shares(scores)

    def _within_best_groups(self, scores: Tensor) -> Tensor:
        """Mask all but the best groups, so a token goes to few machines. A group's score sums its best two experts'."""
        if self.top_groups == self.groups:
            return scores
        grouped = scores.unflatten(-1, (self.groups, -1))
        merits = grouped.topk(2, dim=-1).values.sum(dim=-1)
        is_closed = torch.ones_like(merits, dtype=torch.bool).scatter(-1, merits.topk(self.top_groups).indices, False)
        return grouped.masked_fill(is_closed[..., None], -torch.inf).flatten(-2)


def _shares(scores: Tensor) -> Tensor:
    return scores / (scores.sum(dim=-1, keepdim=True) + 1e-20)  # a sigmoid can round to 0


def find_routers(layers: nn.ModuleDict, config: ModelConfig) -> dict[int, BiasedRouter]:
    """Return the biased routers in `layers`, keyed by their rows in `tokens_per_expert`."""
    modules = ((int(index), module) for index, layer in layers.items() for module in layer.modules())
    return {index - config.first_k_dense_replace: each for index, each in modules if isinstance(each, BiasedRouter)}


def move_biases(
    routers: dict[int, BiasedRouter],
    tokens_per_expert: Sequence[Sequence[float]],
    speed: float,
    to_device: Callable[[Tensor], Tensor],
) -> None:
    """Move each bias towards an even load. The counts are the whole step's, so every rank moves its copy alike."""
    counts = torch.tensor([tokens_per_expert[row] for row in routers], dtype=torch.float64)
    directions = to_device((counts.mean(dim=1, keepdim=True) - counts).sign().float())
    torch._foreach_add_([router.bias for router in routers.values()], directions.unbind(), alpha=speed)
