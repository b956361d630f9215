"""examples/resnet.py on a tiny random model, and on timm's with `pytest -m download`."""

import json

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import pynative as pn

pytest.importorskip("huggingface_hub")
pytest.importorskip("safetensors")
pytest.importorskip("PIL")

import resnet
from PIL import Image
from safetensors.numpy import load_file, save_file

MEAN, STD = [0.5, 0.4, 0.3], [0.2, 0.25, 0.5]
INPUTS = {"input_size": [3, 40, 40], "crop_pct": 0.5, "mean": MEAN, "std": STD}
CONFIG = {
    "architecture": "resnet18",
    "num_classes": 7,
    "num_features": 32,
    "pretrained_cfg": INPUTS,
}
IMAGES = np.random.default_rng(1).standard_normal((2, 3, 45, 38), np.float32)


@pytest.fixture
def arrays():
    rng = np.random.default_rng(0)

    def draw(name, shape):
        if len(shape) > 1:
            return rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        return rng.uniform(-0.2, 0.2, shape) + name.endswith(("weight", "running_var"))

    shapes = resnet.Config(7, 32, 40, 0.5, MEAN, STD).shapes()
    return {name: draw(name, shape).astype(np.float32) for name, shape in shapes.items()}


@pytest.fixture
def folder(tmp_path, arrays):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    save_file(arrays, tmp_path / "model.safetensors")
    Image.new("RGB", (90, 60), (255, 51, 0)).save(tmp_path / "orange.png")
    return tmp_path


@pytest.fixture
def model(folder):
    return resnet.load_model(str(folder))


def network(w, x, layer, pool):
    """ResNet-18, given `layer(x, conv, norm, stride)` and the pooling of some other library."""
    x = pool(layer(x, "conv1", "bn1", 2).clip(min=0))
    for stage in range(1, 5):
        for block in (f"layer{stage}.0", f"layer{stage}.1"):
            stride = 2 if f"{block}.downsample.0.weight" in w else 1
            h = layer(x, f"{block}.conv1", f"{block}.bn1", stride).clip(min=0)
            if stride == 2:
                x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
            x = (x + layer(h, f"{block}.conv2", f"{block}.bn2", 1)).clip(min=0)
    return x.mean((2, 3)) @ w["fc.weight"].T + w["fc.bias"]


