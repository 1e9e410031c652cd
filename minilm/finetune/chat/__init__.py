"""Data for fine-tuning: records -> `fields` -> `parts` -> `conversations` -> `answers` -> `examples` -> `batches`."""
