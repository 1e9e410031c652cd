import json
from pathlib import Path

from minilm.run.folder import RunFolder


def store_as_release_1(config):
    """Rewrite a run's record with only what release 1 knew. It keeps today's recipe, so that curves can be compared."""
    record, file = RunFolder(config.out_dir).record(), Path(config.out_dir, "run.json")
    today = json.loads(file.read_text())
    fixed = {name: value for name, value in record.fixed().items() if name not in ("bos_token", "parse_special_tokens")}
    kept = {name: today[name] for name in ("auto", "epoch_tokens", "steps", "recipe", "id")}
    file.write_text(json.dumps(kept | {"format": 2, "fixed": fixed, "tokenizer_source": record.settings["tokenizer"]}))
