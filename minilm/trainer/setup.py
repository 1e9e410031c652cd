"""`set_up` turns a `Config` into a `Job`. Bad input is found here, and nothing is written.

Every rank runs all of it. The first rank reads the folder and samples the data, and shares the results.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from minilm.config.defaults import with_device_intervals, with_stage_defaults
from minilm.config.hardware import Hardware
from minilm.config.layout import Layout, batch_sizes, layout_of
from minilm.config.settings import (
    DRY_RUN_SETTINGS,
    Config,
    Layer,
    has_no_batch_flag,
    has_open_micro_batch,
    layer_of,
    may_pad_batch,
    refined,
    starts_from_scratch,
    stored_settings,
)
from minilm.config.spec import FROM_ZERO, Spec, resolve, with_micro_batch
from minilm.data.choices import DataRecord
from minilm.data.held_out import Data, open_data
from minilm.data.paths import absolute_sources
from minilm.data.sources import check_samples, named_tokenizer, new_tokenizer
from minilm.data.tokenizer import Tokenizer
from minilm.data.waiting import waiting
from minilm.errors import InputError, log
from minilm.files import absolute_path, absolute_unless_hub, is_same_source, is_the_users_own, user_path
from minilm.leaves import SCORER, load_leaf
from minilm.run import branch as branching
from minilm.run.folder import RunFolder
from minilm.run.job import Job
from minilm.run.record import Branch, RunRecord, fixed_parts
from minilm.run.resume import Resume, find_resume, newest_sound_step
from minilm.runtime.devices import HOST, compiler_problem
from minilm.runtime.group import Runtime, job_size
from minilm.trainer.hooks import NO_HOOKS, Hooks
from minilm.trainer.initialiser import find_initialiser
from minilm.trainer.task import Inputs, Packing, Task, find_task

# Given a spec, a kind of device and its usable bytes, returns the largest micro-batch that fits, up to the spec's.
ChooseMicroBatch = Callable[[Spec, Hardware, int], int]


def set_up(
    config: Config,
    rows: Any = None,
    hooks: Hooks = NO_HOOKS,
    choose_micro_batch: ChooseMicroBatch | None = None,
    make_runtime: Callable[[str, float, Layout], Runtime] = Runtime,
) -> Job:
    """Decide everything that a job needs. `rows` are data given from Python, in place of `data_path`."""
    # The settings, as far as they need no data and no device.
    _refuse_dry_run_settings(config)
    folder = RunFolder(config.out_dir)
    progress_found = folder.state_of_progress()  # before any decision that another job could make untrue
    resume = find_resume(config)
    config = layered(config, resume, has_rows=rows is not None)
    task, initialiser = find_task(config), find_initialiser(config)

    # The other ranks, and the folder. What needs no other rank is refused before they connect.
    runtime = make_runtime(config.device, config.dist_timeout, _checked_layout(config, hooks))
    hardware, resume = runtime.on_rank(0, lambda: (runtime.hardware, resume))
    earlier = resume.record if resume else None  # the record of the resumed run, or of a new branch's parent
    resumed = earlier if resume and not resume.is_parent else None  # the same, unless it is a parent's
    runtime.on_rank(0, lambda: _check_folder(folder, config, resumes=bool(resumed)))
    if resumed:
        runtime.on_all(folder.require_shared)
    branch = runtime.on_rank(0, lambda: _find_branch(config, resume))
    scorer = load_leaf(SCORER)(config, runtime) if config.eval_tasks else None
    config = refined(config, eval_tasks=scorer.entries) if scorer else config

    # The data and the tokenizer, which must be those of the earlier run.
    config, inputs = _open_inputs(config, rows, resume, branch, runtime)
    config, inputs = task.prepare(config, inputs, earlier, runtime)
    if resume:
        now = refined(_with_absolute_paths(config), global_batch_size=batch_sizes(config, runtime.layout)[1])
        resume.require_same_run(fixed_parts(now, inputs.data, inputs.fingerprints))

    # How the data becomes batches, and how many there are.
    config, packing, epoch_tokens, branch = _pack(config, inputs, task, resume, branch, runtime)
    if epoch_tokens is None and not (config.max_steps or config.max_tokens):
        raise InputError("the data's size is unknown, so the schedule has no length; give --max_steps or --max_tokens")
    if not resumed:
        config = task.with_default_batch(with_device_intervals(config, hardware), hardware, epoch_tokens)

    # Every remaining choice.
    config = refined(_with_absolute_paths(config), branch_from=branch and str(branching.checkpoint_of(branch)))
    spec = _resolve(config, runtime, hardware, epoch_tokens, earlier, branch)
    find_tokens = partial(initialiser.trained_tokens, config, inputs, packing)
    tokens = earlier.trained_tokens if earlier else runtime.on_rank(0, find_tokens)
    data_tokens = runtime.on_rank(0, lambda: _data_tokens(config, packing, earlier, branch))
    spec = replace(spec, trained_tokens=tuple(tokens), data_tokens=data_tokens)
    spec = _fill_the_device(spec, runtime, resumed, choose_micro_batch)
    if branch and not resumed:
        branching.require_steps(branch, spec, epoch_tokens)
    first_step = (newest_sound_step(folder, runtime) if resumed else 0) or spec.start.step
    if resume and first_step:
        spec = replace(spec, extensions=resume.extensions(spec, first_step))

    record = replace(
        _record(spec, inputs, epoch_tokens, resume),
        branch=branch,
        base=runtime.on_rank(0, lambda: initialiser.base(config, earlier)),
        owns_tokenizer=runtime.on_rank(0, lambda: folder.owns_tokenizer(inputs.tokenizer)),
    )
    return Job(
        spec=spec,
        runtime=runtime,
        tokenizer=inputs.tokenizer,
        sources=inputs.training,
        packer=packing.packer,
        validation=packing.validation,
        scorer=scorer,
        folder=folder,
        progress_found=progress_found,
        record=record,
        resumed=resumed,
        first_step=first_step,
    )


def layered(config: Config, resume: Resume | None, has_rows: bool = False) -> Config:
    """Fill what the user left out from the earlier run, then the stage, then the weights that the run starts from."""
    if resume:
        config = resume.fill_settings(config)
    if has_rows:
        config = replace(config, data_path=[])
    config = with_stage_defaults(config)
    task = find_task(config)
    task.check(config, has_data=has_rows or bool(config.data_path))
    return task.fill_settings(find_initialiser(config).fill_settings(config, resume))


def measure_epoch(
    config: Config, parent: Resume | None, branch: Branch | None
) -> tuple[Config, int | None, Branch | None]:
    """Size the data as `set_up` does for a new run, without a device, a folder or other ranks.

    Return the `layered` settings with what the data decides, an epoch's tokens, and the branch's place in its epochs.
    """
    runtime, task = Runtime.alone(HOST), find_task(replace(config, teacher=None))  # whose weights are not needed
    sized, inputs = _open_inputs(config, None, parent, branch, runtime)
    sized, inputs = task.prepare(sized, inputs, parent.record if parent else None, runtime)
    sized, _, epoch_tokens, branch = _pack(sized, inputs, task, parent, branch, runtime)
    return replace(sized, device=config.device), epoch_tokens, branch


def _refuse_dry_run_settings(config: Config) -> None:
    if config.dry_run:
        raise InputError("these settings are a dry run's, and this would train; call minilm.dry_run, or omit --dry_run")
    for name in DRY_RUN_SETTINGS:
        if getattr(config, name):
            hint = "; torchrun --nproc_per_node sets a real run's processes" if name == "world_size" else ""
            raise InputError(f"--{name} belongs to a dry run; add --dry_run, or omit it{hint}")


def _checked_layout(config: Config, hooks: Hooks) -> Layout:
    layout = layout_of(config, job_size())
    hooks.check_layout(layout)
    if not has_no_batch_flag(config):  # otherwise the batch depends on the device
        batch_sizes(config, layout)
    return layout


def _check_folder(folder: RunFolder, config: Config, resumes: bool) -> None:
    folder.require_usable(resumes)
    if folder.path.resolve() in (user_path(path).resolve() for path in [*config.data_path, *config.val_path]):
        raise InputError(f"{folder.path} is a data folder, so the run's files would become data; change --out_dir")
    if config.sample_prompt:
        folder.require_ours(folder.samples_file)


def _find_branch(config: Config, resume: Resume | None) -> Branch | None:
    if resume and resume.is_parent:
        return branching.new_branch(config, resume.record)
    return branching.resumed_branch(config, resume.record.branch) if resume and resume.record.branch else None


def _open_inputs(
    config: Config, rows: Any, resume: Resume | None, branch: Branch | None, runtime: Runtime
) -> tuple[Config, Inputs]:
    """Open the data and the tokenizer, or train one, and add what they decide to the settings."""
    earlier, stored = (resume.record, resume.record.data) if resume else (None, None)
    if resume and resume.is_parent and branch:
        stored = branching.data_to_go_on_from(branch, resume.record, config)
    named = runtime.on_rank(0, lambda: _find_tokenizer(config, resume))
    data = _open_data(config, runtime, rows, named, stored, resumes=bool(resume and not resume.is_parent))
    tokenizer = named or runtime.on_rank(0, lambda: new_tokenizer(config, data.training))
    config = refined(
        config,
        vocab_size=config.vocab_size or max(tokenizer.vocab_size, earlier.settings["vocab_size"] if earlier else 0),
        eos_token=tokenizer.eos_token,
        bos_token=tokenizer.bos_token or ("none" if config.init_from else None),
        device=runtime.device.type,
    )
    find_inherited = partial(find_initialiser(config).inherited, config, tokenizer)
    return config, Inputs(
        training=data.training,
        validation=data.validation,
        tokenizer=tokenizer,
        data=data.record,
        inherited=earlier.inherited if earlier else runtime.on_rank(0, find_inherited),
        fingerprints={"tokenizer": tokenizer.fingerprint()},
    )


def _find_tokenizer(config: Config, resume: Resume | None) -> Tokenizer | None:
    """Return the earlier run's tokenizer, or the one that the settings name, or None if a new one must be trained."""
    source = config.tokenizer
    has_its_copy = resume and source and is_same_source(source, resume.record.settings.get("tokenizer"))
    if resume and (not source or (has_its_copy and not is_the_users_own(source))):
        own = resume.folder.tokenizer()
        eos_token = config.eos_token or own.eos_token
        return Tokenizer(own.definition, eos_token, config.bos_token, bool(config.parse_special_tokens), own.settings)
    return named_tokenizer(config)


