"""Two training steps of a small Llama on a GPU, to run with and without ``numdiff run``. It needs transformers.

With ``--liger`` it uses Liger's kernels, and with ``--generate`` it then generates twelve tokens.
"""

import sys
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

if "--liger" in sys.argv:
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama()

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=4096,
    hidden_size=512,
    intermediate_size=1408,
    num_hidden_layers=2,
    num_attention_heads=8,
    num_key_value_heads=2,
)
model = LlamaForCausalLM(config).to("cuda", torch.bfloat16)
tokens = torch.randint(config.vocab_size, (2, 200), device="cuda")

began = time.perf_counter()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(2):
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item().hex()} after {time.perf_counter() - began:.3f} s")
if "--generate" in sys.argv:
    print(model.eval().generate(tokens[:1, :7], max_new_tokens=12, do_sample=False, pad_token_id=0).tolist())
print(f"{time.perf_counter() - began:.2f} s in all")
