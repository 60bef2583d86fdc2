"""Fine-tune timm's ResNet-18 from Hugging Face: `load_weights` with `rename`, and `freeze`.

It downloads 47 MB once, and trains a new head on the digits, or on your own images.

Run: pip install huggingface_hub pillow && python examples/finetune_resnet.py [FOLDER]
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax
from flax import linen as nn
from huggingface_hub import hf_hub_download
from image_folder import read_folder
from PIL import Image
from sklearn.datasets import load_digits

import adapters

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def conv_norm(x: jax.Array, width: int, size: int, stride: int, conv: str, norm: str) -> jax.Array:
    # PyTorch pads both sides alike, which "SAME" does not do at stride 2.
    x = nn.Conv(width, (size, size), stride, padding=size // 2, use_bias=False, name=conv)(x)
    # `freeze` holds the running statistics; only the module can choose to normalise by them.
    return nn.BatchNorm(use_running_average=True, name=norm)(x)


class Block(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        h = nn.relu(conv_norm(x, self.width, 3, self.stride, "conv1", "bn1"))
        h = conv_norm(h, self.width, 3, 1, "conv2", "bn2")
        if self.stride > 1:
            x = conv_norm(x, self.width, 1, self.stride, "downsample.0", "downsample.1")
        return nn.relu(x + h)


class ResNet18(nn.Module):
    """From RGB bytes to 512 features."""

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.relu(conv_norm((images / 255 - MEAN) / STD, 64, 7, 2, "conv1", "bn1"))
        x = nn.max_pool(x, (3, 3), (2, 2), padding=((1, 1), (1, 1)))
        for layer, width in enumerate((64, 128, 256, 512), start=1):
            x = Block(width, stride=1 if layer == 1 else 2, name=f"layer{layer}.0")(x)
            x = Block(width, stride=1, name=f"layer{layer}.1")(x)
        return x.mean(axis=(1, 2))


def from_pytorch(name: str, array: np.ndarray) -> tuple[str, np.ndarray] | None:
    """Turn "layer1.0.conv1.weight" into "backbone/layer1.0/conv1/kernel", and so on."""
    *parts, leaf = name.split(".")
    if parts == ["fc"] or leaf == "num_batches_tracked":
        return None
    layer = ".".join(parts[:2]) + "/" + ".".join(parts[2:]) if parts[2:] else parts[0]
    if leaf.startswith("running_"):
        return f"backbone/batch_stats/{layer}/{leaf.removeprefix('running_')}", array
    if array.ndim == 4:
        return f"backbone/{layer}/kernel", array.transpose(2, 3, 1, 0)
    return f"backbone/{layer}/{leaf.replace('weight', 'scale')}", array


def read_digits(size: int) -> tuple[np.ndarray, np.ndarray]:
    digits = load_digits()
    small = (Image.fromarray(image) for image in (digits.images * 255 / 16).astype(np.uint8))
    large = [np.asarray(image.resize((size, size)).convert("RGB")) for image in small]
    return np.stack(large), digits.target


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a new head on a frozen ResNet-18.")
    parser.add_argument("folder", nargs="?", type=Path, help="one subfolder of images per class")
    parser.add_argument("--epochs", type=int, default=3, help="default: 3")
    parser.add_argument("--size", type=int, help="side in pixels; default: 224, or 96 for digits")
    args = parser.parse_args()
    if args.epochs < 1 or (args.size is not None and args.size < 1):
        parser.error("--epochs and --size must be at least 1")

    x, names = (
        read_folder(args.folder, args.size or 224) if args.folder else read_digits(args.size or 96)
    )
    classes, y = np.unique(names, return_inverse=True)
    held_out = np.zeros(len(y), bool)
    for label in range(len(classes)):  # A fifth of each class, and at least one image.
        held_out[np.random.default_rng(0).permutation(np.flatnonzero(y == label))[::5]] = True
    print(f"{len(x):,} images, {held_out.sum():,} held out. Classes:", ", ".join(map(str, classes)))

    head = nn.Dense(len(classes), kernel_init=nn.initializers.zeros)
    model = adapters.Model(
        adapters.chain(backbone=ResNet18(), head=head),
        loss="crossentropy",
        metrics=["accuracy"],
        optimizer=optax.adam(1e-2),
        freeze="backbone",
    )
    model.init(x)
    file = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    report = model.load_weights(file, rename=from_pytorch, strict=False)
    print(f"Loaded {len(report.loaded)} arrays. New: {', '.join(report.missing)}")
    if report.unused or any(path.startswith("backbone") for path in report.missing):
        raise SystemExit(f"Expected the file to fill the backbone. Unused: {report.unused}")

    model.fit(x[~held_out], y[~held_out], epochs=args.epochs)
    accuracy = model.evaluate(x[held_out], y[held_out])["accuracy"]

    baseline = np.bincount(y[held_out]).max() / held_out.sum()
    print(f"Held-out accuracy: {accuracy:.3f} (the commonest class: {baseline:.3f})")
    if accuracy < baseline + 0.5 / held_out.sum():
        raise SystemExit("Expected to beat the commonest class. Try more images or more --epochs.")


if __name__ == "__main__":
    main()
