"""The dry run. Only `worker` and what it imports need torch, and they run in a process of their own."""
