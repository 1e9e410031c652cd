"""The commands that use a saved model."""

from itertools import chain
from pathlib import Path
from typing import Any

from minilm.cli.printing import say
from minilm.config.settings import coerce
from minilm.errors import InputError, is_valid_text
from minilm.model.generate import generate as continue_prompt
from minilm.pretrained.adapter import export_adapter
from minilm.pretrained.export import export as export_folder
from minilm.pretrained.load import load_saved
from minilm.pretrained.model import open_model
from minilm.tools.chat import Chat
from minilm.tools.replay import replay as run_again


def generate(
    model: str, prompt: str, tokenizer: str | None, parse_special_tokens: Any, device: str, **sampling: Any
) -> None:
    if not is_valid_text(prompt):
        raise InputError("--prompt is not valid text in this terminal's encoding")
    saved = open_model(model, tokenizer)
    decoder, vocabulary = load_saved(saved, device)
    if parse_special_tokens is not None:
        vocabulary = vocabulary.parsing(coerce("parse_special_tokens", parse_special_tokens))
    ids = vocabulary.encode_prompt(prompt)
    sampling |= {"context": saved.inherited["context"], "other_stops": saved.stops()}
    new_ids = continue_prompt(decoder, ids, vocabulary.eos_id, vocabulary.vocab_size, **sampling)
    for text in chain([prompt], vocabulary.decode_stream(ids, new_ids)):
        print(text, end="", flush=True)
    print()


def chat(prompt: str | None, parse_special_tokens: Any, **flags: Any) -> None:
    conversation = Chat(parses=coerce("parse_special_tokens", parse_special_tokens or False), **flags)
    if prompt is None:
        conversation.converse()
    else:
        conversation.print_answer(prompt)


def export(model: str, out: Path, dtype: str, tokenizer: str | None, overwrite: bool, adapter: bool) -> None:
    if out.suffix.lower() == ".gguf":
        if adapter:
            raise InputError("a .gguf is written merged; omit --adapter, or give a folder")
        from minilm.pretrained.gguf_file import export_gguf  # gguf is an extra

        kind = f"model in llama.cpp's {export_gguf(model, out, dtype, overwrite, tokenizer)} layout"
    elif dtype == "q8_0":
        raise InputError(f"q8_0 is a type of llama.cpp's; give a file such as {out.name}.gguf")
    else:
        kind = (export_adapter if adapter else export_folder)(model, out, dtype, overwrite, tokenizer)
    say(f"wrote {out}, a {kind}")


def replay(incident: Path, device: str) -> None:
    print(run_again(incident, device))
