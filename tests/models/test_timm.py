"""timm's contract, which every registered model meets."""

import copy
import pickle

import pytest
import timm
import timm.optim
import torch
from timm.models import create_feature_extractor, group_parameters

import r2mm  # noqa: F401

MODELS = ["r2net_t_exact", "r2net_n", "r2net_n_exact", "symnet_n"]
every_model = pytest.mark.parametrize("name", MODELS)


def images(channels=3, size=(64, 64)):
    return torch.rand(2, channels, *size, generator=torch.Generator().manual_seed(0))


def test_all_names_are_registered():
    expected = {f"r2net_{size}{form}" for size in "nsmx" for form in ("", "_exact")} | {"r2net_t_exact", "symnet_n"}
    assert set(timm.list_models(["r2net*", "symnet*"])) == expected


@pytest.mark.parametrize(
    ("name", "classes", "count"),
    [("r2net_n", 100, 873_884), ("r2net_n", 10, 758_594), ("r2net_m", 100, 6_004_420)],
)
def test_parameter_counts(name, classes, count):
    assert sum(p.numel() for p in timm.create_model(name, num_classes=classes).parameters()) == count


def test_size_x_has_20_5_million_parameters():
    count = sum(p.numel() for p in timm.create_model("r2net_x", num_classes=10).parameters())
    assert round(count / 1e6, 1) == 20.5


@every_model
def test_every_parameter_gets_a_gradient(name):
    model = timm.create_model(name, in_chans=1, num_classes=7, drop_path_rate=0.1, drop_rate=0.1)
    logits = model(images(channels=1))
    logits.square().sum().backward()
    assert logits.shape == (2, 7)
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())
    assert max(m.drop_prob for m in model.modules() if isinstance(m, timm.layers.DropPath)) == pytest.approx(0.1)


@every_model
def test_head_and_default_cfg(name):
    model = timm.create_model(name).eval()
    cfg, state = model.pretrained_cfg, model.state_dict()
    assert f"{cfg['first_conv']}.weight" in state and f"{cfg['classifier']}.weight" in state
    assert timm.data.resolve_model_data_config(model)["input_size"] == (3, 224, 224)
    features = model.forward_features(images())
    assert features.shape == (2, model.num_features, 2, 2)
    assert model.forward_head(features, pre_logits=True).shape == (2, model.head_hidden_size)
    assert model.get_classifier().out_features == 1000
    model.reset_classifier(0)
    assert model(images()).shape == (2, model.num_features)
    assert timm.create_model(name, num_classes=0, global_pool="")(images()).shape == features.shape


@every_model
def test_feature_maps(name):
    model = timm.create_model(name).eval()
    last, maps = model.forward_intermediates(images())
    assert torch.equal(last, model.forward_features(images()))
    expected = [(2, info["num_chs"], *[64 // info["reduction"]] * 2) for info in model.feature_info]
    assert [x.shape for x in maps] == expected
    for feature_cls in (None, "getter"):
        options = dict(feature_cls=feature_cls) if feature_cls else {}
        extractor = timm.create_model(name, features_only=True, out_indices=(1, 3), **options)
        assert [x.shape for x in extractor(images())] == [expected[1], expected[3]]


@every_model
def test_small_input_form(name):
    model = timm.create_model(name, small_input=True)
    assert model.forward_features(images(size=(32, 32))).shape[2:] == (8, 8)
    assert timm.data.resolve_model_data_config(model)["input_size"] == (3, 32, 32)


@every_model
def test_torchscript_and_fx(name):
    model = timm.create_model(name).eval()
    expected = model(images())
    torch.testing.assert_close(torch.jit.script(model)(images()), expected)
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(images()), expected)
    torch.testing.assert_close(create_feature_extractor(model, {"head.fc": "y"})(images())["y"], expected)


@every_model
def test_checkpointing_changes_neither_gradients_nor_statistics(name):
    plain = timm.create_model(name, num_classes=3)
    lean = copy.deepcopy(plain)
    lean.set_grad_checkpointing()
    for model in (plain, lean):
        model(images()).square().sum().backward()
    torch.testing.assert_close(lean.state_dict(), plain.state_dict())
    torch.testing.assert_close([p.grad for p in lean.parameters()], [p.grad for p in plain.parameters()])


@every_model
def test_copies_and_checkpoints(name, tmp_path):
    model = timm.create_model(name, num_classes=3)
    model(images()).sum().backward()
    torch.save(model.state_dict(), tmp_path / "weights.pth")
    expected = model.eval()(images())
    loaded = timm.create_model(name, num_classes=3, checkpoint_path=tmp_path / "weights.pth")
    for other in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other.eval()(images()), expected)


@every_model
def test_groups_cover_every_parameter(name):
    model = timm.create_model(name)
    groups = group_parameters(model, model.group_matcher(coarse=True))
    assert len(groups) >= 5
    assert sum(map(len, groups.values())) == len(list(model.parameters()))


def test_optimizer_gives_delta_no_decay():
    optimizer = timm.optim.create_optimizer_v2(timm.create_model("r2net_n"), "adamw", weight_decay=0.05)
    decays = [g["weight_decay"] for g in optimizer.param_groups for p in g["params"] if p.shape == (4, 2, 2)]
    assert decays == [0.0] * 18


def test_missing_pretrained_weights_are_an_error():
    with pytest.raises(RuntimeError, match="No pretrained weights exist for r2net_x"):
        timm.create_model("r2net_x", pretrained=True)


def test_exact_models_refuse_options_that_break_the_symmetry():
    with pytest.raises(ValueError, match="group_order=4"):
        timm.create_model("r2net_n_exact", group_order=8)


@pytest.mark.parametrize(
    ("name", "invariant"), [("r2net_t_exact", True), ("r2net_n_exact", True), ("symnet_n", True), ("r2net_n", False)]
)
def test_logits_under_quarter_turns_after_training(name, invariant):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=2)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 0.9  # stale statistics would shrink the logits and hide an error
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(4):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images()), torch.tensor([0, 1])).backward()
        optimizer.step()
    for size in [(100, 100), (97, 130)]:
        x = images(size=size)
        model.train()(x)  # statistics that suit this size keep the logits in a trained model's range
        model.eval()
        error = max((model(x.rot90(k, (2, 3))) - model(x)).abs().max() for k in (1, 2, 3))
        assert (error < 1e-4) == invariant


@every_model
def test_weights_bring_their_strides_or_name_a_conflict(name):
    trained, fresh = timm.create_model(name, small_input=True).eval(), timm.create_model(name).eval()
    fresh.load_state_dict(trained.state_dict())
    assert torch.equal(fresh(images(size=(16, 16))), trained(images(size=(16, 16))))
    assert [info["reduction"] for info in fresh.feature_info] == [1, 1, 1, 2, 4]
    with pytest.raises(ValueError, match=r"need strides=\(1, 1, 1, 2, 2\)"):
        timm.create_model(name, strides=(2, 1, 1, 1, 1)).load_state_dict(trained.state_dict())
