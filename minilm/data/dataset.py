"""The trainer's batches, for a loop of one's own."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from minilm.batch import Batch
from minilm.config.layout import Layout, batch_sizes
from minilm.config.settings import Config
from minilm.config.spec import epoch_limit, step_limit
from minilm.data.choices import EARLY_CHOICES, DataRecord
from minilm.data.held_out import open_data
from minilm.data.notices import warn_about
from minilm.data.packing import Packer
from minilm.data.sources import check_samples, named_tokenizer, new_tokenizer
from minilm.data.stream import BatchStream, Position
from minilm.data.validation import ValidationSet
from minilm.errors import InputError


class PackedDataset(IterableDataset[Batch]):
    """A rank's part of each global batch that a `Trainer` with this `config` and `data` would get.

    Iterating goes on from the last batch taken, and ends with the run's length. After that it starts again.
    """

    def __init__(self, config: Config, *, data: Any = None, rank: int = 0, world_size: int = 1) -> None:
        if not 0 <= rank < world_size:
            raise InputError(f"rank {rank} is not one of {world_size}")
        if config.init_from and not config.tokenizer:
            raise InputError("only a Trainer follows init_from; give that model's tokenizer as `tokenizer`")
        if config.branch_from:
            raise InputError("only a Trainer follows branch_from; omit it")
        self._config, self._rank, self._world_size = config, rank, world_size
        self._data = data
        self._open(stored=None)
        self._step, self._position, self._ended = 0, Position(), False

    def _open(self, stored: DataRecord | None) -> None:
        config, rank, world_size = self._config, self._rank, self._world_size
        named, self._reading = named_tokenizer(config), {} if stored else {"reading": 3}
        self._sources, self._held_out, _ = open_data(config, self._data, named, stored)
        check_samples(self._sources, "data_path", config.max_bad_records)
        self.tokenizer = named or new_tokenizer(config, self._sources)
        if rank == 0:
            warn_about(self._sources, self.tokenizer, trains=True)
        self._stream = BatchStream(
            sources=self._sources,
            packer=Packer(self.tokenizer, config.max_seq_len, config.document_mask),
            global_batch_size=batch_sizes(config, Layout(world_size))[1],
            seed=config.seed,
            epochs=epoch_limit(config),
            max_bad_records=config.max_bad_records,
            num_workers=config.num_workers,
            dp_rank=rank,
            dp=world_size,
        )

    def __iter__(self) -> Iterator[Batch]:
        if get_worker_info() is not None:
            raise InputError("PackedDataset reads on threads of its own; give its DataLoader num_workers=0")
        if self._ended:
            self._step, self._position, self._ended = 0, Position(), False
        max_steps = step_limit(self._config, self._stream.global_batch_size)
        remaining = max(0, max_steps - self._step) if max_steps else None
        with closing(replace(self._stream).batches(self._position)) as batches:
            for batch, position in islice(batches, remaining):
                self._step, self._position = self._step + 1, position
                yield Batch(**batch.tensors())
        self._ended = True

    def validation(self) -> Iterator[Batch]:
        """The data that is held out, or `val_path`. Targets of -100 fill up the last batch."""
        config, data = self._config, ValidationSet(self._held_out, self.tokenizer, self._config.eval_tokens)
        return data.batches(config.max_seq_len, config.batch_size, config.document_mask, self._rank, self._world_size)

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON values, the same on every rank."""
        return {"step": self._step, "data": self._position.to_json()} | self._reading

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if ("reading" in state) != bool(self._reading):  # a position from release 1 or 2 lies in that release's order
            self._open(None if "reading" in state else DataRecord([EARLY_CHOICES], [EARLY_CHOICES]))
        self._step, self._position, self._ended = state["step"], Position.from_json(state["data"]), False
