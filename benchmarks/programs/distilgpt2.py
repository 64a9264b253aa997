"""A training step and a generate loop of distilgpt2, to run with and without ``numdiff run``. It needs transformers."""

import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

SENTENCE = (
    "Floating-point addition is not associative, so a kernel that sums in another order gives other results. "
)

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
batch = tokenizer([SENTENCE * 3] * 2, return_tensors="pt")

began = time.process_time()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
loss = model.train()(**batch, labels=batch["input_ids"]).loss
loss.backward()
optimizer.step()
trained = time.process_time()

prompt = tokenizer("The release checklist says", return_tensors="pt")
output = model.eval().generate(
    **prompt, max_new_tokens=32, do_sample=False, pad_token_id=tokenizer.eos_token_id
)
ended = time.process_time()
print(loss.item().hex(), output.tolist())
print(f"CPU seconds: training {trained - began:.2f}, generating {ended - trained:.2f}, in all {ended:.2f}")
