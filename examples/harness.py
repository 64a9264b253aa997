"""An operator written for a benchmark harness such as tritonbench, turned into a Kernel.

numdiff capture examples/harness.py --verify
"""

import itertools

import torch

import numdiff


class Operator:
    """The harness's side, unchanged: an input iterator, and methods that return a callable."""

    def __init__(self, dtype, device):
        self.dtype, self.device = dtype, device

    def get_input_iter(self):
        for cols in (64, 127, 1025):
            x = torch.randn(16, cols, dtype=self.dtype, device=self.device, requires_grad=True)
            yield x, 0.5

    def torch_softmax(self, x, temperature):
        return lambda: (x / temperature).softmax(-1)

    def naive_softmax(self, x, temperature):
        def run():
            scaled = x.float() / temperature
            weights = (scaled - scaled.amax(-1, keepdim=True).detach()).exp()
            return (weights / weights.sum(-1, keepdim=True)).to(x.dtype)

        return run


def inputs(index, dtype):
    """The iterator's item number `index`, its arguments named. numdiff moves them to the device."""
    x, temperature = next(itertools.islice(Operator(dtype, "cpu").get_input_iter(), index, None))
    return {"x": x, "temperature": temperature}


def backend(method):
    """Call the method, and then the callable that it returns. numdiff runs the backward itself."""
    return lambda x, temperature: method(Operator(x.dtype, x.device), x, temperature)()


softmax = numdiff.Kernel(
    "harness.softmax",
    inputs=inputs,
    # The harness's baseline comes first, so it is the reference; "eager" says that it is plain torch.
    backends={"eager": backend(Operator.torch_softmax), "naive": backend(Operator.naive_softmax)},
    sweep={"index": [0, 1, 2], "dtype": [torch.float32, torch.bfloat16]},
)
