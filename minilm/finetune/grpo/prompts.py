"""Records as prompts. Each is a row of the batch stream, with room for its longest answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minilm.batch import CountedBatch
from minilm.data.items import BEYOND_A_ROW, Item, Parsed
from minilm.finetune.chat.batches import ExamplePacker
from minilm.finetune.chat.conversations import Builder, Conversation, Message, Unusable
from minilm.finetune.chat.dataset_info import read_conversations
from minilm.finetune.chat.examples import Encoder, Row, Text, length, require_conversation
from minilm.finetune.chat.fields import Shape
from minilm.finetune.chat.parts import parts_of
from minilm.finetune.chat.template import ChatTemplate, Unrenderable


class Prompt(NamedTuple):
    ids: list[int]
    given: str | list[Message]  # as a reward function gets it: text if the record's question is, or else messages
    columns: dict[str, Any]  # the record's other fields, and its `answer` if it has one

    @property
    def question(self) -> str:
        return self.given if isinstance(self.given, str) else self.given[-1]["content"]


class PromptShape(Shape):
    """Reads what `sft` does, and questions without an answer. No field is lost: the reward functions get them all."""

    def read(self, record: Mapping[Any, Any], is_from_arrow: bool) -> tuple[list[Any], tuple[str, ...]]:
        parts = parts_of(*self.cleaned(record, is_from_arrow), self.stage)
        blank_answer = [{"role": "assistant", "content": ""}]
        ((messages, tools, _),) = Builder("sft", self.tags).conversations(
            parts | {"response": parts["response"] or blank_answer}
        )
        last = max((at for at, message in enumerate(messages) if message["role"] == "assistant"), default=0)
        if not last:
            raise Unusable("has no question")
        is_text = messages[last - 1]["role"] == "user" and not (parts["messages"] or isinstance(parts["prompt"], list))
        answer = {"answer": messages[last]["content"]} if messages[last]["content"] else {}
        columns = answer | {str(key): value for key, value in record.items() if key not in ("prompt", "completion")}
        given = messages[last - 1]["content"] if is_text else messages[:last]
        return [Conversation(messages[: last + 1], tools, [last]), Prompt([], given, columns)], ()


read_prompts = partial(read_conversations, stage="grpo", shape=PromptShape)


class PromptEncoder(Encoder):
    """Makes each record an example whose answer is `room` tokens of padding, so that it is sized as under `sft`."""

    def __init__(self, template: ChatTemplate, room: int) -> None:
        super().__init__(template)
        self.room = room

    def examples(self, items: Sequence[Item], seq_len: int | None) -> list[Item]:
        return [self._example(item, seq_len) if require_conversation(item) else item for item in items]

    def longest(self, items: Sequence[Item]) -> list[int]:
        return [length(item.value[0]) for item in self.examples(items, None) if isinstance(item, Parsed)]

    def _example(self, item: Any, seq_len: int | None) -> Item:
        (messages, tools, _), prompt = item.value
        try:
            ids = self.prompt(messages[:-1], tools)
        except Unrenderable as error:
            return item.skipped(str(error))
        padded = np.array(ids + [0] * self.room, np.int32)
        example = [Text(padded, np.arange(len(padded)) >= len(ids), 0, prompt=prompt._replace(ids=ids))]
        return item.skipped(BEYOND_A_ROW) if seq_len and length(example) > seq_len else item._replace(value=[example])


@dataclass(frozen=True, kw_only=True)
class Prompts(CountedBatch):
    prompts: dict[int, Prompt]  # this rank's, by their places in the global batch
    filler: Text  # of no weight, for a rank that has nothing to train on


class PromptPacker(ExamplePacker):
    def batch(self, rows: Sequence[Row], own: slice, may_narrow: bool = False) -> Prompts:
        prompts = {place: text.prompt for place, ((text,),) in list(enumerate(rows))[own]}
        ((first,),) = rows[0]
        return Prompts(**vars(super().batch(rows, own)), prompts=prompts, filler=first._replace(weight=0))
