"""What a dry run takes from a pretrained model or a parent run, as a real job would."""

from contextlib import suppress
from dataclasses import replace

from minilm.config.settings import Config, has_open_length, reads_examples, refined
from minilm.config.spec import FROM_ZERO, Start
from minilm.errors import InputError
from minilm.finetune.sft import length_for_a_dry_run
from minilm.pretrained.model import Pretrained
from minilm.run.branch import new_branch
from minilm.run.resume import find_resume
from minilm.trainer.setup import layered


def follow_earlier_models(config: Config, notes: list[str]) -> tuple[Config, Start, int]:
    """Return the settings, where the run starts, and how many rows of a frozen embedding train. Add to the `notes`."""
    config = replace(config, dry_run=True)
    parent = find_resume(config)
    config, start, new_rows = layered(config, parent), FROM_ZERO, 0
    is_length_unknown = has_open_length(config)
    if parent:
        start, new_rows = new_branch(config, parent.record).start, len(parent.record.trained_tokens)
    elif config.init_from:
        if is_length_unknown and config.data_path:
            with suppress(InputError):  # a dry run needs no data
                config, is_length_unknown = refined(config, max_seq_len=length_for_a_dry_run(config)), False
        new_rows = _new_rows(config) if config.lora_rank else 0
    if is_length_unknown:
        notes.append(
            "A run fits its rows to the examples, which are not at hand; if they are longer, give --max_seq_len."
        )
    return replace(config, init_from=None, branch_from=None, dry_run=False), start, new_rows


def _new_rows(config: Config) -> int:
    """Estimate how many rows of the embedding LoRA will train: the tokenizer's new entries, and ChatML's two."""
    pretrained = Pretrained(config.init_from or "")
    has_template = pretrained.inherited.get("tokenizer", {}).get("chat_template") and not config.chat_template
    added = (config.vocab_size or 0) - pretrained.settings["vocab_size"]
    return added + (2 if reads_examples(config) and not has_template else 0)
