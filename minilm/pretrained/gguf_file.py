"""`minilm export MODEL FILE.gguf`: one file that llama.cpp runs.

llama.cpp's converter knows a tokenizer by a hash of its ids, so it refuses a new one. We go by how it splits text.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from minilm.config.model import ModelConfig, yarn_attention_factor
from minilm.data.tokenizer import Tokenizer, spelling
from minilm.errors import InputError
from minilm.files import reading, staged
from minilm.model.rope_scaling import scale
from minilm.pretrained.export import exporting, generation_settings, template_to_export, weight_groups
from minilm.pretrained.huggingface import QWEN2_WORDS, family_of
from minilm.pretrained.huggingface_weights import their_name
from minilm.pretrained.model import open_model

try:
    import gguf
except ImportError:
    raise InputError("a .gguf is written by the gguf package; run: pip install 'minilm[gguf]'") from None

_TYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16", "q8_0": "Q8_0"}
_BLOCK = 32  # weights in a row that share a scale in q8_0
# llama.cpp's name for each way to split text before byte-level BPE, by the steps of a tokenizer.json.
_SPLITS = {
    ("GPT-2's words",): "gpt-2",
    ("each digit", "GPT-2's words"): "smollm",
    (QWEN2_WORDS, "bytes"): "qwen2",
    (QWEN2_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|"), "bytes"): "llama-bpe",
}
_SPACE = "\u2581"  # SentencePiece's sign for a space


def export_gguf(
    source: str, out: Path, dtype: str = "float32", overwrite: bool = False, tokenizer_path: str | None = None
) -> str:
    """Write a model as a GGUF file, and return llama.cpp's name for its architecture."""
    saved = open_model(source, tokenizer_path)
    tokenizer = saved.require_tokenizer()
    if out.is_dir() or any(path.is_file() for path in out.parents):
        raise InputError(f"{out} is a folder, or lies in a file; give another name")
    if out.exists() and not _is_an_export(out):
        raise InputError(f"{out} is in the way, and no export of minilm wrote it; move it, or give another name")
    if out.exists() and not overwrite:
        raise InputError(f"{out} exists; give another name, or add --overwrite")
    with saved.held() as held:
        shape = saved.stock_shape(held)
        family = _architecture(shape)
        writer: Any = gguf.GGUFWriter(None, family, use_temp_file=True)
        writer.add_name("minilm")  # never the user's: llama.cpp reads it, and takes a `phi3` for Phi-3's tokenizer
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "float32" else f"MOSTLY_{_TYPES[dtype]}"])
        _describe_model(writer, shape, family, saved.inherited["context"])
        if dtype == "q8_0":
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _describe_tokenizer(writer, tokenizer, shape.vocab_size)
        _describe_roles(writer, tokenizer, generation_settings(tokenizer, shape, saved.inherited))
        # The tensors wait beside the file, since /tmp may be small.
        with exporting(out), staged(out) as stage, (stage / "tensors").open("w+b") as writer.temp_file:
            for group in weight_groups(saved, held, shape, torch.float32):
                for name, weight in _tensors(group, shape, family):
                    kind = gguf.GGMLQuantizationType[_TYPES[_dtype_of(name, weight, dtype)]]
                    writer.add_tensor(name, gguf.quantize(weight.contiguous().numpy(), kind), raw_dtype=kind)
            writer.write_header_to_file(stage / out.name)
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
            writer.close()
            (stage / "tensors").unlink()
    return family


def _dtype_of(name: str, weight: Tensor, wanted: str) -> str:
    if weight.ndim == 1 or "gate_inp" in name:  # llama.cpp wants norms, biases and routers in float32
        return "float32"
    return "float16" if wanted == "q8_0" and weight.shape[-1] % _BLOCK else wanted


def _is_an_export(file: Path) -> bool:
    """Tell whether minilm wrote a file. llama.cpp's converter and quantiser put the first keys in another order."""
    with reading(file), file.open("rb") as opened:
        keys = re.findall(rb"general\.(architecture|name|file_type|type)|\.vocab_size", opened.read(1024))
    return keys[:4] == [b"architecture", b"name", b"file_type", b""]