def expected_logits(w, images):
    """The network in float64 NumPy."""

    def windows(x, size, stride):
        x = np.pad(x, [(0, 0)] * 2 + [(size // 2, size // 2)] * 2)
        return sliding_window_view(x, (size, size), (2, 3))[:, :, ::stride, ::stride]

    def layer(x, conv, norm, stride):
        kernel = w[f"{conv}.weight"]
        x = np.einsum("nchwij,ocij->nhwo", windows(x, kernel.shape[-1], stride), kernel)
        x = (x - w[f"{norm}.running_mean"]) / np.sqrt(w[f"{norm}.running_var"] + 1e-5)
        return np.moveaxis(x * w[f"{norm}.weight"] + w[f"{norm}.bias"], 3, 1)

    return network(w, images.astype(np.float64), layer, lambda x: windows(x, 3, 2).max((4, 5)))


def orange(size):
    """What the model should be given for orange.png."""
    pixel = (np.array([1, 0.2, 0]) - MEAN) / STD
    return np.broadcast_to(pixel[:, None, None], (1, 3, size, size))


def run(folder, *args):
    resnet.main([str(folder / "orange.png"), "--model", str(folder), *args])


def test_logits_match_numpy(model, arrays):
    logits = model(pn.asarray(IMAGES))
    assert logits.dtype == pn.float32
    np.testing.assert_allclose(logits.numpy(), expected_logits(arrays, IMAGES), atol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.01), ("bfloat16", 0.08)])
def test_autocast_lowers_the_logits_and_keeps_the_weights(model, arrays, dtype, tolerance):
    if dtype == "bfloat16":
        pytest.importorskip("ml_dtypes")
    with pn.autocast(dtype):
        logits = model(pn.asarray(IMAGES))
    assert logits.dtype.name == dtype
    np.testing.assert_allclose(logits.tolist(), expected_logits(arrays, IMAGES), atol=tolerance)
    for name, weight in model.weights.items():
        np.testing.assert_array_equal(weight.numpy(), arrays[name], strict=True)


def test_layers_run_in_scopes_named_after_their_weights(model, arrays):
    with pn.record() as calls:
        model(pn.asarray(IMAGES))
    scopes = [c.scope for c in calls if c.op_name in ("conv2d", "batch_norm", "linear")]
    assert sorted(scopes) == sorted({name.rpartition(".")[0] for name in arrays})


def test_preprocessing_keeps_the_middle_and_normalises_it(model):
    picture = Image.new("RGB", (200, 100), "blue")
    picture.paste((255, 51, 0), (70, 20, 130, 80))
    images = resnet.preprocess(picture, model.config)
    assert images.dtype == pn.float32
    np.testing.assert_allclose(images.numpy(), orange(40), atol=1e-6)


@pytest.mark.parametrize(
    ("mode", "colour"), [("L", 51), ("LA", (51, 9)), ("RGBA", (51, 51, 51, 9)), ("I;16", 51 * 257)]
)
def test_pictures_are_read_as_rgb(tmp_path, mode, colour):
    Image.new(mode, (3, 2), colour).save(tmp_path / "grey.png")
    pixels = np.asarray(resnet.load_picture(tmp_path / "grey.png"))
    np.testing.assert_array_equal(pixels, np.full((2, 3, 3), 51, np.uint8), strict=True)


def test_the_command_prints_the_likeliest_classes(folder, arrays, capsys):
    run(folder)
    odds = np.exp(expected_logits(arrays, orange(40))[0])
    lines = [f"class {i:3}  {odds[i] / odds.sum():6.1%}" for i in np.argsort(-odds)[:5]]
    assert capsys.readouterr().out.splitlines() == lines


def test_the_command_needs_no_picture(folder, capsys):
    resnet.main(["--model", str(folder), "--autocast", "float16", "--keep-float32", "fc"])
    assert capsys.readouterr().out.count("class") == 5


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "orange.png"])
def test_a_damaged_or_missing_file_is_named(folder, file):
    (folder / file).write_text("damaged")
    with pytest.raises(SystemExit, match=file):
        run(folder)
    (folder / file).unlink()
    with pytest.raises(SystemExit, match=file):
        run(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "resnet50"}, "'resnet50', not 'resnet18'"),
        ({"pretrained_cfg": {}}, "has no field 'input_size'"),
        ({"num_classes": 8}, r"fc.weight as \(7, 32\); the config says \(8, 32\)"),
    ],
)
def test_a_config_that_does_not_fit_is_explained(folder, change, message):
    (folder / "config.json").write_text(json.dumps(CONFIG | change))
    with pytest.raises(SystemExit, match=message):
        run(folder)


def test_an_overflow_is_reported_instead_of_ranked(folder, arrays):
    arrays["fc.bias"][0] = 1e6
    save_file(arrays, folder / "model.safetensors")
    with pytest.raises(SystemExit, match="inf or NaN in float16"):
        run(folder, "--autocast", "float16")


@pytest.mark.download
def test_resnet18_matches_pytorch():
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    arrays = load_file(resnet.locate(resnet.DEFAULT_MODEL, "model.safetensors"))
    w = {name: torch.tensor(array) for name, array in arrays.items()}

    def layer(x, conv, norm, stride):
        kernel = w[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(w[f"{norm}.{part}"] for part in parts))

    model = resnet.load_model(resnet.DEFAULT_MODEL)
    images = resnet.preprocess(resnet.synthetic_picture(), model.config)
    expected = network(
        w, torch.tensor(images.numpy()), layer, lambda x: functional.max_pool2d(x, 3, 2, 1)
    )
    np.testing.assert_allclose(model(images).numpy(), expected.numpy(), atol=1e-4, strict=True)
