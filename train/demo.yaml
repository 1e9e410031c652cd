# `make demo`: a small model on Python's standard library, in about two minutes on two cores.
vocab_size: 2048
n_layers: 3
max_seq_len: 128
max_steps: 600
max_minutes: 2.3
log_interval: 50
eval_interval: 100
