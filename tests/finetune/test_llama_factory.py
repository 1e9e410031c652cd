"""MiniMind's flags, and LLaMA-Factory's YAML and dataset_info.json."""

import json

import pytest

from minilm import Config, InputError
from minilm.config.flags import read_settings
from minilm.finetune.chat.conversations import Conversation
from tests.finetune.parts import assert_close, conversations, gradients_at, pairs, turns, write_records
from tests.finetune.test_conversations import read_all
from tests.helpers import documents, metrics

RECIPE = """
model_name_or_path: {base}
trust_remote_code: true
stage: sft
do_train: true
finetuning_type: lora
lora_rank: 4
lora_target: q_proj,v_proj
lora_dropout: 0
dataset_dir: {folder}
dataset: first,second
template: qwen
cutoff_len: 192
preprocessing_num_workers: 16
output_dir: {folder}/run
per_device_train_batch_size: 1
gradient_accumulation_steps: 2
learning_rate: 1.0e-4
num_train_epochs: 2.0
lr_scheduler_type: cosine
warmup_ratio: 0.1
report_to: none
resume_from_checkpoint: null
"""
THEIR_DEFAULTS = {"max_seq_len": 2048, "epochs": 3, "batch_size": 8, "packing": False, "weight_decay": 0}
THEIR_DEFAULTS |= {"learning_rate": 5e-5, "lr_schedule": "linear", "warmup_iters": 0, "adam_betas": [0.9, 0.999]}


def settings(stage, flags):
    return Config(**read_settings(flags.split(), stage))


def describe(folder, **data_sets):
    (folder / "dataset_info.json").write_text(json.dumps(data_sets))
    return f"{folder}/dataset_info.json"


def test_miniminds_flags(bases):
    config = settings(
        "dpo",
        f"--save_dir here --from_weight {bases / 'chat'} --beta 0.15 --epochs 1 --batch_size 4 --learning_rate 4e-8 "
        "--hidden_size 32 --use_moe 0 --from_resume 1 --use_compile 0 --num_workers 8 --max_seq_len 340",
    )
    assert (config.out_dir, config.init_from, config.dpo_beta) == ("here", str(bases / "chat"), 0.15)
    assert (config.stage, config.dim, config.max_seq_len, config.compile) == ("dpo", 32, 340, "false")


def test_a_recipe_of_llama_factory_trains(minilm, bases, tmp_path, caplog):
    write_records(tmp_path / "a.jsonl", conversations(20))
    write_records(tmp_path / "b.jsonl", [{"ask": f"a {number}", "reply": "cat"} for number in range(20)])
    second = {"file_name": "b.jsonl", "columns": {"prompt": "ask", "response": "reply"}}
    describe(tmp_path, first={"file_name": "a.jsonl", "formatting": "sharegpt"}, second=second)
    (tmp_path / "recipe.yaml").write_text(RECIPE.format(base=bases / "chat", folder=tmp_path))

    assert minilm("sft", "--config", tmp_path / "recipe.yaml")[0] == 0
    assert caplog.text.count("no effect") == 1
    assert "trust_remote_code, template, preprocessing_num_workers" in caplog.text
    stored = Config.from_args(["--config", f"{tmp_path}/run/config.yaml"])
    assert (stored.lora_rank, stored.lora_alpha, list(stored.lora_targets)) == (4, 8, ["q_proj", "v_proj"])
    assert (stored.max_seq_len, stored.global_batch_size, stored.epochs, stored.lr_schedule) == (192, 2, 2, "cosine")
    assert max(line["lr"] for line in metrics(stored)) == pytest.approx(1e-4, rel=0.05)
    assert "nothing to do" in minilm("sft", "--config", tmp_path / "recipe.yaml")[1]


@pytest.mark.parametrize(("stage", "make"), [("sft", conversations), ("dpo", pairs)])
def test_a_step_has_as_many_examples_as_there(minilm, bases, tmp_path, stage, make):
    for name, records in [("a", make(40)), ("b", make(4, seed=1)), ("c", make(3, seed=2))]:
        write_records(tmp_path / f"{name}.jsonl", records)
    describe(tmp_path, **{name: {"file_name": f"{name}.jsonl", "ranking": stage == "dpo"} for name in "abc"})
    flags = f"--model_name_or_path {bases / 'chat'} --dataset_dir {tmp_path} --dataset a,b --eval_dataset c"
    flags += f" --max_samples 12 --output_dir {tmp_path}/run"
    assert minilm(stage, *flags.split(), "--stop_step", 2)[0] == minilm(stage, *flags.split())[0] == 0
    assert len(metrics(Config(out_dir=tmp_path / "run"))) == 3 * (12 + 4) // 8
    measured = json.loads(minilm("eval", tmp_path / "run", "--data_path", tmp_path / "a.jsonl", "--json")[1])
    whole = json.loads(
        minilm("inspect", "--init_from", bases / "chat", "--data_path", tmp_path / "a.jsonl", "--json")[1]
    )
    assert measured.get("pairs") == 40 if stage == "dpo" else measured["tokens"] == whole["trained_tokens"]
    assert "max_samples 12" in minilm(stage, *flags.split(), "--max_samples", 13)[2]


