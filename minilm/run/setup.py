"""From a `Config` to all that a run needs. Bad input is found here, and nothing is written."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from minilm.config.hardware import Hardware
from minilm.config.layout import Layout, batch_sizes, layout_of
from minilm.config.settings import (
    DRY_RUN_SETTINGS,
    SETTINGS,
    Config,
    has_no_batch_flag,
    has_open_length,
    has_open_micro_batch,
    is_given,
    is_tuning,
    stored_settings,
)
from minilm.config.spec import Spec, resolve, stored_recipe, with_micro_batch
from minilm.data.choices import DataRecord
from minilm.data.held_out import Data, identity, open_data
from minilm.data.notices import warn_about
from minilm.data.packing import Packer, estimate_tokens
from minilm.data.paths import absolute_sources
from minilm.data.source import Source
from minilm.data.sources import check_samples, named_tokenizer, new_tokenizer
from minilm.data.stream import BatchStream
from minilm.data.tokenizer import Tokenizer
from minilm.data.validation import ValidationSet
from minilm.errors import InputError, log
from minilm.files import absolute_path, absolute_unless_hub, is_same_source, is_the_users_own, user_path
from minilm.optim.optimizer import extensions
from minilm.run.folder import Branch, RunFolder, RunRecord
from minilm.run.resume import (
    earlier_schedule,
    fixed_settings,
    newest_sound_step,
    refuse_differences,
    with_earlier_choices,
)
from minilm.runtime import launcher
from minilm.runtime.devices import compiler_problem
from minilm.runtime.group import Runtime, job_size

if TYPE_CHECKING:
    from minilm.data.chat.batches import ExamplePacker, ExampleSet

# From a spec, a kind of device and its usable bytes, the largest micro-batch up to the spec's own that fits.
ChooseMicroBatch = Callable[[Spec, Hardware, int], int]


@dataclass(frozen=True, kw_only=True)
class Setup:
    spec: Spec
    runtime: Runtime
    tokenizer: Tokenizer
    sources: list[Source]
    packer: "Packer | ExamplePacker"
    validation: "ValidationSet | ExampleSet"
    folder: RunFolder
    progress_found: object  # in the folder, to notice a job that trains there before this one starts
    record: RunRecord
    previous: RunRecord | None  # of the run that is resumed
    first_step: int  # of the checkpoint to start from, or 0
    branch: Branch | None

    @property
    def starts_from_trunk(self) -> bool:
        return self.branch is not None and self.first_step == self.branch.step

    def base(self) -> str | None:
        """Collective. Under LoRA or DPO, the very weights that the run began with."""
        if not self.record.base or not (self.previous or self.branch):
            return self.record.base.get("source")
        return self.runtime.on_rank(0, lambda: self.found_base)

    @cached_property
    def found_base(self) -> str:
        """On one rank. Where weights with the base's checksum lie."""
        from minilm.run.base import find_base

        if self.branch and not self.previous:
            return find_base(self.record.base, RunFolder(self.branch.trunk), self.branch.trunk_id)
        return find_base(self.record.base, self.folder, self.record.id)

    def batch_stream(self) -> BatchStream:
        spec, runtime, packer = self.spec, self.runtime, self.packer
        if not isinstance(packer, Packer) and not spec.compile and spec.layout.axes.keys() <= {"ep"}:
            packer = replace(packer, may_narrow=True)  # the compiler and the other axes want one shape
        stream = BatchStream(
            sources=self.sources,
            packer=packer,
            global_batch_size=spec.global_batch_size,
            seed=spec.seed,
            epochs=spec.epochs,
            max_bad_records=spec.max_bad_records,
            num_workers=spec.num_workers,
            dp_rank=runtime.dp_rank,
            dp=runtime.layout.dp,
            padding=spec.padding,
            rank=runtime.rank,
            world_size=runtime.world_size,
            on_rank=runtime.on_rank,
        )
        return replace(stream, on_all=runtime.on_all) if spec.model._sight else stream


