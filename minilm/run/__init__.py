"""A run on disk: its folder, record, metrics and checkpoints, and how it is resumed or branched."""
