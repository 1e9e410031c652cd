"""Conversations, and chat templates with the generation of real ones."""

import json
import random
from contextlib import closing
from itertools import islice

import tokenizers
import torch
import transformers

from minilm import Trainer
from minilm.data.stream import Position
from minilm.finetune.chat.examples import Encoder, usable
from minilm.finetune.chat.fields import Shape
from minilm.finetune.chat.survey import ExampleSurvey
from minilm.finetune.chat.template import ChatTemplate
from minilm.finetune.chat.template_choice import with_template
from minilm.trainer.setup import set_up
from tests.helpers import WORDS, whole

MARKERS = ["<|open|>", "<|close|>", "<|user|>", "<|bot|>"]
PROMPT = "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"

# As SmolLM2's: a system message of its own, and no word of tools. It has `transformers`' tags as well.
PLAIN = (
    "{% if messages[0].role != 'system' %}<|open|>system\nBe brief.<|close|>\n{% endif %}"
    "{% for m in messages %}<|open|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|close|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|close|>{% endif %}{{ '\\n' }}{% endfor %}" + PROMPT
)
# As Qwen2.5's: it encodes the arguments, and a tool speaks in the user's turn.
TOOLS = (
    "{% if tools %}<|open|>system\n{{ tools | tojson }}<|close|>\n{% endif %}"
    "{% for m in messages %}<|open|>{{ 'user' if m.role == 'tool' else m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
    "<|close|>\n{% endfor %}" + PROMPT
)
# As DeepSeek's: the arguments must be a string.
STRING_ARGUMENTS = TOOLS.replace("c.function.arguments | tojson", "'' + c.function.arguments")
# As Qwen3's: only the last answer has its reasoning, even if that is empty.
FORGETFUL = (
    "{% for m in messages %}<|open|>{{ m.role }}\n"
    "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|close|>\n{% endfor %}" + PROMPT
)
# As MiniMind's: the prompt closes the reasoning, so it is no prefix of an answer that has some.
CLOSES_THOUGHT = (
    "{% for m in messages %}<|open|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|close|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|open|>assistant\n<think></think>{% endif %}"
)
# As Llama 3's: a start token, the date, trimmed content, and a prompt whether or not one is asked for.
TRIMS = (
    "{{ bos_token }}{{ strftime_now('%Y') }}{% for m in messages %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "<|open|>{{ m.role }}: {{ m.content | trim }}<|close|>{% endfor %}<|open|>assistant: "
)
# As DeepSeek-R1's: the prompt opens a thought, and a finished turn never shows one.
STRIPS_THOUGHT = (
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|close|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n<think>\n{% endif %}"
)
# As Mistral's: the system's message goes into the last turn, if that is the user's.
MOVES_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}<|open|>{{ m.role }}\n"
    "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
    "{{ m.content }}<|close|>\n{% endfor %}" + PROMPT
)
# As gpt-oss's: reasoning has another key and a channel, the last turn ends otherwise, and only one call is shown.
CHANNELS = (
    "{% for m in messages %}<|open|>{{ m.role }}\n"
    "{% if loop.last and m.thinking %}<|bot|>{{ m.thinking }}<|bot|>{% endif %}"
    "{{ m.content }}{% if m.tool_calls %}{{ m.tool_calls[0].function.name }}{% endif %}"
    "{{ '<|user|>' if loop.last and m.role == 'assistant' else '<|close|>\n' }}{% endfor %}" + PROMPT
)
# As GLM's: a turn ends where the next begins.
ENDLESS = (
    "{% for m in messages %}{{ '<|user|>' if m.role == 'user' else '<|bot|>' }}{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|bot|>{% endif %}"
)
UNMARKED = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def with_markers(definition):
    made = tokenizers.Tokenizer.from_str(definition)
    made.add_special_tokens(MARKERS)
    return made


def turns(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": each} for at, each in enumerate(contents)]


def sentence(rng, most=6):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))


def conversations(count, seed=0):
    rng = random.Random(seed)
    return [{"messages": turns(*(sentence(rng) for _ in range(rng.choice([2, 2, 4]))))} for _ in range(count)]


def pairs(count, seed=0):
    """The chosen answers end with a cat."""
    rng = random.Random(seed)
    return [
        {"prompt": sentence(rng, 4), "chosen": sentence(rng, 3) + " cat", "rejected": sentence(rng, 4) + " tree"}
        for _ in range(count)
    ]


def write_records(path, records):
    path.write_text("".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records), encoding="utf-8")
    return path


def encoder_for(tokenizer, template):
    return Encoder(ChatTemplate(with_template(tokenizer, template)))


def encoded(encoder, record, stage="sft", seq_len=None):
    return encoder.examples([Shape(stage).to_item((1, record, 1), "file", "line")], seq_len)


def marked(encoder, record, stage="sft"):
    """Each text with its targets in brackets; or why there is none."""
    items = encoded(encoder, record, stage)
    survey = ExampleSurvey(encoder, None)
    return [survey.marked(text) for example in usable(items) for text in example] or items[0].reason


def their_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)


def their_loss(model, tokenizer, messages):
    """Of one conversation by itself: the sum over the tokens that the template's own tags mark, and their number."""
    found = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True, return_tensors="pt")
    ids, is_target = found["input_ids"], found["assistant_masks"].bool()
    return model(ids, labels=ids.where(is_target, -100), num_items_in_batch=1).loss, int(is_target.sum())


def their_logits(model, batch):
    """Of a batch, with each of its documents by itself."""
    lengths = batch.document_lengths() or [[batch.tokens.shape[1]]] * len(batch.tokens)
    rows = (row.split(list(own)) for row, own in zip(batch.tokens, lengths, strict=True))
    return torch.stack([torch.cat([model(each[None]).logits[0] for each in documents]) for documents in rows])


def batches_of(config, count):
    with closing(set_up(config).batch_stream().batches(Position())) as batches:
        return [batch for batch, _ in islice(batches, count)]


def gradients_at(step, config):
    trainer = Trainer(config)
    for stats in trainer.steps():
        if stats.step == step:
            found = {name: whole(each.grad) for name, each in trainer.model.named_parameters() if each.requires_grad}
    return found


def assert_close(ours, theirs, tolerance):
    assert ours
    for name, gradient in ours.items():
        assert (gradient - theirs[name]).abs().max() <= tolerance * theirs[name].abs().max(), name
