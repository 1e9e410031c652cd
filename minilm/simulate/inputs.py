"""What a dry run takes from its data, a pretrained model or a parent run, as a real job would."""

from dataclasses import replace

from minilm.config.settings import Config, has_open_length, reads_examples
from minilm.data.sources import named_tokenizer
from minilm.errors import AbsentData, InputError
from minilm.pretrained.model import Pretrained
from minilm.run.branch import new_branch
from minilm.run.record import Branch
from minilm.run.resume import find_resume
from minilm.trainer.setup import layered, measure_epoch


def follow_inputs(config: Config, notes: list[str]) -> tuple[Config, int | None, Branch | None, int]:
    """Return the settings, an epoch's tokens, the branch, and how many rows of a frozen embedding train.

    Add what had to be assumed to the `notes`. Data that is here, and that a run would refuse, is refused.
    """
    config = replace(config, dry_run=True)
    parent = find_resume(config)
    config, epoch_tokens, branch, new_rows = layered(config, parent), None, None, 0
    if parent:
        branch, new_rows = new_branch(config, parent.record), len(parent.record.trained_tokens)
    elif config.init_from and config.lora_rank:
        new_rows = _new_rows(config)
    is_length_open = has_open_length(config)
    if config.data_path:
        try:
            if not (parent or _has_a_tokenizer(config)):
                raise AbsentData("its tokenizer is not at hand")
            config, epoch_tokens, branch = measure_epoch(config, parent, branch)
        except AbsentData as error:
            notes.append(f"The data was not sized ({error}), so it is assumed to be plentiful.")
    if is_length_open and not epoch_tokens:
        notes.append(
            "A run fits its rows to the examples, which are not at hand; if they are longer, give --max_seq_len."
        )
    return replace(config, init_from=None, branch_from=None, dry_run=False), epoch_tokens, branch, new_rows


def _has_a_tokenizer(config: Config) -> bool:
    """Tell whether the run's tokenizer can be loaded here, or is one that it would train."""
    try:
        return bool(named_tokenizer(config)) or not (config.init_from or reads_examples(config))
    except InputError:
        return False


def _new_rows(config: Config) -> int:
    """Estimate how many rows of the embedding LoRA will train: the tokenizer's new entries, and ChatML's two."""
    pretrained = Pretrained(config.init_from or "")
    has_template = pretrained.inherited.get("tokenizer", {}).get("chat_template") and not config.chat_template
    added = (config.vocab_size or 0) - pretrained.settings["vocab_size"]
    return added + (2 if reads_examples(config) and not has_template else 0)
