# `make demo-chat`: the demo's model learns a few hundred answers by heart, in about a minute on two cores.
init_from: out-demo
data_path: out-demo-chats.jsonl
global_batch_size: 8
batch_size: 8
max_steps: 600
max_minutes: 1.5
log_interval: 50
eval_interval: 200
