"""Copy-and-paste synthetic images: generated objects, blended into generated backgrounds."""

from pathlib import Path

import cv2
import numpy as np

FOLDER = Path("synthetic")
SIDE = 768
OBJECTS = 4


def texture(rng, side, grain):
    coarse = rng.integers(256, size=(grain, grain, 3), dtype=np.uint8)
    return cv2.resize(coarse, (side, side), interpolation=cv2.INTER_CUBIC)


def outline(rng, side):
    mask = np.zeros((side, side), np.uint8)
    corners = rng.integers(2, side - 2, size=(12, 2), dtype=np.int32)
    return cv2.fillConvexPoly(mask, cv2.convexHull(corners), 255)


def make_sample(index):
    """Write one image with its masks, and return the file's name."""
    rng = np.random.default_rng(index)
    image = texture(rng, SIDE, grain=6)
    masks = np.zeros((OBJECTS, SIDE, SIDE), np.uint8)
    for placed in masks:
        side = int(rng.integers(SIDE // 6, SIDE // 2))
        mask = outline(rng, side)
        x, y, width, height = cv2.boundingRect(mask)
        left, top = int(rng.integers(1, SIDE - width - 1)), int(rng.integers(1, SIDE - height - 1))
        placed[top : top + height, left : left + width] = mask[y : y + height, x : x + width] > 0
        centre = (left + width // 2, top + height // 2)
        image = cv2.seamlessClone(texture(rng, side, 24), image, mask, centre, cv2.NORMAL_CLONE)
    FOLDER.mkdir(exist_ok=True)
    path = FOLDER / f"{index}.npz"
    np.savez_compressed(path, image=image, masks=masks)
    return path
