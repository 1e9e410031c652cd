"""The decoder and its layers: plain PyTorch, which knows nothing of processes or devices."""
