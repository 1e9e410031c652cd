"""The dry run. The simulation itself, in `worker`, patches PyTorch and so runs in a process of its own."""
