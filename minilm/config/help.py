"""The `--help` of commands that take a run's settings. It lists the usual ones, and `--help all` every one."""

from minilm.config.flags import setting_help
from minilm.config.settings import SETTINGS
from minilm.leaves import STAGES

# Each heading, keyed by the first setting under it, in the order in which the settings are declared.
_GROUPS = {
    "preset": "Settings",
    "dim": "Model",
    "kv_lora_rank": "DeepSeek-V3",
    "data_path": "Data",
    "epochs": "Length and batch",
    "optimizer": "Optimizer",
    "device": "Devices",
    "out_dir": "Run",
    "stage": "Fine-tuning",
    "teacher": "Distillation and GRPO",
    "sample_prompt": "Tracking",
    "dry_run": "Dry run",
}
_EVERYWHERE = "config data_path val_path epochs max_steps batch_size learning_rate device parallel out_dir init_from"
_PRETRAINING = f"{_EVERYWHERE} preset dim n_layers max_seq_len use_moe tokenizer max_tokens seed branch_from"
_PRETRAINING += " sample_prompt eval_tasks report_to dry_run target"
_TUNING = f"{_EVERYWHERE} max_seq_len text_field chat_template lora_rank quantize sample_prompt dry_run target"
_USUAL = {
    "plan": "preset config dim n_layers max_seq_len max_tokens global_batch_size tp world_size target price_per_hour",
    "profile": "preset config dim n_layers max_seq_len data_path batch_size device dtype compile profile_interval",
}


def settings_help(command: str, everything: bool) -> str:
    lines, heading = [f"usage: minilm {command} [--FLAG VALUE]...\n"], ""
    for name in ("preset", "config", *SETTINGS):
        heading = _GROUPS.get(name, heading)
        if everything or name in _usual(command):
            lines += [heading] if heading else []
            lines.append(f"  --{name:{27 if everything else 19}}{setting_help(name, command)}")
            heading = ""
    if not everything:
        lines.append(f"\n`minilm {command} --help all` lists all {len(SETTINGS) + 2} flags.")
    return "\n".join(lines)


def _usual(command: str) -> list[str]:
    if command not in STAGES:
        return _USUAL[command].split()
    return [
        *(_TUNING if STAGES[command].reader else _PRETRAINING).split(),
        *(name for name in STAGES[command].flags if not name.startswith("distill_")),
    ]
