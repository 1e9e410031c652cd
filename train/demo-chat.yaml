# `make demo-chat`: the demo's model learns some two hundred answers by heart, in under a minute on two cores.
init_from: out-demo
data_path: out-demo-chats.jsonl
max_seq_len: 256
batch_size: 8
max_steps: 300
max_minutes: 1.5
log_interval: 50
eval_interval: 100
