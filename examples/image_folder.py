"""Reads a folder with one subfolder of images per class, for finetune_resnet.py."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps


def read_image(path: Path, size: int) -> np.ndarray:
    """The central square, upright and on white, as `(size, size, 3)` bytes."""
    with Image.open(path) as file:
        deep = file.mode.startswith("I;16") or (file.mode, file.format) == ("I", "PPM")
        image = ImageOps.exif_transpose(file)
    if deep:  # Pillow would clip 16-bit values at 255, which turns nearly all of them white.
        image = Image.fromarray(np.round(np.asarray(image) / 257).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its 32-bit or signed pixels have no fixed range; save it with 8 bits")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(ImageOps.fit(image.convert("RGB"), (size, size)))


def read_folder(folder: Path, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Images and their class names. Hidden files are ignored; other skipped files are named."""
    layout = f"Expected {folder / 'CLASS' / 'IMAGE'}, with at least 2 classes of 2 images each."
    if not folder.is_dir():
        raise SystemExit(f"'{folder}' is not a folder. {layout}")

    images, names = [], []
    counts: dict[str, int] = {}
    for entry in sorted(folder.iterdir()):
        if _is_hidden(entry, folder):
            continue
        if not entry.is_dir():
            print(f"Skipped {entry}: it is in no class's folder", file=sys.stderr)
            continue
        for path in sorted(entry.rglob("*")):
            if path.is_dir() or _is_hidden(path, folder):
                continue
            try:
                images.append(read_image(path, size))
            except Exception as error:  # Pillow's decoders raise many kinds on a damaged file.
                print(f"Skipped {path}: {error}", file=sys.stderr)
            else:
                names.append(entry.name)
        if entry.name in names:
            counts[entry.name] = names.count(entry.name)
        else:
            print(f"Skipped {entry}: it holds no readable image", file=sys.stderr)

    if len(counts) < 2 or min(counts.values()) < 2:
        raise SystemExit(f"Found these images per class: {counts or 'none'}. {layout}")
    return np.stack(images), np.array(names)


def _is_hidden(path: Path, folder: Path) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