def test_unpacked_examples_give_the_gradient_of_packed_ones(tuning, tmp_path):
    one_step = {"data_path": write_records(tmp_path / "six.jsonl", conversations(6)), "max_steps": 1}
    packed = gradients_at(1, tuning(max_seq_len=1024, global_batch_size=1, **one_step))
    alone = gradients_at(1, tuning(name="alone", packing=False, global_batch_size=6, batch_size=2, **one_step))
    assert_close(alone, packed, 1e-4)


def test_its_pretraining(minilm, bases, tmp_path):
    write_records(tmp_path / "a.jsonl", [{"body": text} for text in documents(60)])
    describe(tmp_path, own={"file_name": "a.jsonl", "columns": {"prompt": "body"}})
    flags = f"--stage pt --model_name_or_path {bases / 'chat'} --dataset_dir {tmp_path} --dataset own --cutoff_len 16"
    flags += f" --max_samples 30 --max_steps 2 --output_dir {tmp_path}/run"
    assert "use `minilm pretrain`" in minilm("sft", *flags.split())[2]
    assert minilm("pretrain", *flags.split())[0] == 0 and len(metrics(Config(out_dir=tmp_path / "run"))) == 2


def test_a_config_of_deepspeed_gives_the_sharding(tmp_path):
    (file := tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 3}}')
    assert settings("sft", f"--deepspeed {file}").parallel == "fsdp"
    file.write_text('{"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}')
    with pytest.raises(InputError, match="offloads"):
        settings("sft", f"--deepspeed {file}")


def test_what_would_change_the_result_is_refused_together():
    with pytest.raises(InputError) as refusal:
        settings("sft", "--save_weight full_sft --from_weight pretrain --val_size 0.1 --use_dora --cutof_len 8")
    for words in ("--out_dir", "--init_from", "--val_size (use --val_path", "--use_dora", "mean --cutoff_len"):
        assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("--model_name_or_path a/b", "lora_rank", 8),
        ("--model_name_or_path a/b --finetuning_type full", "lora_rank", 0),
        ("--init_from a/b", "lora_rank", 0),
        ("--quantization_bit 4", "quantize", "nf4"),
        ("--bf16 true --fp16 false", "dtype", "bfloat16"),
        *[("--model_name_or_path a/b", *each) for each in THEIR_DEFAULTS.items()],
        ("--model_name_or_path a/b --max_steps 5 --num_train_epochs 1", "epochs", None),
        ("--model_name_or_path a/b --max_steps -1 --num_train_epochs 1", "epochs", 1),
        ("--model_name_or_path a/b --warmup_steps 7 --warmup_ratio 0.1", "warmup_iters", 7),
        ("--model_name_or_path a/b --warmup_steps 0 --warmup_ratio 0.1", "warmup_iters", 0.1),
        ("--model_name_or_path a/b --lr_scheduler_type constant --warmup_ratio 0.1", "warmup_iters", 0),
        ("--model_name_or_path a/b --freeze_vision_tower true --packing true", "packing", True),
        ("--cutoff_len 64 --max_seq_len 32", "max_seq_len", 32),
    ],
)
def test_their_keys_keep_their_meaning(flags, name, value):
    assert getattr(settings("sft", flags), name) == value


def test_their_length_is_that_of_each_side_of_a_pair():
    assert settings("dpo", "--model_name_or_path a/b --cutoff_len 100").max_seq_len == 200


def test_settings_for_another_stage_are_refused():
    with pytest.raises(InputError, match="the stage 'kto'"):
        settings("dpo", "--stage kto")


def test_a_data_sets_own_tags(tmp_path):
    write_records(tmp_path / "a.jsonl", [{"talk": [{"who": "me", "said": "Q"}, {"who": "it", "said": "A"}]}] * 2)
    tags = {"role_tag": "who", "content_tag": "said", "user_tag": "me", "assistant_tag": "it"}
    info = describe(tmp_path, own={"file_name": "a.jsonl", "columns": {"messages": "talk"}, "tags": tags})
    assert read_all(f"{info}:own") == [[Conversation(turns("Q", "A"), None, [1])]] * 2


@pytest.mark.parametrize(("stage", "make"), [("sft", conversations), ("dpo", pairs)])
def test_inspect_takes_a_data_sets_name(minilm, tmp_path, stage, make):
    write_records(tmp_path / "a.jsonl", make(5))
    info = describe(tmp_path, own={"file_name": "a.jsonl", "ranking": stage == "dpo"})
    found = json.loads(minilm("inspect", "--data_path", f"{info}:own", "--json")[1])
    assert (found["stage"], found["examples"]) == (stage, 5)


@pytest.mark.parametrize(
    ("entry", "name", "message"),
    [
        ({"file_name": "a.jsonl"}, "owm", "no data set 'owm'.*own"),
        ({"file_name": "a.jsonl", "ranking": True}, "own", "`minilm dpo`"),
        ({"file_name": "a.jsonl", "num_samples": 5}, "own", "num_samples"),
        ({"file_name": "a.jsonl", "columns": {"kto_tag": "label"}}, "own", "KTO"),
        ({"ms_hub_url": "a/b"}, "own", "neither file_name nor hf_hub_url"),
        ("a.jsonl", "own", "an object for each data set"),
    ],
)
def test_a_data_set_that_cannot_be_used(tmp_path, entry, name, message):
    with pytest.raises(InputError, match=message):
        read_all(f"{describe(tmp_path, own=entry)}:{name}")
