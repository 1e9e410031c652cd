"""What a real run shows its model."""

import re
from typing import NamedTuple

from minilm import Batch, Trainer
from tests.helpers import documents


class Seen(NamedTuple):
    """As text, a row to a line, with the special tokens spelt out."""

    trained: str
    validated: str

    def names(self):
        """Of the documents from `named`, in each part."""
        return [set(re.findall(r"#(\w+);", text)) for text in self]


def watch(config, data=None):
    trainer, rows = Trainer(config, data=data), {True: [], False: []}

    def note(model, args):
        if isinstance(args[0], Batch) and (model.training or rows[True]):  # DPO's reference scores all pairs first
            rows[model.training] += map(trainer.tokenizer.decode, args[0].tokens.tolist())

    trainer.model.register_forward_pre_hook(note)
    trainer.fit()
    return Seen("\n".join(rows[True]), "\n".join(rows[False]))


def named(prefix, count):
    """Documents that say their name twice, so that the end of a row cannot hide it."""
    texts = documents(count, seed=prefix)
    return [f"#{prefix}{index}; {text.partition(': ')[2]} #{prefix}{index};" for index, text in enumerate(texts)]
