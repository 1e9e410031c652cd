"""Trained models: reading runs and folders of `transformers`, and writing for it, for peft and for llama.cpp."""
