"""Small models to record, and a way to compare two recordings of them."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import numdiff

WIDTH = 16


@dataclass
class Result:
    loss: torch.Tensor
    logits: torch.Tensor


class WrongBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 1.1


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.act = nn.ReLU(inplace=True)
        self.drop = nn.Dropout(0.1)
        self.down = nn.Linear(2 * WIDTH, WIDTH)
        self.glue = lambda hidden: hidden * 0.5

    def forward(self, x, *, mask=None):
        hidden = self.drop(self.act(self.up(self.norm(x))))
        numdiff.dump("hidden", hidden)
        hidden = self.down(self.glue(hidden))
        hidden += x
        return {"hidden": hidden * mask + x, "mask": mask}


class Model(nn.Module):
    """It has tied weights, a module that is called twice, one that never is, and a loss of its own."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.embed = nn.Embedding(20, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.twice = nn.Linear(WIDTH, WIDTH)
        self.same = nn.Identity()
        self.unused = nn.Linear(2, 2)
        self.head = nn.Linear(WIDTH, 20, bias=False)
        self.head.weight = self.embed.weight
        self._reentrant = reentrant

    def forward(self, tokens):
        x = self.embed(tokens)
        mask = torch.ones_like(x)
        for block in self.blocks:

            def run(x, block=block):
                return block(x, mask=mask)["hidden"]

            x = run(x) if self._reentrant is None else checkpoint(run, x, use_reentrant=self._reentrant)
        logits = self.head(self.twice(self.same(self.twice(x))) + x)
        return Result(nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten().flip(0)), logits)


def build(dtype=torch.float32, **options):
    torch.manual_seed(0)
    return Model(**options).to(dtype)


def tokens(seed=0):
    return torch.randint(20, (4, 12), generator=torch.Generator().manual_seed(seed))


def step(model, seed=0):
    torch.manual_seed(1)
    result = model(tokens(seed).to(model.embed.weight.device))
    result.loss.backward()
    return result


def recorded(model, path, run=step, **options):
    """A plain recording measures its noise only if it is asked to, since that takes five more runs."""
    options.setdefault("noise", None if options.get("inputs_from") else False)
    with numdiff.record(model, path, **options):
        run(model)
    return path


def compared(folder, old, new, run=step, *, replay=False, measured=False, **options):
    first = recorded(old, folder / "old", run, noise=measured, **options)
    second = recorded(new, folder / "new", run, inputs_from=first if replay else None, **options)
    return numdiff.compare(first, second)


def unfolded(comparison):
    return [finding.id for finding in comparison.failures if finding.follows is None]
