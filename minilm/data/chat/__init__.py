"""Data for fine-tuning: records -> `fields` -> `conversations` -> `answers` -> `examples` -> `batches`."""