def _open_data(
    config: Config, runtime: Runtime, rows: Any, tokenizer: Tokenizer | None, stored: DataRecord | None, resumes: bool
) -> Data:
    """Open the data. The first rank decides how it is read, and the others follow."""
    opened: list[Data] = []

    def decide() -> DataRecord:
        opened.append(data := open_data(config, rows, tokenizer, stored, resumes))
        check_samples(data.training, "data_path", config.max_bad_records)
        splits = [own for each, own in zip(data.training, data.validation, strict=False) if each.validates_on_its_split]
        check_samples(data.validation if config.val_path else splits, "val_path", config.max_bad_records)
        return data.record

    def follow() -> str:
        opened[:] = opened or [open_data(config, rows, tokenizer, record)]
        return opened[0].record.identity(config)

    record = runtime.on_rank(0, decide)
    if len(set(runtime.on_all(follow))) > 1:
        raise InputError("the data has different content on different ranks; give all the same, and whole")
    return opened[0]


def _pack(
    config: Config, inputs: Inputs, task: Task, resume: Resume | None, branch: Branch | None, runtime: Runtime
) -> tuple[Config, Packing, int | None, Branch | None]:
    """Return the settings with the rows' length, the packing, an epoch's tokens, and a new branch's place in them."""
    if (config.vocab_size or 0) < inputs.tokenizer.vocab_size:
        raise InputError(
            f"vocab_size {config.vocab_size} is below the tokenizer's {inputs.tokenizer.vocab_size}; omit it"
        )
    packing = task.packing(config, inputs, runtime)
    if packing.packer.seq_len != config.max_seq_len:
        config = refined(config, max_seq_len=packing.packer.seq_len)
    if resume and not resume.is_parent:
        return config, packing, resume.record.epoch_tokens, branch
    epoch_tokens = runtime.on_rank(0, packing.epoch_tokens)
    if resume and branch:
        branch = runtime.on_rank(0, partial(branching.follow_data, branch, resume.record, inputs.data, config))
        branch = runtime.on_rank(
            0, partial(branching.with_tokens_read, branch, config, inputs.training, packing.packer, epoch_tokens)
        )
    return config, packing, epoch_tokens, branch


