"""Reading records as release 2 did, faults included, since a run that it began must go on with the same batches."""

from collections.abc import Iterable, Mapping
from typing import Any

from minilm.finetune.chat.conversations import Builder, Conversation, Message, Parts
from minilm.finetune.chat.fields import SEEN_NAMES, USUAL_NAMES, Shape

_NAMES = {
    **dict.fromkeys(USUAL_NAMES, ()),
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "question"),
    "query": ("input", "context"),
    "response": ("output", "completion", "response", "answer"),
    **{name: (name,) for name in ("chosen", "rejected", "system", "history", "tools", "images", "videos", "audios")},
}


class EarlyShape(Shape):
    def keys_by_part(self, present: Iterable[Any]) -> dict[str, list[Any]]:
        usual = _NAMES | (SEEN_NAMES if self.sees else {}) | ({"messages": ()} if "prompt" in self.columns else {})
        names = {part: [name for name in own if name not in self.columns.values()] for part, own in usual.items()}
        names |= {part: [name.strip().lower()] for part, name in self.columns.items()}
        return {
            part: [key for name in own for key in present if str(key).strip().lower() == name]
            for part, own in names.items()
        }

    def read(self, record: Mapping[Any, Any], is_from_arrow: bool) -> tuple[list[Conversation], tuple[str, ...]]:
        parts: Parts = {}
        for part, keys in self.keys_by_part(record).items():
            values = [record[key] for key in keys if record[key] is not None]
            parts[part] = next((value for value in values if value != "" and value != []), next(iter(values), None))
        parts["query"] = [] if parts["messages"] or isinstance(parts["prompt"], list) else [parts["query"]]
        parts["response"] = None if parts["messages"] else parts["response"]
        return _EarlyBuilder(self.stage, self.tags, self.sees).conversations(parts), ()


class _EarlyBuilder(Builder):
    def continued(self, prompt: list[Message], answer: list[Message], parts: Parts) -> list[Message]:
        return answer if self.stage == "dpo" and answer[0]["role"] != "assistant" else prompt + answer
