"""Choosing the tokens whose rows train under LoRA, because the data needs them and the base has never learnt them."""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F

from minilm.config.settings import Config, reads_examples, stored_shape
from minilm.data.tokenizer import Tokenizer
from minilm.files import explaining
from minilm.pretrained.merging import plain_shapes
from minilm.pretrained.model import Pretrained
from minilm.run.record import stops_of

# Tokens that never occur all get the same gradient, so their rows of the head end up alike. Tuning moves a special
# token's row only slightly away from the others: in SmolLM2-135M-Instruct the cosine is still 0.993.
_ALIKE_IN_A_BASE, _ALIKE_ONCE_TUNED = 0.9, 0.999


def rows_to_train(config: Config, tokenizer: Tokenizer, inherited: dict[str, Any], used: Collection[int]) -> list[int]:
    """Return the ids of the tokens whose rows must train. `used` are the ids in a sample of the examples."""
    with explaining(f"--init_from {config.init_from}"):
        pretrained = Pretrained(config.init_from or "")
        own, entries = pretrained.tokenizer(tokenizer.eos_token), tokenizer.entries()
        rows = set(entries.values()) - set(own.entries().values() if own else range(pretrained.settings["vocab_size"]))
        if not reads_examples(config):
            return sorted(rows)
        template, chat = tokenizer.settings["chat_template"], inherited["chat"]
        rows |= {entries[token] for token in chat["added_tokens"]}
        special_tokens = {
            entries[token] for token in tokenizer.added_tokens if entries[token] in used or token in template
        }
        is_tuned = chat["end_of_turn"] in stops_of(pretrained.inherited) and not chat["added_tokens"]
        unseen = _alike(pretrained, sorted(special_tokens - rows), _ALIKE_ONCE_TUNED if is_tuned else _ALIKE_IN_A_BASE)
    return sorted(rows | unseen)


def _alike(pretrained: Pretrained, ids: list[int], least_cosine: float) -> set[int]:
    """Return the `ids` whose row in the head is zero, or hardly differs from some other token's."""
    if not ids:
        return set()
    shapes = plain_shapes(stored_shape(pretrained.settings))
    name = "lm_head.weight" if "lm_head.weight" in shapes else "embed_tokens.weight"
    head = torch.empty(shapes[name])
    with pretrained.held() as held:
        pretrained.read(held, shapes, {name: head})
    F.normalize(head, dim=1, out=head)
    cosines = (head[ids] @ head.T).topk(2).values  # the highest is each row's cosine with itself
    return {token for token, (own, other) in zip(ids, cosines.tolist(), strict=True) if other > least_cosine or not own}
