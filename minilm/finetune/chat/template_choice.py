"""Choosing a chat template: the given one, the model's own or ChatML, and giving it to the tokenizer."""

import json
import re
from collections.abc import Sequence

import tokenizers

from minilm.data.tokenizer import FILES, Tokenizer, read_settings, template_of
from minilm.errors import InputError, brief
from minilm.files import download, explaining, is_hub_name, user_path
from minilm.finetune.chat.template import ANSWER, QUESTION, ChatTemplate

CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
CHATML = r"""
{%- if tools %}
    {{- '<|im_start|>system\n<tools>\n' + tools | map('tojson') | join('\n') + '\n</tools><|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.reasoning_content %}
        {{- '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}
    {%- endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
{%- endif %}
""".strip()
_SPECIAL_TOKEN = re.compile(r"<[|\uff5c][^<>\s'\"]+>|<[^<>\s'\"]+[|\uff5c]>|<(?:start|end)_of_\w+>")


def is_jinja(given: str) -> bool:
    return "{{" in given or "{%" in given


def read_template(given: str) -> str:
    """Read `--chat_template`: Jinja itself, a file of it, a tokenizer_config.json, or a model's folder or hub name."""
    if is_jinja(given):
        return given
    on_the_hub = "/" in given and is_hub_name(given)
    path = download(given, "tokenizer_config.json", *FILES[2:]) if on_the_hub else user_path(given)
    with explaining(f"--chat_template {given}"):
        if path.is_dir():
            settings = read_settings(path, None)
        elif path.suffix.lower() == ".json":
            settings = dict(json.loads(path.read_bytes()))
        else:
            settings = {"chat_template": path.read_text(encoding="utf-8-sig")}
    template = template_of(settings)
    if not template or not is_jinja(template):
        raise InputError(f"--chat_template {brief(given)} holds no template in Jinja")
    return template


def choose_template(tokenizer: Tokenizer, given: str | None) -> tuple[Tokenizer, list[str]]:
    """Return the tokenizer with the `given` template, its own or ChatML, and the special tokens of a new template."""
    own = template_of(tokenizer.settings)
    if own and given in (None, own):
        return with_template(tokenizer, own), []
    if given is None:
        return with_template(tokenizer, None), list(CHATML_TOKENS)
    # A template may piece its special tokens together, so they are looked for in what it renders too.
    rendered = ChatTemplate(with_template(tokenizer, given)).render([QUESTION, ANSWER, QUESTION], prompting=True)
    special_tokens = list(dict.fromkeys(_SPECIAL_TOKEN.findall(f"{rendered} {given}")))
    return with_template(tokenizer, given, special_tokens), special_tokens


def with_template(tokenizer: Tokenizer, template: str | None, special_tokens: Sequence[str] = ()) -> Tokenizer:
    """Return the tokenizer with the `template` and any `special_tokens` that it lacks. None stands for ChatML."""
    definition = tokenizer.definition
    if template is None:
        template, special_tokens = "{{- bos_token }}\n" + CHATML if tokenizer.bos_token else CHATML, CHATML_TOKENS
    if not set(special_tokens) <= set(tokenizer.special_tokens):
        grown = tokenizers.Tokenizer.from_str(definition)
        grown.add_special_tokens(list(special_tokens))
        definition = grown.to_str()
    settings = tokenizer.settings | {"chat_template": template}
    return Tokenizer(definition, tokenizer.eos_token, tokenizer.bos_token, tokenizer.parses_special_tokens, settings)
