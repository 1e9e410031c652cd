"""train/recipes/ at full size and shrunk. `python -m tests.test_recipes` writes again what dry runs say of them."""

import io
import json
import re
import shlex
import tempfile
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from minilm import Config
from minilm.cli import main
from minilm.config.spec import resolve
from minilm.run.folder import RunFolder
from tests.finetune.parts import conversations, write_records
from tests.helpers import ROOT, column, fit, fit_from_random_weights, succeed
from tests.vision.parts import illustrated, save_qwen, save_qwen_30b_config

RECIPES = sorted(ROOT.glob("train/recipes/*.yaml"))
DRY_RUN = re.compile(r"^#   minilm (.* --dry_run .*)\n#     (.*)$", re.MULTILINE)

SMALL = {"dim": 32, "n_heads": 8, "n_kv_heads": 4, "head_dim": 8, "ffn_dim": 48, "n_layers": 2, "vocab_size": 301}
SMALL |= {"max_seq_len": 32, "batch_size": 1, "global_batch_size": 8, "accumulation_steps": None}
LATENT = {"kv_lora_rank": 12, "q_lora_rank": 20, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8}
LATENT |= {"n_kv_heads": 8, "n_layers": 4, "n_experts": 16, "experts_per_token": 4, "intermediate_size": 64}
# The processes, and what shrinks the model further.
SHRUNK = {
    "deepseek-v3": (8, LATENT),
    "internlm-7b": (2, {"decay_iters": 10}),
    "llama2-7b-long": (8, {}),
    "llama2-7b-qlora": (1, {}),
    "minimind": (2, {}),
    "mixtral": (8, {}),
    "qwen2.5-7b": (4, {}),
    "qwen3-vl-30b": (4, {}),
}
SHORT = {"max_steps": 15, "device": "cpu", "compile": "false", "eval_tokens": 1}
ONE_PROCESS = {"parallel": "ddp", "tp": 1, "cp": 1, "ep": 1, "pp": 1, "recompute": "none", "batch_size": 2}


def dry_run(*words):
    with redirect_stdout(io.StringIO()) as output:
        main([*map(str, words), "--json"])
    return json.loads(output.getvalue())


def answer_to(command, folder):
    words = [ROOT / word if word.endswith(".yaml") else word for word in shlex.split(command)]
    if "qwen3-vl" in command:  # so that no hub is asked
        words += ["--init_from", save_qwen_30b_config(folder)]
    report = dry_run(*words)
    assert report["fits"]
    allocated, reserved = (
        max(rank[f"peak_{kind}_bytes"] for rank in report["ranks"]) / 2**30 for kind in ("allocated", "reserved")
    )
    return (
        f"{report['parameters'] / 1e9:.2f}B parameters; the fullest rank has {allocated:.1f} GiB allocated and "
        f"{reserved:.1f} reserved, of {report['usable_bytes'] / 2**30:.1f}"
    )


def figures(text):
    return [float(number) for number in re.findall(r"\d+\.\d+", text)]


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_the_launch_line_has_a_layout_that_its_processes_allow(recipe):
    launch = recipe.read_text().splitlines()[1]
    ranks = 1
    for count in re.findall(r"--(?:nnodes|nproc_per_node) (\d+)", launch):
        ranks *= int(count)
    assert f"--config {recipe.relative_to(ROOT).as_posix()}" in launch
    assert all((f"--world_size {ranks} " in line) == (ranks > 1) for line, _ in DRY_RUN.findall(recipe.read_text()))
    if "init_from" not in yaml.safe_load(recipe.read_text()):
        assert resolve(Config.from_args(["--config", str(recipe), "--dry_run"]), ranks).layout.world_size == ranks


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_at_full_size_a_dry_run_says_what_the_recipe_does(recipe, tmp_path):
    found = DRY_RUN.findall(recipe.read_text())
    assert found
    for command, said in found:
        assert figures(answer_to(command, tmp_path)) == pytest.approx(figures(said), abs=0.11), __doc__  # a last digit


