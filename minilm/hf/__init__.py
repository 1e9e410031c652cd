"""The files of `transformers`' Llama, Qwen2 and Qwen3, read and written without that library."""
