"""Record a forward and backward pass of distilgpt2. It needs ``pip install transformers``.

python examples/distilgpt2.py snapshots/old
python examples/distilgpt2.py snapshots/new --inputs-from snapshots/old --eps 1e-3
numdiff compare snapshots/old snapshots/new
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import numdiff

NAME = "distilbert/distilgpt2"
TEXT = (
    "The ferry left the harbour at dawn, and by noon the passengers could see the islands, "
    "low and grey, with a lighthouse on the nearest and a few white houses behind it."
)


def main() -> None:
    parser = argparse.ArgumentParser(description="Record a forward and backward pass of distilgpt2.")
    parser.add_argument("snapshot")
    parser.add_argument("--inputs-from", metavar="OLD", help="replay each module on this recording's inputs")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--eps", type=float, help="the fault: another epsilon in transformer.h.3.ln_2")
    parser.add_argument("--no-noise", action="store_true", help="do not measure noise, which only old needs")
    options = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(NAME).to(getattr(torch, options.dtype)).eval()
    tokens = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
    if options.eps is not None:
        model.transformer.h[3].ln_2.eps = options.eps

    noise = False if options.no_noise else None
    with numdiff.record(model, options.snapshot, inputs_from=options.inputs_from, noise=noise):
        model(tokens, labels=tokens).loss.backward()


if __name__ == "__main__":
    main()
