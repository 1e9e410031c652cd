"""The vision config: reading it from a folder of `transformers`, and writing it for an export.

Three classes are known: Qwen3-VL, dense or with experts; Idefics3, which SmolVLM is; and LLaVA, which a decoder
becomes by `--vision_tower`. All three are a decoder of ours behind a tower.
"""

import json
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import transformers

from minilm.data.tokenizer import Tokenizer, template_of
from minilm.errors import InputError, first_line

NEW_PLACEHOLDER = "<|image_pad|>"  # which every tokenizer that minilm trains has
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_TOWERS = {"siglip_vision_model": "Siglip", "clip_vision_model": "CLIP"}
_CLASSES = {"qwen3_vl": "Qwen3VL", "qwen3_vl_moe": "Qwen3VLMoe", "idefics3": "Idefics3", "llava": "Llava"}
_QWEN_DECODERS = {"qwen3_vl_text": "qwen3", "qwen3_vl_moe_text": "qwen3_moe"}
# How our tensors' names begin, and theirs in a file. The empty beginning is the decoder's.
_NAMES = {
    "qwen3": {"vision.tower.": "model.visual.", "lm_head.": "lm_head.", "": "model.language_model."},
    "idefics3": {
        "vision.tower.": "model.vision_model.",
        "vision.projector.0.": "model.connector.modality_projection.proj.",
        "lm_head.": "lm_head.",
        "": "model.text_model.",
    },
    "llava": {
        "vision.tower.": "vision_tower.vision_model.",
        "vision.projector.0.": "multi_modal_projector.linear_1.",
        "vision.projector.2.": "multi_modal_projector.linear_2.",
        "lm_head.": "language_model.lm_head.",
        "": "language_model.model.",
    },
}
# Other ways in which a LLaVA is saved.
_LLAVA_VARIANTS = {
    r"^model\.language_model\.": "language_model.model.",
    r"^model\.(?=vision_tower|multi_modal)": "",
    r"^vision_tower\.(?!vision_model)": "vision_tower.vision_model.",
    r"^lm_head": "language_model.lm_head",
}


