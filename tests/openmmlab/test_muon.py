import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from r2mm.openmmlab.muon import MuonAdamW, orthogonalized


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e6])
def test_steps_keep_their_directions_and_get_about_equal_singular_values(size):
    torch.manual_seed(0)
    shapes = [(16, 8, 4), (16, 24, 4), (48, 4, 4), (8, 3, 5, 5)]
    filters = [
        size * torch.randn(shape) * torch.logspace(0, -1, shape[0]).view(-1, *[1] * len(shape[1:])) for shape in shapes
    ]
    filters[3] = filters[3].contiguous(memory_format=torch.channels_last)
    for before, after in zip(filters, orthogonalized(filters), strict=True):
        left, _, right = torch.linalg.svd(before.flatten(1), full_matrices=False)
        values = left.T @ after.flatten(1) @ right.T
        assert_close(values, values.diag().diag(), atol=0.02, rtol=0)
        assert values.diag().max() < 1.8 * values.diag().min() and after.square().mean() == pytest.approx(1, abs=1e-4)


def test_no_gradient_and_one_of_rank_one_give_finite_steps():
    none, one = orthogonalized([torch.zeros(8, 8, 4), torch.ones(8, 8, 4)])
    assert not none.any()
    assert_close(one, torch.ones(8, 8, 4), atol=1e-3, rtol=0)


def trained(network, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        inputs = torch.randn(32, 8, generator=torch.Generator().manual_seed(step))
        (loss := (network(inputs) - inputs[:, :2]).square().mean()).backward()
        optimizer.step()
    return loss.item()


def test_other_weights_move_as_in_adamw():
    ours = copy.deepcopy(theirs := nn.Linear(8, 2))
    trained(ours, MuonAdamW(ours.parameters(), 0.01, 0.1), range(5))
    trained(theirs, torch.optim.AdamW(theirs.parameters(), 0.01, weight_decay=0.1), range(5))
    assert_close(ours.state_dict(), theirs.state_dict())


def test_it_learns_and_goes_on_from_its_state():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))
    first = trained(network, optimizer := MuonAdamW(network.parameters(), 0.03), range(3))
    other = copy.deepcopy(network)
    (resumed := MuonAdamW(other.parameters(), 0.03)).load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert trained(network, optimizer, range(3, 60)) == trained(other, resumed, range(3, 60)) < first / 20