def _architecture(shape: ModelConfig) -> str:
    """Choose llama.cpp's architecture, which decides the norms, the biases and whether routing weights sum to 1."""
    if shape._vision or family_of(shape) == "deepseek_v3":
        what = "a model that sees" if shape._vision else "DeepSeek-V3's parts"
        raise InputError(f"a GGUF file is not written for {what}; export a folder for llama.cpp's converter")
    if not shape.use_moe:
        return "qwen3" if shape.qk_norm else "qwen2" if shape.qkv_bias else "llama"
    if shape.shared_expert_gate and shape.n_shared_experts:
        if shape.qk_norm or shape.norm_topk_prob:
            raise InputError("llama.cpp has a shared_expert_gate only without qk_norm and norm_topk_prob")
        return "qwen2moe"
    if shape.norm_topk_prob and not shape.n_shared_experts:
        return "qwen3moe" if shape.qk_norm else "llama"
    return "glm4moe"  # the one in which all of these are settings


def _describe_model(writer: Any, shape: ModelConfig, family: str, context: int) -> None:
    writer.add_vocab_size(shape.vocab_size)
    writer.add_context_length(context)
    writer.add_embedding_length(shape.dim)
    writer.add_block_count(shape.n_layers)
    writer.add_feed_forward_length(shape.ffn_dim)
    writer.add_head_count(shape.n_heads)
    writer.add_head_count_kv(shape.n_kv_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    writer.add_layer_norm_rms_eps(shape.norm_eps)
    writer.add_rope_dimension_count(shape.head_dim)
    writer.add_rope_freq_base(shape.rope_theta)
    if shape.use_moe:
        writer.add_expert_count(shape.n_experts)
        writer.add_expert_used_count(shape.experts_per_token)
        writer.add_expert_feed_forward_length(shape.ffn_dim)
        shared = shape.n_shared_experts or int(family == "glm4moe")
        writer.add_expert_shared_count(shared)
        writer.add_expert_shared_feed_forward_length(shared * shape.ffn_dim)
        writer.add_expert_weights_norm(shape.norm_topk_prob)
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SOFTMAX)
    if shape.rope_scaling == "llama3" and family != "llama":
        raise InputError(f"llama.cpp has llama3's rope_scaling only for a Llama, and this is a {family}; yarn works")
    if shape.rope_scaling == "yarn":
        details = shape.rope_slow_turns, shape.rope_fast_turns, shape.rope_attention_factor
        if details != (1, 32, yarn_attention_factor(shape.rope_factor or 1)):
            raise InputError("llama.cpp reads yarn only with the usual turns and attention factor; this has others")
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(shape.rope_factor)
        writer.add_rope_scaling_orig_ctx_len(shape.rope_original_len)


def _tensors(weights: dict[str, Tensor], shape: ModelConfig, family: str) -> Iterator[tuple[str, Tensor]]:
    # Between them, these two architectures have every tensor of ours.
    dense = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, shape.n_layers)
    sparse = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2MOE, shape.n_layers)
    for name, weight in weights.items():
        kind = "bias" if name.endswith(".bias") else "weight"
        key = their_name(name).removesuffix(f".{kind}")
        theirs = dense.get_name(key) or sparse.get_name(key)
        assert theirs, f"llama.cpp has no name for {name}"
        module = theirs.rpartition(".")[2]
        layer = theirs.removesuffix(module)
        if family == "llama" and module in ("attn_q", "attn_k"):  # its RoPE pairs neighbours, not a head's halves
            weight = rearrange(weight, "(head half pair) ... -> (head pair half) ...", half=2, pair=shape.head_dim // 2)
        if family == "glm4moe" and module == "ffn_norm":
            module = "post_attention_norm"
        yield f"{layer}{module}.{kind}", weight.flatten() if module == "ffn_gate_inp_shexp" else weight
        if family == "glm4moe" and module == "ffn_gate_inp":
            yield f"{layer}exp_probs_b.bias", torch.zeros(shape.n_experts)
        if family == "glm4moe" and module.endswith("_exps") and not shape.n_shared_experts:
            # llama.cpp always computes a shared expert, and without weights would add the input itself.
            yield f"{layer}{module.replace('_exps', '_shexp')}.weight", torch.zeros_like(weight[0])
        if module == "token_embd" and family == "qwen2moe" and shape.tie_embeddings:
            yield "output.weight", weight
        if module == "token_embd" and shape.rope_scaling == "llama3":
            frequencies = shape.rope_theta ** -(torch.arange(0, shape.head_dim, 2) / shape.head_dim)
            yield "rope_freqs.weight", frequencies / scale(frequencies, shape)


def _describe_tokenizer(writer: Any, tokenizer: Tokenizer, rows: int) -> None:
    definition = json.loads(tokenizer.definition)
    model, splitting = definition["model"], _way_of_splitting(definition)
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    tokens = {index: token for token, index in tokenizer.entries().items()}
    kinds = dict.fromkeys(tokens, gguf.TokenType.NORMAL)
    for added in definition["added_tokens"]:
        is_special = added["content"] in tokenizer.special_tokens
        kinds[added["id"]] = gguf.TokenType.CONTROL if is_special else gguf.TokenType.USER_DEFINED
    if splitting == "sentencepiece":
        # llama.cpp reads no merges here, but joins first the pair that makes the token with the best score.
        ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(tokens.get(index, ""), len(merges))) for index in range(rows)])
        kinds |= {index: gguf.TokenType.BYTE for index, token in tokens.items() if re.fullmatch("<0x..>", token)}
        writer.add_add_space_prefix(True)
    else:
        writer.add_token_merges([" ".join(merge) for merge in merges])
    writer.add_tokenizer_model("llama" if splitting == "sentencepiece" else "gpt2")
    writer.add_tokenizer_pre("default" if splitting == "sentencepiece" else splitting)
    writer.add_token_list([tokens.get(index, f"[unused {index}]") for index in range(rows)])
    writer.add_token_types([kinds.get(index, gguf.TokenType.UNUSED) for index in range(rows)])