@dataclass(frozen=True)
class VisionConfig:
    """The settings of a model's vision tower and image processor. A `ModelConfig` holds them as JSON."""

    config: dict[str, Any]  # the model's config.json, without the decoder's part
    files: dict[str, Any]  # the contents of the processor's files, by name
    sections: list[int] | None = None  # in Qwen, how many of RoPE's frequencies go to time, height and width

    @classmethod
    def parse(cls, text: str) -> "VisionConfig":
        return cls(**json.loads(text))

    def __str__(self) -> str:
        return json.dumps(asdict(self), sort_keys=True)

    @property
    def family(self) -> str:
        return self.config["model_type"].partition("_")[0]

    @property
    def placeholder_id(self) -> int | None:
        """The image token's id, or None if the tower is new to its decoder, whose tokenizer then decides."""
        return self.config.get("image_token_id", self.config.get("image_token_index"))

    def placeholder(self, tokenizer: Tokenizer) -> tuple[str, int]:
        """Return the token whose places a picture's features take, and its id."""
        entries = tokenizer.entries()
        own = (token for token in tokenizer.added_tokens if entries[token] == self.placeholder_id)
        token = NEW_PLACEHOLDER if self.placeholder_id is None else next(own, None)
        if token is None:
            raise InputError(f"the model's image token, {self.placeholder_id}, is no added token of its tokenizer")
        return token, entries[token]

    @property
    def tower_config(self) -> Any:
        settings = self.config["vision_config"]
        kind = {"qwen3": "Qwen3VL", "idefics3": "Idefics3"}.get(self.family) or _TOWERS[settings["model_type"]]
        return getattr(transformers, f"{kind}VisionConfig")(**{k: v for k, v in settings.items() if k != "model_type"})

    @property
    def processor_settings(self) -> dict[str, Any]:
        return self.files.get(PROCESSOR_FILES[1], {}).get("image_processor") or self.files.get(PROCESSOR_FILES[0], {})

    def with_processor(self, settings: dict[str, Any]) -> "VisionConfig":
        whole = self.files.get(PROCESSOR_FILES[1], {})
        nested = {PROCESSOR_FILES[1]: whole | {"image_processor": settings}} if "image_processor" in whole else {}
        return replace(self, files=self.files | {PROCESSOR_FILES[0]: settings} | nested)

    def their_config(self, decoder: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
        """Return the whole model's config.json, given the one that the `decoder` would have by itself."""
        text = {key: value for key, value in decoder.items() if key != "architectures"}
        if self.sections:
            text["model_type"] = f"{self.config['model_type']}_text"
            rope = text.get("rope_scaling", {"rope_type": "default"})
            text["rope_scaling"] = rope | {"mrope_section": self.sections, "mrope_interleaved": True}
        return self.config | {
            "architectures": [f"{_CLASSES[self.config['model_type']]}ForConditionalGeneration"],
            "text_config": text,
            "image_token_index" if self.family == "llava" else "image_token_id": self.placeholder(tokenizer)[1],
            **{key: decoder[key] for key in ("tie_word_embeddings", "torch_dtype")},
        }

    def write_processor(self, folder: Path, tokenizer: Tokenizer) -> None:
        for name, content in self.files.items():
            (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")
        if template := template_of(tokenizer.settings):
            (folder / "chat_template.jinja").write_text(template, encoding="utf-8")

    def their_name(self, name: str) -> str:
        """Return a tensor's name in the whole model's files, given our name or its name in a decoder by itself."""
        name = name.removeprefix("model.")
        return next(new + name.removeprefix(old) for old, new in _NAMES[self.family].items() if name.startswith(old))

    def our_name(self, key: str) -> str:
        for pattern, usual in _LLAVA_VARIANTS.items() if self.family == "llava" else ():
            key = re.sub(pattern, usual, key)
        return next(
            (new + key.removeprefix(old) for new, old in _NAMES[self.family].items() if key.startswith(old)), key
        )


def from_folder(config: dict[str, Any], folder: Path) -> tuple[VisionConfig, dict[str, Any]]:
    """Split a vision-language model's config.json into a vision config and the config.json of its decoder alone."""
    if config.get("model_type") not in _CLASSES:
        raise InputError(
            f"its model_type is {config.get('model_type')!r}, and with a tower minilm has only {', '.join(_CLASSES)}"
        )
    whole = _with_defaults(config)
    decoder, sections = whole.pop("text_config") | {"tie_word_embeddings": whole["tie_word_embeddings"]}, None
    decoder |= {key: whole.pop(key) for key in ("quantization_config", "auto_map") if key in whole}  # to be refused
    if decoder["model_type"] in _QWEN_DECODERS:
        sections = decoder["rope_parameters"].get("mrope_section", [24, 20, 20])
        decoder |= {"model_type": _QWEN_DECODERS[decoder["model_type"]], "norm_topk_prob": True}
    if whole["model_type"] == "llava":
        kind, layer = whole["vision_config"]["model_type"], whole["vision_feature_layer"]
        if kind not in _TOWERS or not isinstance(layer, int) or whole["projector_hidden_act"] != "gelu":
            raise InputError(
                "it is a LLaVA, but not with one layer of a SigLIP or CLIP tower and a projector with GELU"
            )
    return VisionConfig(whole, _processor_files(folder), sections), decoder


def of_tower(folder: Path) -> VisionConfig:
    """Return the vision config of a decoder that is given the tower in `folder` and a new projector."""
    config = json.loads((folder / "config.json").read_bytes())
    kind = str(config.get("model_type")).removesuffix("_vision_model") + "_vision_model"
    if kind not in _TOWERS:
        raise InputError(f"its model_type is {config.get('model_type')!r}, and a tower must be a siglip or a clip")
    tower = _with_defaults(config.get("vision_config", config) | {"model_type": kind}) | {"vision_use_head": False}
    pixels = VisionConfig({}, _processor_files(folder)).processor_settings
    if not pixels:
        raise InputError(f"it has no {PROCESSOR_FILES[0]}")
    has_class_token = kind.startswith("clip")  # the class token is left out
    how = {"vision_feature_select_strategy": "default" if has_class_token else "full"}
    whole = {"model_type": "llava", "vision_config": tower, "vision_feature_layer": -1, **how}
    whole |= {"projector_hidden_act": "gelu", "multimodal_projector_bias": True}
    whole["image_seq_length"] = (tower["image_size"] // tower["patch_size"]) ** 2
    processor = how | {"processor_class": "LlavaProcessor", "patch_size": tower["patch_size"]}
    processor |= {"image_token": NEW_PLACEHOLDER, "num_additional_image_tokens": int(has_class_token)}
    return VisionConfig(
        whole, {PROCESSOR_FILES[0]: pixels | {"processor_class": "LlavaProcessor"}, PROCESSOR_FILES[1]: processor}
    )


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Fill in a config.json with the defaults of `transformers`, so that a later version cannot change a stored run."""
    try:
        whole = json.loads(transformers.AutoConfig.for_model(**config).to_json_string(use_diff=False))
    except Exception as error:  # its checks raise many kinds of exception
        raise InputError(f"transformers cannot read its config.json ({first_line(error)})") from None
    for part in (whole, whole.get("vision_config", {})):
        for key in ("transformers_version", "_name_or_path", "dtype", "torch_dtype", "architectures"):
            part.pop(key, None)
    return whole


def _processor_files(folder: Path) -> dict[str, Any]:
    return {
        name: dict(json.loads((folder / name).read_bytes())) for name in PROCESSOR_FILES if (folder / name).exists()
    }