def _with_absolute_paths(config: Config) -> Config:
    """Make the stored settings work from any directory."""
    embedding = config.pretrained_embedding_path
    return refined(
        config,
        data_path=absolute_sources(config.data_path, "data_path"),
        val_path=absolute_sources(config.val_path, "val_path"),
        tokenizer=absolute_unless_hub(config.tokenizer),
        init_from=absolute_unless_hub(config.init_from),
        vision_tower=absolute_unless_hub(config.vision_tower),
        pretrained_embedding_path=embedding and absolute_path(embedding),
    )


def _resolve(
    config: Config,
    runtime: Runtime,
    hardware: Hardware,
    epoch_tokens: int | None,
    earlier: RunRecord | None,
    branch: Branch | None,
) -> Spec:
    """Resolve the settings with the earlier run's recipe, and check that the compiler works."""
    recipe, auto = (earlier.recipe, earlier.auto.get(config.device)) if earlier else (None, None)
    spec = resolve(
        config,
        runtime.world_size,
        hardware,
        epoch_tokens=epoch_tokens,
        recipe=replace(recipe, warms_up_again=True) if recipe and branch else recipe,
        auto=auto,
        start=branch.start if branch else FROM_ZERO,
    )
    if spec.dtype == "float16" and hardware.hides_overflow and runtime.is_main:
        log.warning("this chip does not signal an overflow, so float16 may clip gradients unseen; use --dtype float32")
    problem = spec.compile and next(filter(None, runtime.on_all(lambda: compiler_problem(runtime.device))), None)
    if not problem:
        return spec
    if config.compile == "true":
        raise InputError(f"torch.compile does not work here ({problem}); use --compile false")
    if runtime.is_main:
        log.warning(
            "going on without torch.compile, which fails here (%s); mend that, or give --compile false", problem
        )
    return replace(spec, compile=False, auto={**spec.auto, "compile": "false"})