def _way_of_splitting(definition: dict[str, Any]) -> str:
    """Return llama.cpp's name for how a tokenizer splits text. A wrong one would silently give other ids."""
    model, normalizer, first = definition["model"], definition["normalizer"] or {}, definition["pre_tokenizer"] or {}
    steps = tuple(map(_step, first.get("pretokenizers", [first] if first else [])))
    is_bpe = model.get("type") == "BPE" and not (
        model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    )
    rewrites = [each for each in normalizer.get("normalizers", [normalizer]) if each]
    spaces = [
        {"type": "Prepend", "prepend": _SPACE},
        {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
    ]
    if is_bpe and model.get("byte_fallback") and (rewrites, steps) in ((spaces, ()), ([], ("marked spaces",))):
        return "sentencepiece"
    name = _SPLITS.get(steps)
    # llama.cpp composes no characters, so Qwen's tokenizer differs there on text that is not composed already.
    is_unchanged = not rewrites or (name == "qwen2" and rewrites == [{"type": "NFC"}])
    if is_bpe and name and is_unchanged and bool(model.get("ignore_merges")) == (name == "llama-bpe"):
        return name
    raise InputError(
        f"llama.cpp has no way to split text as this {model.get('type')} tokenizer does, and would give other ids; "
        "those of minilm, GPT-2, SmolLM, Qwen and Llama work. Export to a folder instead"
    )


def _step(step: dict[str, Any]) -> str:
    kind = step["type"]
    if kind == "ByteLevel" and not step["add_prefix_space"]:
        return "GPT-2's words" if step.get("use_regex", True) else "bytes"
    if kind == "Digits" and step["individual_digits"]:
        return "each digit"
    if kind == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
        return step["pattern"].get("Regex", "")
    if kind == "Metaspace" and step.get("prepend_scheme") in ("first", "always") and step.get("split") is False:
        return "marked spaces"
    return "something else"


def _describe_roles(writer: Any, tokenizer: Tokenizer, generation: dict[str, Any]) -> None:
    entries, settings = tokenizer.entries(), tokenizer.settings
    declared = {role: entries.get(spelling(settings.get(f"{role}_token")) or "") for role in ("bos", "unk", "pad")}
    starts = (tokenizer.bos_id, declared["bos"], tokenizer.eos_id)
    writer.add_bos_token_id(next(each for each in starts if each is not None))
    writer.add_add_bos_token(tokenizer.bos_id is not None)
    writer.add_eos_token_id(tokenizer.eos_id)
    writer.add_add_eos_token(False)
    if declared["unk"] is not None:
        writer.add_unk_token_id(declared["unk"])
    if declared["pad"] is not None:
        writer.add_pad_token_id(declared["pad"])
    stops = generation["eos_token_id"]
    other_stops = [each for each in (stops if isinstance(stops, list) else [stops]) if each != tokenizer.eos_id]
    for add, stop in zip((writer.add_eot_token_id, writer.add_eom_token_id), other_stops, strict=False):
        add(stop)
    if settings.get("chat_template"):
        writer.add_chat_template(template_to_export(tokenizer, settings))