def set_up(
    config: Config,
    data: Any = None,
    check_layout: Callable[[Layout], None] | None = None,
    choose_micro_batch: ChooseMicroBatch | None = None,
    make_runtime: Callable[[str, float, Layout], Runtime] = Runtime,
) -> Setup:
    """Collective. What reads samples of the data is done by one rank for all. `data` stands in for `data_path`."""
    _refuse_dry_run_settings(config)
    folder = RunFolder(config.out_dir)
    overwrite = config.overwrite and not launcher.restarts()
    has_batch_size = is_given(config, "batch_size")
    fits_length = has_open_length(config)
    config = with_earlier_choices(config)
    config = config if data is None else replace(config, data_path=[])
    if is_tuning(config):
        from minilm.run import tuning

        tuning.check(config, has_data=bool(config.data_path) or data is not None)

    # What needs no other rank is refused before they connect.
    layout = layout_of(config, job_size())
    if check_layout:
        check_layout(layout)
    if not has_no_batch_flag(config):  # or else the device has a say
        batch_sizes(config, layout)
    runtime = make_runtime(config.device, config.dist_timeout, layout)
    hardware = runtime.on_rank(0, lambda: runtime.hardware)

    previous, progress_found = runtime.on_rank(0, lambda: (folder.run_to_resume(overwrite), folder.state_of_progress()))
    if folder.path.resolve() in (user_path(path).resolve() for path in [*config.data_path, *config.val_path]):
        raise InputError(f"{folder.path} is a data folder, so the run's files would become data; change --out_dir")
    if config.sample_prompt:
        runtime.on_rank(0, lambda: folder.require_ours(folder.samples_file))

    # A new branch goes on from its trunk as a resumed run does from itself: both have an `earlier` record.
    branch, earlier, earlier_folder = None, previous, folder
    if config.branch_from or (previous and previous.branch):
        from minilm.run import branch as branching

        branch, earlier = runtime.on_rank(0, lambda: branching.find(config, previous))
        earlier_folder = folder if previous else RunFolder(branch.trunk)
    stored, fits_length = earlier.data if earlier else None, fits_length and not earlier
    if branch and earlier and not previous:
        stored = branching.data_to_go_on_from(branch, earlier, config)
    named = runtime.on_rank(0, lambda: _find_tokenizer(config, earlier_folder, earlier))
    sources, val_sources, data_record = _open_data(config, runtime, data, named, stored, resumes=bool(previous))
    if branch and earlier and not previous:
        branch = branching.match_sources(branch, earlier, sources, config)

    pictures = {}
    if config._sight and config.stage == "sft":
        from minilm.run.vision import watch_pictures

        pictures["pictures"] = watch_pictures(sources, [] if config.val_path else val_sources, runtime)

    tokenizer = named or runtime.on_rank(0, lambda: new_tokenizer(config, sources))
    vocab_size = config.vocab_size or max(tokenizer.vocab_size, earlier.fixed["vocab_size"] if earlier else 0)
    config = replace(config, vocab_size=vocab_size, eos_token=tokenizer.eos_token, device=runtime.device.type)
    config = replace(config, bos_token=tokenizer.bos_token or ("none" if config.init_from else None))
    inherited = earlier.inherited if earlier else runtime.on_rank(0, lambda: _inherited(config, tokenizer))
    if config.stage != "pretrain":
        settled = runtime.on_rank(0, lambda: tuning.settle_template(config, tokenizer, inherited, earlier))
        changes, tokenizer, inherited = settled
        config = replace(config, **changes)

    if earlier:
        config = replace(config, _markers=tuple(earlier.fixed.get("markers", ())))
        now = fixed_settings(config, layout, tokenizer, sources) | pictures
        refuse_differences(earlier_folder, earlier, now, is_trunk=not previous)
    if (config.vocab_size or 0) < tokenizer.vocab_size:
        raise InputError(f"vocab_size {vocab_size} is below the tokenizer's {tokenizer.vocab_size}; omit it")

    packer: Packer | ExamplePacker
    validation: ValidationSet | ExampleSet
    used_ids: set[int] = set()
    if config.stage == "pretrain":
        packer = Packer(tokenizer, config.max_seq_len, config.document_mask)
        estimate = None if previous else runtime.on_rank(0, lambda: estimate_tokens(sources, tokenizer))
        validation = runtime.on_rank(0, lambda: _look_at_text(config, sources, val_sources, tokenizer))
    else:
        packer, validation, estimate, used_ids = tuning.look_at_examples(
            config, sources, val_sources, tokenizer, inherited, runtime, fits_length
        )
        config = replace(config, max_seq_len=packer.seq_len)
        layout_of(config, runtime.world_size)  # which has to divide that length
    if config.lora_rank and not earlier:
        from minilm.run.new_tokens import rows_to_train

        rows = runtime.on_rank(0, partial(rows_to_train, config, tokenizer, inherited, used_ids))
        config = replace(config, _markers=tuple(rows))
    epoch_tokens = previous.epoch_tokens if previous else estimate
    if epoch_tokens is None and not (config.max_steps or config.max_tokens):
        raise InputError("the data's size is unknown, so the schedule has no length; give --max_steps or --max_tokens")
    if branch and not previous:
        branch = runtime.on_rank(0, partial(branching.with_tokens_read, branch, config, sources, packer, epoch_tokens))
    if branch:
        config = replace(config, branch_from=str(branching.checkpoint_of(branch)), _start=branch.start)

    config, chosen = (config, {}) if previous else _with_device_defaults(config, hardware, epoch_tokens)
    fixed = fixed_settings(config, layout, tokenizer, sources) | pictures
    config = _with_absolute_paths(config)
    auto = earlier.auto if earlier else {}
    recipe = stored_recipe(earlier.recipe) if earlier else None
    spec = resolve(
        config,
        runtime.world_size,
        hardware,
        epoch_tokens=epoch_tokens,
        recipe=replace(recipe, warms_up_again=True) if recipe and branch else recipe,
        auto=auto.get(config.device),
    )
    if spec.dtype == "float16" and hardware.hides_overflow and runtime.is_main:
        log.warning("this chip does not signal an overflow, so float16 may clip gradients unseen; use --dtype float32")
    if spec.compile:
        spec = _try_compiler(spec, runtime, insists=config.compile == "true")

    if config._batch_may_be_padded and has_open_micro_batch(config):
        spec = _fill_the_device(spec, runtime, folder if previous else None, choose_micro_batch)

    first_step = (newest_sound_step(folder, runtime) if previous else 0) or spec.start.step
    if branch and not previous:
        branching.require_steps(branch, spec, epoch_tokens)
    if earlier and first_step:
        before = runtime.on_rank(0, partial(earlier_schedule, earlier_folder, earlier))
        model = replace(spec.model, max_seq_len=earlier.fixed["max_seq_len"])
        spec = replace(spec, extensions=extensions(replace(spec, model=model, **before), spec, first_step))

    if config.learning_rate is None:  # it follows from the length, which a later job may extend
        chosen["learning_rate"] = spec.learning_rate
    if not has_batch_size:  # it may follow from the origin, which a later job does not read
        chosen["batch_size"] = config.batch_size
    if fits_length:
        chosen["max_seq_len"] = config.max_seq_len
    defaults = {name: SETTINGS[name].default for name in stored_settings(config) if SETTINGS[name].default != ()}
    record = RunRecord(
        fixed=fixed,
        auto=auto | {config.device: dict(spec.auto)},
        epoch_tokens=epoch_tokens,
        steps=spec.steps,
        tokenizer_source=config.tokenizer,
        data=data_record,
        owns_tokenizer=runtime.on_rank(0, lambda: folder.owns_tokenizer(tokenizer)),
        recipe=asdict(spec.recipe),
        defaults=defaults | chosen,
        reading=1 if config._reads_as_release_1 else 2,
        inherited=inherited,
        base=runtime.on_rank(0, lambda: tuning.base_of(config, folder, earlier)) if is_tuning(config) else {},
        branch=branch._asdict() if branch else {},
        extensions=list(map(list, spec.extensions)),
        own=earlier.own if earlier else {},
    )
    return Setup(
        spec=spec,
        runtime=runtime,
        tokenizer=tokenizer,
        sources=sources,
        packer=packer,
        validation=validation,
        folder=folder,
        progress_found=progress_found,
        record=replace(record, defaults=previous.defaults, id=previous.id) if previous else record,
        previous=previous,
        first_step=first_step,
        branch=branch,
    )


