"""Record three training steps of a small Llama with random weights. It needs ``pip install transformers``.

python examples/llama.py snapshots/old
python examples/llama.py snapshots/new --fused --attention eager
numdiff compare snapshots/old snapshots/new
"""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import numdiff

VOCABULARY = 256


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Record three training steps of a small Llama.")
    parser.add_argument("snapshot")
    parser.add_argument("--inputs-from", metavar="OLD", help="replay on this recording's inputs")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--attention", choices=["sdpa", "eager"], default="sdpa")
    parser.add_argument("--fused", action="store_true", help="use the fused AdamW")
    parser.add_argument("--liger", action="store_true", help="use liger-kernel, which needs a GPU")
    parser.add_argument("--fault", metavar="MODULE", help="make this module's output 5%% too large")
    return parser.parse_args()


def main() -> None:
    options = parse()
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        attn_implementation=options.attention,
    )
    model = LlamaForCausalLM(config).to(options.device, getattr(torch, options.dtype))
    if options.liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=model)
    if options.fault:
        model.get_submodule(options.fault).register_forward_hook(lambda module, args, output: output * 1.05)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=options.fused)
    batches = torch.randint(VOCABULARY, (3, 2, 32)).to(options.device)

    with numdiff.record(model, options.snapshot, inputs_from=options.inputs_from, optimizer=optimizer):
        for tokens in batches:
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    main()
