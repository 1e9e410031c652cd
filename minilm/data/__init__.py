"""From what `--data_path` names to batches: `sources` opens it, `formats` reads it, `stream` packs and mixes it.

Nothing is imported here, because only `stream` and `validation` need torch, and `inspect` should not wait for it.
"""