def _with_device_defaults(
    config: Config, hardware: Hardware, epoch_tokens: int | None
) -> tuple[Config, dict[str, Any]]:
    """Also what was chosen, which the run stores among its defaults."""
    if hardware.is_host and not is_tuning(config):
        return config, {}
    from minilm.config.defaults import device_defaults, with_defaults

    chosen = device_defaults(config, hardware, epoch_tokens)
    if not is_tuning(config):
        return with_defaults(config, chosen), chosen
    from minilm.config.tuning import stage_defaults

    return with_defaults(config, chosen), stage_defaults(config) | chosen


def _fill_the_device(spec: Spec, runtime: Runtime, resumed: RunFolder | None, choose: ChooseMicroBatch | None) -> Spec:
    """The micro-batch for a global batch of our choosing. A resumed run keeps its own, unless that no longer fits."""
    can_choose = choose is not None and runtime.hardware.has_caching_allocator
    largest = spec.global_batch_size if can_choose else spec.batch_size
    if resumed and runtime.hardware.has_caching_allocator:
        with suppress(InputError):  # its config.yaml is lost
            largest = resumed.config().batch_size
    spec = with_micro_batch(spec, largest)
    if choose and can_choose and spec.batch_size > 1:
        usable = min(runtime.on_all(runtime.usable_bytes))
        if runtime.is_main:
            log.warning("a dry run is finding the largest micro-batch that fits")
        return with_micro_batch(spec, runtime.on_rank(0, lambda: choose(spec, runtime.hardware, usable)))
    return spec


