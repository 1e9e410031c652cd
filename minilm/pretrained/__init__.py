"""Trained models: reading runs and `transformers` folders, and exporting for `transformers`, peft and llama.cpp."""
