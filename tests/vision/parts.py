"""Small random models that see, made by `transformers`; drawn pictures; and what `transformers` makes of both."""

import random
import zlib

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image, ImageDraw

from tests.finetune.parts import sentence, turns

COLOURS, SHAPES = ("red", "green", "blue", "yellow"), ("circle", "square", "triangle")
QWEN_TOKENS = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
IDEFICS_TOKENS = ["<|im_start|>", "<end_of_utterance>", "<fake_token_around_image>", "<global-img>", "<image>"]
IDEFICS_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
QWEN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As the first Idefics3's, it takes only lists of parts.
IDEFICS_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role }}:{% for p in m.content %}"
    "{% if p.type == 'text' %}{{ p.text }}{% elif p.type == 'image' %}<image>{% endif %}"
    "{% endfor %}<end_of_utterance>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_DECODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
_DECODER |= {"num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 512, "pad_token_id": None}
_TOWER = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"image_size": 32, "patch_size": 8}


def _randomised(model):
    for name, parameter in model.named_parameters():
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        is_gain = "norm" in name.replace("layrnorm", "norm") and name.endswith("weight")
        parameter.data = is_gain + (0.04 if parameter.ndim > 3 else 0.15) * torch.randn(
            parameter.shape, generator=generator
        )
    return model.eval()


def _save_tokenizer(folder, definition, tokens, template, eos):
    inner = tokenizers.Tokenizer.from_str(definition)
    inner.add_special_tokens(tokens)
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=eos, chat_template=template)
    made.save_pretrained(folder)
    return made


def save_qwen(folder, definition, expert_width=None, tied=False):
    made = _save_tokenizer(folder, definition, QWEN_TOKENS, QWEN_TEMPLATE, "<|im_end|>")
    text = _DECODER | {"vocab_size": len(made)}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    if expert_width:
        text |= {"moe_intermediate_size": expert_width, "num_experts": 4, "num_experts_per_tok": 2}
    tower = {"depth": 3, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
    tower |= {"patch_size": 4, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id")
    ids = dict(zip(names, made.convert_tokens_to_ids(QWEN_TOKENS[2:]), strict=True))
    family = "Qwen3VLMoe" if expert_width else "Qwen3VL"
    config = getattr(transformers, f"{family}Config")(
        text_config=text, vision_config=tower, tie_word_embeddings=tied, **ids
    )
    _randomised(getattr(transformers, f"{family}ForConditionalGeneration")(config)).save_pretrained(folder)
    size = {"shortest_edge": 64, "longest_edge": 48 * 48}
    transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size).save_pretrained(folder)


def save_idefics(folder, definition):
    made = _save_tokenizer(folder, definition, IDEFICS_TOKENS, IDEFICS_TEMPLATE, "<end_of_utterance>")
    config = transformers.Idefics3Config(
        text_config=_DECODER | {"model_type": "llama", "vocab_size": len(made)},
        vision_config=_TOWER,
        image_token_id=made.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    _randomised(transformers.Idefics3ForConditionalGeneration(config)).save_pretrained(folder)
    pixels = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    transformers.Idefics3Processor(pixels, made, image_seq_len=4, chat_template=IDEFICS_TEMPLATE).save_pretrained(
        folder
    )


def save_tower(folder, family):
    """With the half for text, as they are published."""
    text = {name: _TOWER[name] for name in list(_TOWER)[:4]} | {"vocab_size": 8, "bos_token_id": 1, "eos_token_id": 2}
    config = getattr(transformers, f"{family}Config")(text_config=text, vision_config=_TOWER)
    _randomised(getattr(transformers, f"{family}Model")(config)).save_pretrained(folder)
    size = (
        {"size": {"shortest_edge": 32}, "crop_size": 32} if family == "CLIP" else {"size": {"height": 32, "width": 32}}
    )
    getattr(transformers, f"{family}ImageProcessorPil")(**size).save_pretrained(folder)


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def figure(colour, shape, rng, side=32):
    image, size = Image.new("RGB", (side, side), "white"), rng.uniform(0.55, 0.85) * side
    x, y, draw = rng.uniform(0, side - size), rng.uniform(0, side - size), ImageDraw.Draw(image)
    if shape == "triangle":
        draw.polygon([(x + size / 2, y), (x + size, y + size), (x, y + size)], colour)
    else:
        (draw.ellipse if shape == "circle" else draw.rectangle)((x, y, x + size, y + size), colour)
    return image


def illustrated(folder, count, seed=0):
    """Conversations with up to two pictures of several sizes, or with none."""
    rng, records = random.Random(seed), []
    for number in range(count):
        names = [f"{seed}-{number}-{index}.png" for index in range(rng.choice([0, 1, 1, 2]))]
        for name in names:
            noise(rng.choice([16, 24, 40]), rng.choice([16, 33]), rng.getrandbits(30)).save(folder / name)
        texts = [sentence(rng, 3) for _ in range(4)]
        texts[0] = "<image>" * len(names[:1]) + texts[0]
        texts[2] += " <image> " * len(names[1:])
        records.append({"messages": turns(*texts), "images": names})
    return records


def their_inputs(folder, messages, images, prompting=False):
    """By their processor; or for Qwen, whose processor needs torchvision, by its two halves."""
    parts = [[{"type": "text", "text": text} for text in each["content"].split("<image>")] for each in messages]
    parts = [[part for text in texts for part in ({"type": "image"}, text)][1:] for texts in parts]
    messages = [
        each | {"content": [part for part in own if part.get("text") != ""]}
        for each, own in zip(messages, parts, strict=True)
    ]
    config, how = (
        transformers.AutoConfig.from_pretrained(folder),
        {"add_generation_prompt": prompting, "tokenize": False},
    )
    if not config.model_type.startswith("qwen"):
        processor = transformers.AutoProcessor.from_pretrained(folder)
        return processor(
            text=processor.apply_chat_template(messages, **how), images=images or None, return_tensors="pt"
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    pixels = (
        transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt") if images else {}
    )
    first, *pieces = tokenizer.apply_chat_template(messages, **how).split("<|image_pad|>")
    counts = [int(grid.prod()) // 4 for grid in pixels.get("image_grid_thw", [])]
    text = first + "".join("<|image_pad|>" * count + piece for count, piece in zip(counts, pieces, strict=True))
    ids = torch.tensor([tokenizer(text).input_ids])
    return {"input_ids": ids, "mm_token_type_ids": (ids == config.image_token_id).int(), **pixels}


def stock(folder):
    kind = transformers.AutoModelForImageTextToText
    model, report = kind.from_pretrained(folder, dtype="float32", output_loading_info=True)
    assert not any(report.values()), report
    return model


def save_qwen_30b_config(folder):
    """The published figures of Qwen3-VL-30B-A3B, without weights or a tokenizer."""
    text = {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4}
    text |= {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    text |= {"vocab_size": 151936, "max_position_embeddings": 262144}
    transformers.Qwen3VLMoeConfig(text_config=text, vision_config={"out_hidden_size": 2048}).save_pretrained(folder)
    size = {"shortest_edge": 65536, "longest_edge": 16777216}
    transformers.Qwen2VLImageProcessorPil(patch_size=16, size=size).save_pretrained(folder)
    return folder
