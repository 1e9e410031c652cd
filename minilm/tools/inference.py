"""`minilm.generate`, `evaluate` and `score`: the commands `generate` and `eval`, for a model that is in memory."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, overload

from torch import nn

from minilm.config.model import usual_length
from minilm.config.settings import Config, coerce
from minilm.data.sources import check_samples, open_given, open_sources
from minilm.data.tokenizer import Tokenizer
from minilm.errors import InputError, brief, is_valid_text
from minilm.finetune.chat.conversations import Message, strings_in
from minilm.model.custom import GenerationConfig, generation_config_of
from minilm.model.generate import generate_rows
from minilm.scores.tasks import open_tasks
from minilm.tools.chat import chat_encoder, encode_chat, end_of_turn
from minilm.tools.evaluation import measure_text, score_tasks

Messages = Sequence[Message]


@overload
def generate(model: nn.Module, tokenizer: Tokenizer, prompts: str | Messages, **flags: Any) -> str: ...
@overload
def generate(model: nn.Module, tokenizer: Tokenizer, prompts: Sequence[str | Messages], **flags: Any) -> list[str]: ...
def generate(  # type: ignore[misc]
    model: nn.Module,
    tokenizer: Tokenizer,
    prompts: Any,
    *,
    max_new_tokens: int = 200,
    temperature: float = 0.8,
    top_k: int = 0,
    top_p: float = 0.95,
    seed: int | None = None,
    parse_special_tokens: bool | None = None,
    max_seq_len: int | None = None,
) -> str | list[str]:
    """Return a text with its continuation, or the assistant's answer to a list of messages.

    Given a list of such prompts, run them as one batch and return a list.
    """
    generation = _generation_config(model, tokenizer)
    if not (max_new_tokens >= 0 and temperature >= 0 and top_k >= 0 and 0 <= top_p <= 1 and 0 <= (seed or 0) <= 2**63):
        raise InputError("max_new_tokens, temperature, top_k and seed must be at least 0, and top_p from 0 to 1")
    is_one = isinstance(prompts, str | Mapping) or _is_messages(prompts)
    prompts = [prompts] if is_one else list(prompts)
    for prompt in prompts:
        if not (isinstance(prompt, str) or _is_messages(prompt)) or not all(map(is_valid_text, strings_in(prompt))):
            raise InputError(
                f"a prompt must be valid text, or a list of messages with a role each, not {brief(prompt)}"
            )
    context = coerce("max_seq_len", max_seq_len or generation.context)
    stops = {tokenizer.eos_id, *generation.stops}

    # A tuned model's tokenizer may parse special tokens, but a message that spells one stays text, as in `chat`.
    encoder = None
    if any(map(_is_messages, prompts)):
        encoder = chat_encoder(tokenizer.parsing(bool(parse_special_tokens)), "the model")
        stops.add(end_of_turn(encoder))
    tokenizer = tokenizer if parse_special_tokens is None else tokenizer.parsing(parse_special_tokens)
    ids = []
    for prompt in prompts:
        if encoder and _is_messages(prompt):
            ids.append(encode_chat(encoder, prompt, context).ids.tolist())
        else:
            ids.append(tokenizer.encode_prompt(prompt))

    sampling = max_new_tokens, temperature, top_k, top_p, seed
    steps = list(generate_rows(model, ids, tokenizer.vocab_size, *sampling, context=context, stops=stops))
    results = []
    for row, prompt in enumerate(prompts):
        new = [step[row] for step in steps if step[row] not in stops]
        if isinstance(prompt, str):
            results.append(prompt + "".join(tokenizer.decode_stream(ids[row], new)))
        else:  # an answer ends with the context, beyond which the model would lose the question
            results.append("".join(tokenizer.decode_stream([], new[: context - len(ids[row])])))
    return results[0] if is_one else results


def _is_messages(prompt: Any) -> bool:
    is_a_list = isinstance(prompt, list | tuple) and len(prompt) > 0
    return is_a_list and all(isinstance(each, dict) and "role" in each for each in prompt)


def evaluate(
    model: nn.Module,
    tokenizer: Tokenizer,
    data: Any,
    *,
    max_seq_len: int | None = None,
    text_field: str | None = None,
    encoding: str | None = None,
    quoting: str = "auto",
) -> dict[str, float]:
    """Return the figures of `minilm eval --json`. `data` is what `data_path` takes, or rows as for a `Trainer`."""
    generation = _generation_config(model, tokenizer)
    config = Config(
        data_path=data if _is_paths(data) else (),
        max_seq_len=max_seq_len or usual_length(generation.context),
        text_field=text_field,
        encoding=encoding,
        quoting=quoting,
        parse_special_tokens=tokenizer.parses_special_tokens or None,
    )
    sources = (
        open_sources(config, "data_path", tokenizer) if config.data_path else [open_given(config, data, tokenizer)]
    )
    check_samples(sources, "data_path", config.max_bad_records)
    return measure_text(model, tokenizer, sources, config)


def score(
    model: nn.Module,
    tokenizer: Tokenizer,
    tasks: Any,
    *,
    limit: int | None = None,
    max_seq_len: int | None = None,
    encoding: str | None = None,
    quoting: str = "auto",
    max_bad_records: float = Config.max_bad_records,
) -> dict[str, dict[str, float]]:
    """Return the `scores` of `minilm eval --json`. `tasks` is a benchmark's name or a path, or a list of them."""
    generation = _generation_config(model, tokenizer)
    length = coerce("max_seq_len", max_seq_len or generation.context)
    if limit is not None and not (isinstance(limit, int) and limit > 0):
        raise InputError(f"limit must be a whole number above 0, not {brief(limit)}")
    config = Config(eval_tasks=tasks, encoding=encoding, quoting=quoting, max_bad_records=max_bad_records)
    return score_tasks(model, tokenizer, open_tasks(config.eval_tasks, config, limit=limit), length)


def _is_paths(data: Any) -> bool:
    """Tell whether `data` is paths and not texts. A string that looks like a file's name counts, even if mistyped."""
    if not isinstance(data, list | tuple):
        return isinstance(data, str | os.PathLike)
    words = [each for each in data[:2] if isinstance(each, str)]  # in a mix, a weight comes before the first path
    return any(isinstance(each, os.PathLike) for each in data[:2]) or any(
        os.path.exists(word) or re.fullmatch(r"hf:\S+|\S+\.(jsonl?|txt|csv|tsv|parquet|arrow|bin|gz|zst)", word)  # noqa: PTH110 (pathlib's may raise)
        for word in words
    )


def _generation_config(model: nn.Module, tokenizer: Tokenizer) -> GenerationConfig:
    if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
        raise InputError(f"the model must be an nn.Module from tokens to logits, not this {type(model).__name__}")
    if not isinstance(tokenizer, Tokenizer):
        raise InputError(f"the tokenizer must be that of `load` or of a Trainer, not this {type(tokenizer).__name__}")
    return generation_config_of(model)
