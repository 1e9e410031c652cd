"""A run's extra set-up for a vision-language model: the pictures' size, token and files, and a new tower's weights."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from minilm.config.settings import Config, reads_pictures, refined
from minilm.data.files import FileWatch, fingerprint
from minilm.data.items import Item, Parsed
from minilm.data.source import Source
from minilm.data.tokenizer import Tokenizer, template_of
from minilm.errors import InputError
from minilm.files import at_revision, explaining, is_hub_name
from minilm.finetune.chat.template import ChatTemplate
from minilm.finetune.chat.template_choice import with_template
from minilm.pretrained.huggingface_weights import model_folder, open_tensors, weight_files
from minilm.runtime.group import Runtime
from minilm.runtime.shards import fill
from minilm.trainer.task import Inputs
from minilm.vision.config import NEW_PLACEHOLDER, PROCESSOR_FILES, VisionConfig, of_tower
from minilm.vision.pictures import Picture
from minilm.vision.processor import USUAL_MAX_PIXELS, Processor, showing_pictures
from minilm.vision.records import pictures_in


def with_vision_config(config: Config) -> Config:
    """Settle a new run's vision config, from `--vision_tower` or from the pretrained model."""
    if config.vision_tower and config._vision:
        raise InputError(f"{config.init_from} has a tower already; omit --vision_tower")
    if config.vision_tower:
        with explaining(f"--vision_tower {config.vision_tower}"):
            folder = model_folder(config.vision_tower, *PROCESSOR_FILES)
            if not (folder / "config.json").is_file():
                raise InputError("it is not a folder with a config.json")
            vision = of_tower(folder)
        if is_hub_name(config.vision_tower):  # its weights are to come from the same revision
            config = refined(config, vision_tower=at_revision(config.vision_tower, folder))
    else:
        vision = VisionConfig.parse(config._vision or "")
    if reads_pictures(config) and (vision.processor_settings or not config.dry_run):
        vision = _fit_to_a_row(vision, config)
    return refined(config, _vision=str(vision))


def _fit_to_a_row(vision: VisionConfig, config: Config) -> VisionConfig:
    processor = Processor(vision)
    if config.image_max_pixels:
        return processor.limited(config.image_max_pixels)
    return vision if processor.most_tokens < config.max_seq_len else processor.limited(USUAL_MAX_PIXELS)


def describe_size(config: Config) -> str:
    tokens = Processor(VisionConfig.parse(config._vision or "")).most_tokens
    return f"pictures scaled to at most {tokens:,} tokens (--image_max_pixels)"


def with_placeholder(tokenizer: Tokenizer, vision: str) -> tuple[Tokenizer, int]:
    """Return the tokenizer with a picture's placeholder token and a template that shows it, and that token's id."""
    if VisionConfig.parse(vision).placeholder_id is None and NEW_PLACEHOLDER not in tokenizer.special_tokens:
        tokenizer = with_template(tokenizer, template_of(tokenizer.settings), [NEW_PLACEHOLDER])
    token, token_id = VisionConfig.parse(vision).placeholder(tokenizer)
    template = ChatTemplate(tokenizer)
    if not template.shows_pictures(token):
        tokenizer = with_template(tokenizer, showing_pictures(template.text, token))
    return tokenizer, token_id


def watch_pictures(inputs: Inputs, held_out: Sequence[Source], runtime: Runtime) -> Inputs:
    """Return the inputs with their pictures' files watched and fingerprinted. Every rank must call this."""
    sources = inputs.training
    files = runtime.on_rank(0, lambda: [_picture_files(each, held_out[at : at + 1]) for at, each in enumerate(sources)])
    watched = [replace(source, pictures=FileWatch(own)) for source, own in zip(sources, files, strict=True)]
    pictures = runtime.on_rank(0, lambda: fingerprint(list(chain(*files))))
    return replace(inputs, training=watched, fingerprints=inputs.fingerprints | {"pictures": pictures})


def _picture_files(source: Source, held_out: Sequence[Source]) -> list[Path]:
    """List the picture files that a source names. Of a stream, or data with embedded pictures, read only a sample."""
    records: Iterable[Item] = source.usual_sample
    is_a_stream = source.name.startswith("hf:") or source.corpus.size is None
    holds_its_own = {type(each.content) for each in _pictures(records)} == {bytes}
    if not is_a_stream and not holds_its_own:
        records = chain.from_iterable(each.corpus.items() for each in [source, *held_out])
    shown = tqdm(records, "finding the pictures", unit=" records", leave=False, disable=None, delay=2)
    files = {each.content for each in _pictures(shown) if isinstance(each.content, Path)}
    return sorted(files, key=lambda file: file.parts[::-1])  # the same wherever they lie, and whatever is held out


def _pictures(items: Iterable[Item]) -> Iterator[Picture]:
    return (each for item in items if isinstance(item, Parsed) for each in pictures_in(item.value[0].messages))


def load_new_tower(source: str, weights: Mapping[str, Tensor], seed: int) -> None:
    """Fill a new vision tower with its pretrained weights, and its projector with random ones."""
    with explaining(f"--vision_tower {source}"):
        # The files are the tower's own, or those of a whole SigLIP or CLIP.
        tensors = open_tensors(weight_files(source))
        stored = {f"vision.tower.{key.removeprefix('vision_model.')}": each for key, each in tensors.items()}
        for name in [name for name in weights if name.startswith("vision.tower.")]:
            if name not in stored or stored[name].shape != weights[name].shape:
                raise InputError(f"it has no weights of the shape that config.json calls for in {name}")
            fill(weights[name], stored[name])
    for name, weight in weights.items():
        if name.startswith("vision.projector."):
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            std = 0.2 * weight.shape[1] ** -0.5 if weight.ndim > 1 else 0  # as for the decoder's projections
            fill(weight, std * torch.randn(weight.shape, generator=generator))
