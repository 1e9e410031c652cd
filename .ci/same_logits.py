"""Each run that is named has an export beside it, `RUN-hf`, with the run's ids and logits in this `transformers`."""

import sys

import torch
import transformers

import minilm

TEXT = "It was the best of times, 1859.\n\n  猫"

for run in sys.argv[1:]:
    model, tokenizer = minilm.load(run)
    ids = transformers.AutoTokenizer.from_pretrained(f"{run}-hf")(TEXT, return_tensors="pt").input_ids
    assert ids[0].tolist() == tokenizer.encode(TEXT)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(f"{run}-hf")
    torch.testing.assert_close(theirs(ids).logits, model(ids), atol=1e-4, rtol=0)
    print(f"{run}: the same ids and logits in transformers {transformers.__version__}")
