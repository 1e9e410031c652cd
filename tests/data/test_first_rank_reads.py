"""Data that cannot seek is read, downloaded or unpacked by the first rank alone."""

import gzip

from minilm.data.order import StreamedCorpus
from tests.helpers import fit, succeed


def reads_a_buffer(config):
    read, buffers = [], StreamedCorpus._buffers
    StreamedCorpus._buffers = lambda corpus, *rest: read.append(bool(corpus.parts)) or buffers(corpus, *rest)
    fit(config)
    return "reads" if any(read) else "does not"


def test_the_other_ranks_do_not_read_an_archive(make_config, corpus, tmp_path):
    (archive := tmp_path / "corpus.jsonl.gz").write_bytes(gzip.compress(corpus.read_bytes()))
    assert succeed(2, reads_a_buffer, make_config(data_path=archive, max_steps=1)) == ["reads", "does not"]
