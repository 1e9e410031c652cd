"""The tokens whose rows train under LoRA, because the data needs them and the base has never learnt them."""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F

from minilm.config.settings import Config, stored_shape
from minilm.data.tokenizer import Tokenizer
from minilm.run.base import plain_shapes
from minilm.run.folder import stops_of
from minilm.run.saved import SavedModel, explaining

# Tokens that never occur all get the same gradient, so their rows of the head end up alike. Tuning parts a marker's
# row from the others only slightly: in SmolLM2-135M-Instruct the cosine is still 0.993.
_ALIKE_IN_A_BASE, _ALIKE_ONCE_TUNED = 0.9, 0.999


def rows_to_train(config: Config, tokenizer: Tokenizer, inherited: dict[str, Any], used: Collection[int]) -> list[int]:
    """`used` are the ids in a sample of the examples."""
    with explaining(f"--init_from {config.init_from}"):
        origin = SavedModel(config.init_from or "")
        own, entries = origin.tokenizer(tokenizer.eos_token), tokenizer.entries()
        rows = set(entries.values()) - set(own.entries().values() if own else range(origin.settings["vocab_size"]))
        if config.stage == "pretrain":
            return sorted(rows)
        template, chat = tokenizer.settings["chat_template"], inherited["chat"]
        rows |= {entries[token] for token in chat["added_tokens"]}
        markers = {entries[token] for token in tokenizer.added_tokens if entries[token] in used or token in template}
        is_tuned = chat["end_of_turn"] in stops_of(origin.inherited) and not chat["added_tokens"]
        unseen = _alike(origin, sorted(markers - rows), _ALIKE_ONCE_TUNED if is_tuned else _ALIKE_IN_A_BASE)
    return sorted(rows | unseen)


def _alike(origin: SavedModel, ids: list[int], least_cosine: float) -> set[int]:
    """Those whose row in the head is zero, or hardly differs from some other token's."""
    if not ids:
        return set()
    shapes = plain_shapes(stored_shape(origin.settings))
    name = "lm_head.weight" if "lm_head.weight" in shapes else "embed_tokens.weight"
    head = torch.empty(shapes[name])
    with origin.held() as held:
        origin.read(held, shapes, {name: head})
    F.normalize(head, dim=1, out=head)
    cosines = (head[ids] @ head.T).topk(2).values  # the first is with itself
    return {token for token, (own, other) in zip(ids, cosines.tolist(), strict=True) if other > least_cosine or not own}
