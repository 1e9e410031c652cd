"""Which picture of a record belongs where in its messages.

A message with pictures ends up with a list of parts as its content, which is what chat templates expect.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from minilm.errors import BadPicture
from minilm.vision.pictures import Picture

PLACEHOLDER = "<image>"
_KINDS, _KEYS = ("image", "image_url", "input_image"), ("image", "image_url", "path", "url", "value")


def with_placeholders(content: Any) -> tuple[Any, list[Any]]:
    """Replace image parts by placeholders. Return the content, and each placeholder's picture or else None."""
    if not isinstance(content, list) or not all(isinstance(part, Mapping) for part in content):
        return content, []
    parts: list[Any] = []
    held: list[Any] = []
    for part in content:
        if str(part.get("type")).startswith(("video", "audio", "input_audio")):
            raise BadPicture("has a video or a sound")
        if part.get("type") in _KINDS:
            parts.append({"text": PLACEHOLDER})
            held.append(next((part[key] for key in _KEYS if part.get(key) is not None), None))
        else:
            parts.append(part)
            held += [None] * str(part.get("text", part.get("value"))).count(PLACEHOLDER)
    return parts, held


def attach(messages: list[dict[str, Any]], listed: Any, folders: Sequence[Path]) -> list[Picture]:
    """Put the pictures into the messages, in place, and return them. A bare placeholder takes the next one `listed`."""
    waiting = list(listed) if isinstance(listed, list | tuple) else [listed] if listed else []
    found: list[Picture] = []
    for message in messages:
        first, *texts = message["content"].split(PLACEHOLDER)
        held = message.pop("pictures", None) or [None] * len(texts)
        if texts and message["role"] in ("assistant", "system"):
            raise BadPicture("a picture is in an answer or in the system's message")
        if len(held) != len(texts) or sum(each is None for each in held) > len(waiting):
            raise BadPicture(f"has more {PLACEHOLDER} placeholders than pictures")
        pictures = [Picture.of(waiting.pop(0) if each is None else each, folders) for each in held]
        if pictures:
            message["content"] = content_of(pictures, [first, *texts])
        found += pictures
    if waiting:
        raise BadPicture(f"has more pictures than {PLACEHOLDER} placeholders")
    return found


def content_of(pictures: Sequence[Picture], texts: Sequence[str]) -> list[dict[str, Any]]:
    """Return a message's content as parts, with one picture between each two texts."""
    parts: list[dict[str, Any]] = [{"type": "text", "text": texts[0]}]
    for picture, text in zip(pictures, texts[1:], strict=True):
        parts += [{"type": "image", "picture": picture}, {"type": "text", "text": text}]
    return [part for part in parts if part.get("text") != ""]


def pictures_in(messages: Sequence[Mapping[str, Any]]) -> list[Picture]:
    parts = (part for message in messages if isinstance(message["content"], list) for part in message["content"])
    return [part["picture"] for part in parts if "picture" in part]