@pytest.mark.slow
def test_the_whole_of_deepseek_v3_fits_2048_devices():
    flags = "--preset deepseek-v3 --parallel fsdp --ep 64 --recompute full --batch_size 1 --world_size 2048"
    report = dry_run("pretrain", "--dry_run", "--target", "h100", *flags.split())
    assert report["parameters"] == 671_026_404_352 and report["fits"]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_shrunk_it_has_the_curve_of_one_process(recipe, make_config, corpus, tokenizer, tmp_path, minilm):
    ranks, changes = SHRUNK[recipe.stem]
    settings = yaml.safe_load(recipe.read_text()) | SHORT | {"data_path": str(corpus)}
    if recipe.stem == "qwen3-vl-30b":
        save_qwen(tmp_path / "base", tokenizer.definition, expert_width=24)
        records, settings = illustrated(tmp_path, 60), settings | {"max_seq_len": 192, "image_max_pixels": 1024}
    elif recipe.stem == "llama2-7b-qlora":
        fit_from_random_weights(make_config("base", dim=64, ffn_dim=64, qk_norm=False, max_steps=1))
        records, settings = conversations(200), settings | {"max_seq_len": 128, "preset": None}
    else:
        settings |= SMALL | changes | {"tokenizer": str(make_config().tokenizer)}
    if "split" in settings:
        minilm("prepare", "--data_path", corpus, "--tokenizer", settings["tokenizer"], "--out", tmp_path / "tokens")
        settings["data_path"] = str(tmp_path / "tokens.bin")
    if settings.get("stage") == "sft":
        data = write_records(tmp_path / "chats.jsonl", records)
        settings |= {"init_from": str(tmp_path / "base"), "data_path": str(data)}
    (tmp_path / "shrunk.yaml").write_text(yaml.safe_dump({k: v for k, v in settings.items() if v is not None}))
    ours = Config.from_args(["--config", str(tmp_path / "shrunk.yaml"), "--out_dir", str(tmp_path / "ours")])
    plain = replace(ours, **ONE_PROCESS, out_dir=tmp_path / "plain")

    train = fit if ours.init_from else fit_from_random_weights
    assert minilm("baseline", train(plain).out_dir, tmp_path / "baseline.json")[0] == 0
    succeed(ranks, train, ours)
    status, *said = minilm("compare", tmp_path / "baseline.json", ours.out_dir, "--skip", "time")
    assert status == 0 and len(column(ours, "loss")) == 15, said
    # `compare` allows 2%, as between machines. Layouts differ by rounding: up to 0.24% in half precision.
    bound = 1e-4 if RunFolder(ours.out_dir).config().dtype == "float32" else 1e-2
    assert column(ours, "loss") == pytest.approx(column(plain, "loss"), rel=bound)


@pytest.mark.slow
def test_llama_factorys_settings_dry_run_at_full_size_and_train_a_small_model(tokenizer, tmp_path):
    """The keys and values of its qwen3vlmoe_full_sft_fsdp2.yaml."""
    theirs = {"stage": "sft", "finetuning_type": "full", "dataset": "llava_1k_en, llava_1k_zh", "template": "qwen3_vl"}
    theirs |= {"image_max_pixels": 262144, "video_max_pixels": 16384, "cutoff_len": 1024, "flash_attn": "fa2"}
    theirs |= {"learning_rate": 1e-4, "lr_scheduler_type": "cosine", "warmup_ratio": 0.1, "max_steps": 500}
    theirs |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1, "seed": 1234, "report_to": "none"}
    theirs |= {"logging_steps": 1, "save_steps": 500, "ddp_timeout": 180000000, "resume_from_checkpoint": None}
    theirs |= {"preprocessing_num_workers": 16, "dataloader_num_workers": 4, "disable_gradient_checkpointing": False}
    theirs |= dict.fromkeys(["trust_remote_code", "use_v1_kernels", "do_train", "overwrite_cache", "bf16"], True)
    theirs |= dict.fromkeys(["plot_loss", "overwrite_output_dir", "save_only_model"], True)
    theirs |= {"dataset_dir": str(tmp_path), "output_dir": str(tmp_path / "run")}
    listed = {"formatting": "sharegpt", "columns": {"messages": "messages", "images": "images"}}
    listed["tags"] = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    info = {name: listed | {"file_name": f"{name}.jsonl"} for name in ("llava_1k_en", "llava_1k_zh")}
    (tmp_path / "dataset_info.json").write_text(json.dumps(info))
    for seed, name in enumerate(info):
        write_records(tmp_path / f"{name}.jsonl", illustrated(tmp_path, 40, seed))

    def command(model):
        (tmp_path / "theirs.yaml").write_text(yaml.safe_dump(theirs | {"model_name_or_path": str(model)}))
        return ["sft", "--config", str(tmp_path / "theirs.yaml")]

    layout = ["--parallel", "fsdp", "--world_size", "16", "--target", "h100"]
    report = dry_run(*command(save_qwen_30b_config(tmp_path / "large")), "--dry_run", *layout)
    assert report["fits"] and report["parameters"] == 31_070_754_032 and report["batch_size"] == 2
    save_qwen(tmp_path / "small", tokenizer.definition, expert_width=24)
    assert main([*command(tmp_path / "small"), "--stop_step", "3", "--device", "cpu"]) == 0
    assert column(Config(out_dir=tmp_path / "run"), "lr") == pytest.approx([2e-6, 4e-6, 6e-6])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for path in RECIPES:
            text = path.read_text()
            for line, said in DRY_RUN.findall(text):
                text = text.replace(f"{line}\n#     {said}\n", f"{line}\n#     {answer_to(line, Path(folder))}\n")
            path.write_text(text)
