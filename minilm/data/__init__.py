"""The data pipeline, which turns what `--data_path` names into batches in four stages.

`sources` and `formats` read documents, `order` shuffles them into windows, `packing` encodes a window and cuts it into
rows, and `stream` mixes the rows into batches. Only the last two need torch, so `minilm inspect` does not wait for it.
"""