def _data_tokens(config: Config, packing: Packing, earlier: RunRecord | None, branch: Branch | None) -> int | None:
    """Return the size of the data, unless the weights have learnt from other data, which `repeat_decay` would erase."""
    if earlier:
        return earlier.data_tokens if not branch or branch.is_same_mix else None
    return packing.data_tokens() if starts_from_scratch(config) else None


def _fill_the_device(spec: Spec, runtime: Runtime, resumed: RunRecord | None, choose: ChooseMicroBatch | None) -> Spec:
    """Choose the micro-batch where minilm chose the global batch. A resumed run keeps its own while that fits."""
    if not (
        may_pad_batch(spec.config) and has_open_micro_batch(spec.config) and runtime.hardware.has_caching_allocator
    ):
        return spec
    largest = spec.global_batch_size if choose else spec.batch_size
    spec = with_micro_batch(spec, resumed.settings.get("batch_size", largest) if resumed else largest)
    if not choose or spec.batch_size == 1:
        return spec
    usable = min(runtime.on_all(runtime.usable_bytes))
    with waiting("finding the largest micro-batch that fits", runtime.is_main):
        return with_micro_batch(spec, runtime.on_rank(0, lambda: choose(spec, runtime.hardware, usable)))


def _record(spec: Spec, inputs: Inputs, epoch_tokens: int | None, resume: Resume | None) -> RunRecord:
    record = RunRecord(
        settings=stored_settings(spec.as_config()),
        defaults=_defaults_taken(spec),
        recipe=spec.recipe,
        auto=(resume.record.auto if resume else {}) | {spec.config.device: dict(spec.auto)},
        vision=spec.model._vision,
        steps=spec.steps,
        epoch_tokens=epoch_tokens,
        data_tokens=spec.data_tokens,
        extensions=list(spec.extensions),
        data=inputs.data,
        fingerprints=inputs.fingerprints,
        inherited=inputs.inherited,
        trained_tokens=list(spec.trained_tokens),
        hooks=resume.record.hooks if resume else {},
    )
    if not resume or resume.is_parent:
        return record
    resumed = resume.record
    return replace(
        record, id=resumed.id, defaults=resumed.defaults, follows_llama_factory=resumed.follows_llama_factory
    )


def _defaults_taken(spec: Spec) -> dict[str, Any]:
    """Return the value of each setting that was left out. Later jobs take these, whatever the defaults are by then."""
    config = spec.config
    layers = (None, Layer.TASK, Layer.PRETRAINED, Layer.DEVICE)
    taken = {name: value for name, value in stored_settings(config).items() if layer_of(config, name) in layers}
    if config.learning_rate is None:  # it follows from the length, which a later job may extend
        taken["learning_rate"] = spec.learning_rate
    return taken
