"""Gradients of gradients reach a module's inner nodes, where a replay has nothing to give them."""

import pytest
import torch
from models import WrongBackward, compared, recorded
from torch import nn

import numdiff


class Gate(nn.Module):
    def forward(self, x):
        return x.sigmoid() * x.sin()


class Copy(nn.Module):
    def __init__(self, wrong):
        super().__init__()
        self._wrong = wrong

    def forward(self, x):
        return WrongBackward.apply(x) if self._wrong else x * 1


def critic(*, wrong=False):
    torch.manual_seed(0)
    inner = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU())
    return nn.Sequential(nn.Linear(8, 16), Gate(), Copy(wrong), inner, nn.Tanh(), nn.Linear(16, 1))


def slope(model):
    x = torch.randn(32, 8, generator=torch.Generator().manual_seed(1)).requires_grad_()
    score = model(x).sum()
    return score, torch.autograd.grad(score, x, create_graph=True)[0]


def penalty(model):
    slope(model)[1].square().sum().backward()


def penalised_loss(model):
    score, gradient = slope(model)
    (score + gradient.square().sum()).backward()


@pytest.mark.parametrize("run", [penalty, penalised_loss])
def test_the_same_code_is_inconclusive_and_two_replays_leave_nothing_out(tmp_path, run):
    result = compared(tmp_path, critic(), critic(), run, replay=True)
    assert result.status == 2, numdiff.render(result)
    assert "1/call=1/grad.input.0" in [each.id for each in result.findings if each.cause == "not_replayed"]
    assert all("compare the two replays" in each.advice for each in result.unsettled)
    again = recorded(critic(), tmp_path / "again", run, inputs_from=tmp_path / "old")
    assert set(numdiff.compare(tmp_path / "new", again).counts) == {"identical"}


def test_a_module_that_is_entered_only_by_its_output_is_still_tested(tmp_path):
    result = compared(tmp_path, critic(), critic(wrong=True), penalised_loss, replay=True)
    assert [each.id for each in result.failures] == ["2/call=1/grad.input.0"]


def test_nothing_is_excused_without_a_second_pass_or_without_a_replay(tmp_path):
    first_order = compared(tmp_path / "a", critic(), critic(), slope, replay=True)
    assert first_order.passed and "uncovered" not in first_order.counts
    plain = compared(tmp_path / "b", critic(), critic(wrong=True), penalised_loss)
    assert {"2/call=1/grad.input.0", "1/call=1/grad.input.0"} < {each.id for each in plain.failures}
    assert "not_replayed" not in [each.cause for each in plain.findings]


def test_a_pass_that_stops_short_excuses_only_the_gradients_that_it_left_out(tmp_path):
    def run(model):
        hidden = []
        handle = model[2].register_forward_pre_hook(lambda module, args: hidden.append(args[0]))
        loss = model(torch.linspace(-1, 1, 64).view(8, 8)).square().sum()
        handle.remove()
        torch.autograd.grad(loss, hidden[0], retain_graph=True)
        loss.backward()

    same = compared(tmp_path / "a", critic(), critic(), run, replay=True)
    assert same.status == 2, numdiff.render(same)
    assert "5/call=1/grad.param.weight" in [each.id for each in same.findings if each.cause == "not_replayed"]
    wrong = compared(tmp_path / "b", critic(), critic(wrong=True), run, replay=True)
    assert [each.id for each in wrong.failures] == ["2/call=1/grad.input.0"]
