"""`--init_from`: a run that starts from a pretrained model, and trains all of it or LoRA's adapters."""

import math
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from minilm.config.model import ROPE_DETAILS, model_config, rescaled_rope, usual_length
from minilm.config.settings import SETTINGS, Config, Layer, is_given, is_set, reads_examples, refined, with_defaults
from minilm.config.spec import Spec
from minilm.data.tokenizer import Tokenizer, roles_in
from minilm.errors import InputError, log
from minilm.files import explaining, is_hub_name, user_path
from minilm.finetune import lora
from minilm.finetune.base import base_of, different_run, keep_base
from minilm.finetune.embedding import load_embedding
from minilm.finetune.new_tokens import rows_to_train
from minilm.model.custom import find_embedding
from minilm.model.decoder import Decoder
from minilm.pretrained.model import Pretrained
from minilm.pretrained.model_files import find_base
from minilm.run.folder import RunFolder, keeper_of
from minilm.run.job import Job
from minilm.run.record import RunRecord
from minilm.run.resume import Resume
from minilm.runtime import launcher
from minilm.trainer.hooks import Hooks
from minilm.trainer.initialiser import Initialiser
from minilm.trainer.step import TrainState
from minilm.trainer.task import Inputs, Packing, find_task

_MAY_CHANGE = ("max_seq_len", "rope_theta", "document_mask", "rope_scaling", *ROPE_DETAILS)  # no weight's shape changes
_HIGHEST_RATE = 0.005
LORA_RATE = 4.4  # see `tuning_rate`


class InitFrom(Initialiser):
    _found_base: str | None = None  # finding it reads all its weights, so that is done once

    def fill_settings(self, config: Config, resume: Resume | None) -> Config:
        config = lora.with_lora_defaults(config)
        if config.init_from and not (resume and (resume.is_parent or resume.record.branch)):
            if is_given(config, "init_from") and is_in_own_folder(config.init_from, config):
                raise InputError(
                    f"--init_from {config.init_from} is the run's own folder; omit it to resume, or change --out_dir"
                )
            if not resume or not (resume.record.base or resume.folder.checkpoints.steps()):
                config = _with_pretrained_settings(config)
            elif not resume.record.base and config.init_from != (stored := resume.record.settings["init_from"]):
                # A base may move, since it is known by its checksum.
                raise different_run(resume.folder, f"init_from was {stored}")
        if config.image_max_pixels and not config._vision and launcher.rank() == 0:
            log.warning("image_max_pixels has no effect here, since the model does not see; omit it")
        if config.lora_rank:
            lora.check_targets(config)
        if config.lora_rank and not reads_examples(config):  # SFT and DPO choose their own rates
            config = with_defaults(config, Layer.TASK, {"learning_rate": tuning_rate(config, LORA_RATE)})
        return config

    def inherited(self, config: Config, tokenizer: Tokenizer) -> dict[str, Any]:
        if not config.init_from:
            return super().inherited(config, tokenizer)
        with explaining(f"--init_from {config.init_from}"):
            pretrained = Pretrained(config.init_from)
            inherited, before = pretrained.inherited, pretrained.settings
        shape, context = model_config(config), inherited["context"]
        if (shape.rope_scaling, shape.rope_factor) != (before.get("rope_scaling", "none"), before.get("rope_factor")):
            context = round((shape.rope_original_len or before["rope_original_len"]) * (shape.rope_factor or 1))
        roles = inherited.get("tokenizer", {}) | roles_in(tokenizer.settings)
        return inherited | {"context": context, "tokenizer": roles}

    def trained_tokens(self, config: Config, inputs: Inputs, packing: Packing) -> list[int]:
        if not config.lora_rank:
            return []
        return rows_to_train(config, inputs.tokenizer, inputs.inherited, packing.sampled_tokens)

    def base(self, config: Config, earlier: RunRecord | None) -> dict[str, str]:
        return base_of(config, earlier) if config.lora_rank or find_task(config).needs_first_weights else {}

    def freeze(self, model: nn.Module, spec: Spec, hooks: Hooks) -> dict[str, torch.Size] | None:
        if spec.config.lora_rank and hooks.model_fn:
            raise InputError("LoRA reads its base from init_from again, so it takes no model_fn")
        return lora.add_adapters(cast(Decoder, model), spec) if spec.config.lora_rank else None

    def fill(self, state: TrainState, job: Job, hooks: Hooks) -> None:
        config, runtime, model = state.spec.config, state.runtime, state.model
        source, shapes = job.record.base.get("source", config.init_from), model.shapes
        if job.record.base and (job.resumed or job.record.branch):  # the very weights that the run began with
            source = runtime.on_rank(0, partial(self._find_base, job))
        if config.vision_tower and not job.first_step:
            from minilm.finetune.pictures import load_new_tower

            runtime.on_all(partial(load_new_tower, config.vision_tower, model.parameters, config.seed))
            shapes = {name: shape for name, shape in shapes.items() if not name.startswith("vision.")}

        if source and config.lora_rank:
            runtime.on_all(partial(lora.load_base, source, model.module, state.spec, job.tokenizer))
        elif source:
            _load_pretrained(source, shapes, state, job.tokenizer, is_stock=not hooks.model_fn)
        else:
            super().fill(state, job, hooks)
        if path := config.pretrained_embedding_path:
            name = find_embedding(model.module, state.spec.model.vocab_size)
            runtime.on_all(partial(load_embedding, Path(path), name, shapes, model.parameters))

    def keep(self, job: Job) -> None:
        base = job.record.base
        if base and not is_hub_name(base["source"]):  # a base on the hub is pinned by its revision
            # A stored DPO run can finish on its scores, even if it has lost its reference.
            with suppress(InputError) if job.resumed else nullcontext():
                keep_base(self._find_base(job), job.folder, job.record.id)

    def describe(self, state: TrainState) -> str:
        config = state.spec.config
        text = f", started from {config.init_from}" if config.init_from else ""
        if config.lora_rank:
            trained = sum(shape.numel() for shape in state.model.shapes.values())
            text += f"; frozen{' in NF4' if config.quantize == 'nf4' else ''}, with LoRA of rank {config.lora_rank}"
            text += f" ({trained:,} parameters)"
        return text

    def _find_base(self, job: Job) -> str:
        folder, run_id, branch = job.folder, job.record.id, job.record.branch
        if branch and not job.resumed:
            folder, run_id = RunFolder(branch.parent), branch.parent_id
        self._found_base = self._found_base or find_base(job.record.base, folder, run_id)
        return self._found_base


