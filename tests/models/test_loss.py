"""The batched assignment and losses against the recipe, written as loops."""

import math

import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import complete_box_iou

from r2mm.models.heads import assigner
from r2mm.models.heads.boxes import cell_centers, flatten_levels
from r2mm.models.heads.loss import pad_targets
from r2mm.models.heads.towers import SBDetHead

STRIDES = (8, 16, 32)
HEAD = SBDetHead(3, 8, STRIDES)


def head_maps(images, classes=3, size=64):
    torch.manual_seed(0)
    slope = -0.7 * torch.arange(16.0).repeat(4)[:, None, None]
    shapes = [(size // stride,) * 2 for stride in STRIDES]
    class_maps = [torch.randn(images, classes, *shape).requires_grad_() for shape in shapes]
    return class_maps, [(torch.randn(images, 64, *shape) + slope).requires_grad_() for shape in shapes]


def random_targets(counts, size=64, smallest=10):
    corners = [torch.rand(count, 2) * (size - 30) for count in counts]
    boxes = [torch.cat([xy, xy + smallest + torch.rand_like(xy) * 20], 1) for xy in corners]
    return boxes, [torch.randint(3, (count,)) for count in counts]


def looped_losses(class_maps, side_maps, all_boxes, all_labels):
    logits, sides = flatten_levels(class_maps), flatten_levels(side_maps)
    centers, cells = cell_centers(side_maps, STRIDES)
    predicted, targets = HEAD.CODER.decode(sides, centers, cells), torch.zeros_like(logits)
    box_loss = dfl = 0
    for n, (boxes, labels) in enumerate(zip(all_boxes, all_labels, strict=True)):
        owners = {}
        for b, (box, label) in enumerate(zip(boxes, labels, strict=True)):
            iou = complete_box_iou(box[None], predicted[n].detach())[0].clamp(min=0)
            inside = ((centers > box[:2]) & (centers < box[2:])).all(1)
            metric = logits[n, :, label].detach().sigmoid() ** 0.5 * iou**6 * inside
            for point in metric.topk(10).indices.tolist():
                if metric[point] > 0 and iou[point] > owners.get(point, (0,))[0]:
                    owners[point] = (iou[point], metric[point], b)
        for point, (_, metric, b) in owners.items():
            best_iou, best_metric = (max(claim[i] for claim in owners.values() if claim[2] == b) for i in (0, 1))
            targets[n, point, labels[b]] = weight = metric / best_metric * best_iou
            box_loss += weight * (1 - complete_box_iou(predicted[n, point][None], boxes[b][None])[0, 0])
            distances = torch.cat([centers[point] - boxes[b, :2], boxes[b, 2:] - centers[point]]) / cells[point]
            for bins, distance in zip(
                sides[n, point].view(4, 16).log_softmax(1), distances.clamp(max=14.99), strict=True
            ):
                low = math.floor(distance)
                dfl -= weight * (bins[low] * (low + 1 - distance) + bins[low + 1] * (distance - low)) / 4
    bce = F.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
    return [term / targets.sum().clamp(min=1) for term in (7.5 * box_loss, 0.5 * bce, 1.5 * dfl)]


@pytest.mark.parametrize("pairs_at_once", [2**24, 600])
def test_losses_and_gradients_equal_the_looped_recipe(pairs_at_once, monkeypatch):
    monkeypatch.setattr(assigner, "PAIRS_AT_ONCE", pairs_at_once)
    class_maps, side_maps = head_maps(3)
    boxes, labels = random_targets([7, 0, 2])
    ours = list(HEAD.losses(class_maps, side_maps, **pad_targets(boxes, labels)).values())
    looped = looped_losses(class_maps, side_maps, boxes, labels)
    torch.testing.assert_close(ours, looped, rtol=1e-4, atol=1e-5)
    grads = [torch.autograd.grad(sum(losses), class_maps + side_maps) for losses in (ours, looped)]
    torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("counts", [[0, 0], [1000, 1]])
def test_empty_and_crowded_batches_give_finite_losses_and_reach_every_tower(counts):
    class_maps, side_maps = head_maps(2)
    losses = HEAD.losses(class_maps, side_maps, **pad_targets(*random_targets(counts)))
    grads = torch.autograd.grad(sum(losses.values()), class_maps + side_maps)
    assert all(x.isfinite().all() for x in [*losses.values(), *grads])
    assert (losses["loss_box"] > 0) == any(counts)


def test_a_box_between_the_cell_centres_is_still_learned():
    targets = pad_targets([torch.tensor([[13.0, 13.0, 17.0, 17.0]])], [torch.tensor([0])])
    assert 0 < HEAD.losses(*head_maps(1), **targets)["loss_box"] < math.inf


def test_a_box_labelled_twice_claims_each_point_once():
    maps, (boxes, labels) = head_maps(1), random_targets([1])
    once, twice = (pad_targets([boxes[0].repeat(n, 1)], [labels[0].repeat(n)]) for n in (1, 2))
    torch.testing.assert_close(HEAD.losses(*maps, **once), HEAD.losses(*maps, **twice))
