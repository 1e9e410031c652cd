"""`minilm chat`: a conversation with a model, in the terminal."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import tee
from pathlib import Path
from typing import Any

from minilm.data.tokenizer import Tokenizer
from minilm.errors import BadPicture, InputError, is_valid_text, log, printable
from minilm.finetune.chat.conversations import Message
from minilm.finetune.chat.examples import Encoder, Text
from minilm.finetune.chat.template import ChatTemplate, Unrenderable, template_of
from minilm.finetune.chat.template_choice import read_template, with_template
from minilm.model.generate import generate
from minilm.pretrained.load import load_saved
from minilm.pretrained.model import Pretrained, open_model


class Chat:
    """A conversation with a saved model. The `sampling` options are passed on to `generate`."""

    def __init__(
        self,
        model: str,
        device: str,
        chat_template: str | None,
        system: str | None,
        parses: bool,
        image: Sequence[str] = (),
        tokenizer: str | None = None,
        **sampling: Any,
    ) -> None:
        saved = open_model(model, tokenizer)
        self.pictures = _open_pictures(image, saved) if image else []  # they go with the first message
        vision = saved.settings["_vision"] if image else None
        self.encoder = chat_encoder(saved.require_tokenizer().parsing(parses), model, chat_template, vision)
        self.stops = [*saved.stops(), end_of_turn(self.encoder)]
        self.context, self.sampling = saved.inherited["context"], sampling
        self.system: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self.history: list[Message] = []
        self.cut_off_by: str | None = None  # what ended the last answer, unless the model did
        self.model, _ = load_saved(saved, device)

    def answer(self, question: str) -> Iterator[str]:
        """Yield the answer a few characters at a time. The history keeps as much of it as the caller consumed."""
        if not is_valid_text(question + "".join(message["content"] for message in self.system)):
            raise InputError("the message is not valid text in this terminal's encoding")
        asked, wanted = self._message(question), self.sampling["max_new_tokens"]
        room = min(wanted, self.context // 4)
        prompt = encode_chat(self.encoder, [*self.system, asked], self.context, self.history, room)
        most = min(wanted, self.context - len(prompt.ids))
        options: dict[str, Any] = self.sampling | {"max_new_tokens": most, "context": self.context}
        if prompt.pictures:
            options["pictures"] = (self.encoder.placeholders.shown(prompt.ids, prompt.pictures),)
        ids, tokenizer = prompt.ids.tolist(), self.encoder.template.tokenizer
        new = generate(self.model, ids, tokenizer.eos_id, tokenizer.vocab_size, other_stops=self.stops, **options)
        tokens, again = tee(new)

        answer = {"role": "assistant", "content": ""}
        self.history += [asked, answer]
        for piece in tokenizer.decode_stream([], tokens):
            answer["content"] += piece
            yield piece
        limit = f"--max_new_tokens {wanted}" if most == wanted else "the end of the model's context"
        self.cut_off_by = limit if len(list(again)) == most else None

    def _message(self, question: str) -> Message:
        if self.history or not self.pictures:
            return {"role": "user", "content": question}
        from minilm.vision.records import PLACEHOLDER, content_of

        texts = question.split(PLACEHOLDER)
        texts = texts if len(texts) == len(self.pictures) + 1 else [*[""] * len(self.pictures), question]
        return {"role": "user", "content": content_of(self.pictures, texts)}

    def print_answer(self, question: str) -> None:
        for text in self.answer(question):
            if sys.stdout.isatty():  # a model's output must not send control codes to the terminal
                text = "".join(each if each in "\n\t" else printable(each) for each in text)
            print(text, end="", flush=True)
        print(flush=True)
        if self.cut_off_by:
            log.warning("(cut off by %s)", self.cut_off_by)

    def converse(self) -> None:
        """Answer each line of input. Ctrl-C ends an answer; at the prompt it ends the conversation, as Ctrl-D does."""
        is_interactive = sys.stdin.isatty()
        if is_interactive:
            with suppress(ImportError):
                import readline  # noqa: F401 (with it, `input` has editing and a history)
            log.warning("Ctrl-C stops an answer, /clear forgets the conversation, and Ctrl-D or /exit leaves")
        while True:
            try:
                line = input("> " if is_interactive else "").strip()
            except UnicodeDecodeError:
                raise InputError("the input is not valid text in this terminal's encoding") from None
            except (EOFError, KeyboardInterrupt):
                print(end="\n" if is_interactive else "")
                return
            if line in ("/exit", "/quit"):
                return
            if line == "/clear":
                self.history.clear()
            elif line:
                try:
                    self.print_answer(line)
                except KeyboardInterrupt:
                    print()
                except InputError as error:
                    log.warning("%s", error)


def chat_encoder(tokenizer: Tokenizer, model: str, given: str | None = None, vision: str | None = None) -> Encoder:
    """Return an encoder with the `given` chat template or the tokenizer's own, and refuse a `model` that has none."""
    template = read_template(given) if given else template_of(tokenizer.settings)
    if template is None:
        raise InputError(
            f"{model} has no chat template, so it has not learnt to chat; "
            "`minilm sft` teaches it, and `minilm generate` continues a text as it is"
        )
    return Encoder(ChatTemplate(with_template(tokenizer, template)), vision)


def end_of_turn(encoder: Encoder) -> int:
    return encoder.template.tokenizer.entries()[encoder.template.end_token]


def encode_chat(
    encoder: Encoder, messages: Sequence[Message], context: int, history: list[Message] | None = None, room: int = 0
) -> Text:
    """Encode the prompt that asks for an answer to the last of the `messages`.

    A `history` goes just before that message. Its oldest turns are removed from it, to leave `room` for the answer.
    """
    *before, asked = messages
    if asked["role"] == "assistant":
        raise InputError("the last message is the assistant's, so there is nothing to answer")
    history = history or []
    for dropped in range(0, len(history) + 1, 2):
        try:
            prompt = encoder.prompt_with_pictures([*before, *history[dropped:], asked])
        except Unrenderable as error:
            raise InputError(f"the conversation is {error}") from None
        if len(prompt.ids) + room <= context:
            break
    if (tokens := len(prompt.ids)) >= context:
        raise InputError(f"the message takes {tokens:,} tokens, and the model's context has {context:,}; shorten it")
    if dropped:
        log.warning("(the context is full, so the oldest %d message(s) are forgotten)", dropped)
        del history[:dropped]
    return prompt


def _open_pictures(paths: Sequence[str], saved: Pretrained) -> list[Any]:
    if not saved.settings.get("_vision"):
        raise InputError(f"{saved.source} does not see; omit --image, or teach it by `minilm sft --vision_tower`")
    from minilm.vision.pictures import Picture

    pictures = []
    for path in paths:
        try:
            pictures.append(Picture.of(path, [Path()]))
            pictures[-1].size()
        except BadPicture as error:
            raise InputError(f"--image {path[:200]}: {error}") from None
    return pictures
