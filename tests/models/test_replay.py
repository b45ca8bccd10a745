import copy

import pytest
import torch

from r2mm.layers.kernels.replay import GraphReplay
from r2mm.models.detector import sbdet

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("mixed", [False, True])
def test_replayed_training_equals_direct_training(mixed):
    torch.manual_seed(0)
    direct = sbdet("n", 3).cuda()
    replayed = copy.deepcopy(direct)
    replay = GraphReplay(replayed, "maps")
    batches = [torch.rand(size, 3, 64, 64, device="cuda") for size in (4, 4, 4, 2, 4, 2, 4, 2)]
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        for model, forward in ((direct, direct.maps), (replayed, replay)):
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            for step, images in enumerate(batches):
                with torch.autocast("cuda", torch.bfloat16, mixed):
                    classes, sides = forward(images)
                sum(x.float().square().mean() for x in classes + sides).backward()
                if step % 2:  # gradients accumulate over two steps
                    optimizer.step()
                    optimizer.zero_grad()
    assert replay.calls == 6
    torch.testing.assert_close(replayed.state_dict(), direct.state_dict())


def test_a_stale_backward_pass_is_refused():
    replay = GraphReplay(torch.nn.Conv2d(3, 4, 1).cuda())
    outputs = [replay(torch.rand(1, 3, 8, 8, device="cuda")) for _ in range(3)]
    with pytest.raises(RuntimeError, match="cuda_graphs=False"):
        outputs[1].sum().backward()
