"""Data for fine-tuning: records -> `conversations` -> `template` -> `examples` -> `batches`."""