def _refuse_dry_run_settings(config: Config) -> None:
    if config.dry_run:
        raise InputError("these settings are a dry run's, and this would train; call minilm.dry_run, or omit --dry_run")
    for name in DRY_RUN_SETTINGS:
        if getattr(config, name):
            hint = "; torchrun --nproc_per_node sets a real run's processes" if name == "world_size" else ""
            raise InputError(f"--{name} belongs to a dry run; add --dry_run, or omit it{hint}")


def _open_data(
    config: Config, runtime: Runtime, rows: Any, tokenizer: Tokenizer | None, stored: DataRecord | None, resumes: bool
) -> Data:
    """The first rank decides how the data is read, and the others read it so."""
    opened: list[Data] = []

    def decide() -> DataRecord:
        opened.append(data := open_data(config, rows, tokenizer, stored, resumes))
        check_samples(data.training, "data_path", config.max_bad_records)
        splits = [own for each, own in zip(data.training, data.validation, strict=False) if each.validates_on_its_split]
        check_samples(data.validation if config.val_path else splits, "val_path", config.max_bad_records)
        return data.record

    def follow() -> str:
        opened[:] = opened or [open_data(config, rows, tokenizer, record)]
        return identity(opened[0].training, config)

    record = runtime.on_rank(0, decide)
    if len(set(runtime.on_all(follow))) > 1:
        raise InputError("the data has different content on different ranks; give all the same, and whole")
    return opened[0]


def _look_at_text(
    config: Config, training: list[Source], validation: list[Source], tokenizer: Tokenizer
) -> ValidationSet:
    """Also warns of what a sample of the data shows."""
    held_out = ValidationSet(validation, tokenizer, config.eval_tokens, config._reads_as_release_1)
    warn_about(training, tokenizer, trains=True)
    if config.val_path:
        warn_about(validation, tokenizer)
    return held_out


def _find_tokenizer(config: Config, folder: RunFolder, previous: RunRecord | None) -> Tokenizer | None:
    """None if one is to be trained."""
    source = config.tokenizer
    has_its_copy = previous and source and is_same_source(source, previous.tokenizer_source)
    if previous and (not source or (has_its_copy and not is_the_users_own(source))):
        own = folder.tokenizer()
        eos_token = config.eos_token or own.eos_token
        return Tokenizer(own.definition, eos_token, config.bos_token, bool(config.parse_special_tokens), own.settings)
    return named_tokenizer(config)


def _inherited(config: Config, tokenizer: Tokenizer) -> dict[str, Any]:
    if not config.init_from:
        return {"tokenizer": tokenizer.roles()}
    from minilm.run.origin import inheritance

    return inheritance(config, tokenizer)


def _with_absolute_paths(config: Config) -> Config:
    """So that the run's config.yaml works from any directory."""
    embedding = config.pretrained_embedding_path
    return replace(
        config,
        data_path=absolute_sources(config.data_path, "data_path"),
        val_path=absolute_sources(config.val_path, "val_path"),
        tokenizer=absolute_unless_hub(config.tokenizer),
        init_from=absolute_unless_hub(config.init_from),
        vision_tower=absolute_unless_hub(config.vision_tower),
        pretrained_embedding_path=embedding and absolute_path(embedding),
    )


def _try_compiler(spec: Spec, runtime: Runtime, insists: bool) -> Spec:
    problem = next(filter(None, runtime.on_all(lambda: compiler_problem(runtime.device))), None)
    if not problem:
        return spec
    if insists:
        raise InputError(f"torch.compile does not work here ({problem}); use --compile false")
    if runtime.is_main:
        log.warning("going on without torch.compile, which does not work here (%s)", problem)
    return replace(spec, compile=False, auto={**spec.auto, "compile": "false"})
