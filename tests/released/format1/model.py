"""The model of the stored recordings. Its numbers are small integers, so every CPU gives the same bits."""

import torch
from torch import nn

import numdiff


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([1.0, 2.0, -1.0, 3.0]))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x * self.weight


class Square(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self._factor = factor
        self.eps = 0.5

    def forward(self, x):
        numdiff.dump("squares", x * x)
        return x * x * self._factor


class Narrow(nn.Module):
    def forward(self, x):
        if x.dtype != torch.float32:
            raise TypeError("it takes only float32")
        return x + 1


class Model(nn.Module):
    def __init__(self, factor=1):
        super().__init__()
        self.first, self.square, self.narrow, self.last = Scale(), Square(factor), Narrow(), Scale()
        self.idle = nn.Identity()

    def forward(self, x):
        return self.last(self.narrow(self.square(self.first(x))))


def batch():
    return torch.arange(-3.0, 5.0).view(2, 4).requires_grad_()


def step(model):
    model(batch()).sum().backward()


def penalty(model):
    """A gradient of a gradient, which a replay cannot repeat."""
    x = batch()
    score = model(x).sum()
    (score + torch.autograd.grad(score, x, create_graph=True)[0].square().sum()).backward()


def partial(model):
    """A backward pass that leaves the weights out, and then a whole one."""
    x = batch()
    score = model(x).sum()
    torch.autograd.grad(score, x, retain_graph=True)
    score.backward()