def tuning_rate(config: Config, scale: float) -> float:
    """Return the peak learning rate for tuning a trained model: `scale` / (width * sqrt(depth)), with a cap."""
    return float(f"{min(scale / (config.dim * config.n_layers**0.5), _HIGHEST_RATE):.2g}")


def is_in_own_folder(source: str, config: Config) -> bool:
    """Tell whether a model lies in the folder that the run would resume or overwrite."""
    place = user_path(source).resolve()
    folders = [place, keeper_of(place), place.parent.parent if place.parent.name == "checkpoints" else None]
    return not config.dry_run and RunFolder(config.out_dir).path.resolve() in folders


def _with_pretrained_settings(config: Config) -> Config:
    """Take the pretrained model's shape and tokenizer, and refuse a setting that its weights do not fit."""
    with explaining(f"--init_from {config.init_from}"):
        pretrained = Pretrained(config.init_from or "", tokenizer=config.tokenizer, eos_token=config.eos_token)
        settings = pretrained.settle({name: getattr(config, name) for name in SETTINGS if is_given(config, name)})
        tokenizer = pretrained.tokenizer()
        if tokenizer is None and not config.dry_run:
            raise InputError("it has no tokenizer.json; give --tokenizer the one that it was trained with")
        if tokenizer and not (pretrained.has_tokenizer or config.vocab_size):
            pretrained.require_tokenizer()  # a larger one is more likely another model's than an extension
        context = pretrained.inherited["context"]
        if not pretrained.run and not is_set(config, "max_seq_len"):
            config = _at_length(config, usual_length(context))
        settings["vocab_size"] = max(settings["vocab_size"], config.vocab_size or 0, _extended_size(config, tokenizer))
        settings["document_mask"] = pretrained.inherited.get("document_mask", False)
        if is_given(config, "rope_scaling"):
            settings |= rescaled_rope(config, settings, context)
        for name, value in settings.items():
            if name not in _MAY_CHANGE and is_given(config, name) and getattr(config, name) != value:
                raise InputError(f"the model's {name} is {value}, not {getattr(config, name)}; omit --{name}")
        config = with_defaults(config, Layer.PRETRAINED, settings)
        # From here on, a name on the hub means one revision.
        config = refined(config, init_from=pretrained.source, _vision=settings.get("_vision"))
        model_config(replace(config, init_from=None))  # now that nothing is left to fill in
    if config._vision or config.vision_tower:
        from minilm.finetune.pictures import with_vision_config

        config = with_vision_config(config)
    if tokenizer is None:
        return config
    named = {"tokenizer": str(pretrained.folder), "eos_token": tokenizer.eos_token, "bos_token": tokenizer.bos_token}
    return with_defaults(config, Layer.DERIVED, named)


def _at_length(config: Config, length: int) -> Config:
    """Default to this sequence length, with fewer sequences in a batch so that a step needs no more memory."""
    halvings = max(0, math.ceil(math.log2(length / Config.max_seq_len)))
    return with_defaults(config, Layer.PRETRAINED, {"max_seq_len": length, "batch_size": Config.batch_size >> halvings})


def _extended_size(config: Config, original: Tokenizer | None) -> int:
    """Return the size of a `--tokenizer` that adds entries to the pretrained model's, or 0 without one."""
    if not (config.tokenizer and original):
        return 0
    given = Tokenizer.load(config.tokenizer, original.eos_token)
    if not original.entries().items() <= given.entries().items():
        raise InputError(
            f"--tokenizer {config.tokenizer} does not keep the ids of the model's own; omit it, "
            "or add your entries to that one, as `add_tokens` does"
        )
    return given.vocab_size


def _load_pretrained(
    source: str, shapes: dict[str, torch.Size], state: TrainState, tokenizer: Tokenizer, is_stock: bool
) -> None:
    """Have each rank read its own parts of the weights. `shapes` are those of the whole model."""
    runtime = state.runtime
    with ExitStack() as stack, explaining(f"--init_from {source}"):
        pretrained = runtime.on_rank(0, lambda: Pretrained(source))
        # One rank chooses the checkpoint for all, since that run may still be saving.
        held = runtime.on_rank(0, lambda: stack.enter_context(pretrained.held()))
        if is_stock:
            pretrained.stock_shape(held)  # refuses a custom model
        found = runtime.on_all(lambda: pretrained.read_grown(held, shapes, state.model.weights(), tokenizer))[0]
        fresh = [name for name in shapes if name not in found]
        if fresh and is_stock:
            raise InputError(f"it has no weights for {fresh[0]}")
    if fresh and runtime.is_main:
        log.warning("%s has nothing for %d tensor(s), such as %s; they start afresh", source, len(fresh), fresh[0])
