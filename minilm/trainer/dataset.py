"""The trainer's batches, for a custom training loop."""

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
from minilm.data.choices import DataRecord
from minilm.data.held_out import open_data
from minilm.data.notices import warn_about
from minilm.data.packing import Packer
from minilm.data.sources import check_samples, named_tokenizer, new_tokenizer
from minilm.data.stream import BatchStream, Position
from minilm.data.validation import ValidationSet
from minilm.errors import InputError
from minilm.run.migrate import data_of_position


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
        named, self._stored = named_tokenizer(config), stored
        self._sources, self._held_out, _ = open_data(config, self._data, named, stored)
        check_samples(self._sources, "data_path", config.max_bad_records)
        self.tokenizer = named or new_tokenizer(config, self._sources)
        if rank == 0:
            warn_about(self._sources, self.tokenizer, trains=True)
        self._packer = Packer(self.tokenizer, config.max_seq_len, config.document_mask)
        self._stream = BatchStream(
            sources=self._sources,
            packer=self._packer,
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
        """Yield batches of the held-out data, or of `val_path`. The last is padded with targets of -100."""
        data = ValidationSet(self._held_out, self._packer, self._config.eval_tokens)
        return data.batches(self._config.batch_size, self._rank, self._world_size)

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the data as plain JSON values, which are the same on every rank."""
        return {"step": self._step, "data": self._position.to_json()} | ({} if self._stored else {"reading": 3})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (stored := data_of_position(state)) != self._stored:
            self._open(stored)
        self._step, self._position, self._ended = state["step"], Position.from_json(state["data"]), False
