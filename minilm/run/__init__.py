"""A run as it lies on the disk: how it is set up, its folder, its metrics and its checkpoints."""
