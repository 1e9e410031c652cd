"""Records that another trainer has put into a chat template already, or whose answers it gave an end token."""

import re

from minilm.data.tokenizer import any_of
from minilm.finetune.chat.answers import Rendered
from minilm.finetune.chat.conversations import Conversation, Message
from minilm.finetune.chat.template import ChatTemplate, Unrenderable

# A rendered prompt begins with a special token, and ends by opening the assistant's turn.
_IN_A_TEMPLATE = re.compile(r"\s*(<s>)?\s*(<[|\uff5c]|<start_of_turn>|<bos>|\[INST\])")
_CALLS_THE_ASSISTANT = re.compile(
    r"([|\uff5c>](assistant|model)([|\uff5c]>|<\|\w+\|>)?|\[/INST\])\s*(<think>\s*)?\Z", re.I
)


class Prerendered:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        ends = rf"(?:(?:{any_of({template.end_token, template.tokenizer.eos_token})})\s*)+\Z"
        # Outside a template, an end token that the text only mentions has a space before it.
        self._any_end, self._appended_end = re.compile(ends), re.compile(f"(?<=[^ ]){ends}")

    def text_of(self, conversation: Conversation) -> Rendered | None:
        """Return the text to learn if the record is in this template, or None if it is in none. Refuse any other."""
        *history, answer = conversation.messages
        prompt, template = history[-1]["content"] if history else "", self._template
        if not isinstance(prompt, str) or answer["role"] != "assistant":
            return None
        prompt = prompt.lstrip().removeprefix(template.start_token)
        parted = self._prompt_and_answer(prompt, answer["content"])
        if parted is None:
            if _IN_A_TEMPLATE.match(prompt) and _CALLS_THE_ASSISTANT.search(prompt[-100:]):
                raise Unrenderable("is in another chat template already; give that one as --chat_template")
            return None
        prompt, said = template.start_token + parted[0], _without(self._any_end, parted[1].rstrip())
        if history[1:] or conversation.tools or answer.keys() - {"role", "content"}:
            raise Unrenderable("is partly in the chat template already")
        if not said.strip() or template.end_token in said:
            raise Unrenderable("is in the chat template already, and its answer is blank or has several turns")
        text = prompt + said + template.end_token
        return Rendered(text, [(len(prompt), len(text))])

    def without_end_token(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return message
        return message | {"content": _without(self._appended_end, message["content"])}

    def _prompt_and_answer(self, prompt: str, answer: str) -> tuple[str, str] | None:
        """Return the generation prompt and the answer, or None if the text is not in this template.

        The opening of the assistant's turn may end the prompt, begin the answer, or be left out.
        """
        template = self._template
        opening, (opens, _) = template.before_question.strip(), template.thought_tags
        if not (template.special_tokens.match(prompt) or (opening and prompt.startswith(opening))):
            return None
        call = template.after_question.partition(opens)[0].strip()
        asked = prompt.rstrip().removesuffix(opens).rstrip()
        if call and asked.endswith(call):
            return prompt, answer
        special = template.special_tokens.match(call)
        if not special or not asked.endswith(special[0]):
            return None
        header = call.removeprefix(special[0]).strip()
        answer = answer.lstrip().removeprefix(header).lstrip("\n")
        answer = answer.removeprefix(opens).lstrip("\n") if opens in template.after_question else answer
        return asked.removesuffix(special[0]) + template.after_question.lstrip(), answer


def _without(ending: re.Pattern[str], text: str) -> str:
    found = ending.search(text[-200:])
    return text.removesuffix(found[0]) if found else text
