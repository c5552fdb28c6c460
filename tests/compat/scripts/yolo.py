"""Trains YOLO from its yaml, on a data set that it draws first."""

import os
import sys
from pathlib import Path

from PIL import Image, ImageDraw


def stay_offline(event, details):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        raise OSError("This script uses no network.")
    if event == "subprocess.Popen" and "curl" in str(details[:2]):
        raise OSError("This script uses no network.")


sys.addaudithook(stay_offline)
# It would download a font for its plots, and weights to check AMP with.
os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": os.getcwd()}
Path("Ultralytics").mkdir()
Path("Ultralytics/Arial.ttf").touch()

from ultralytics import YOLO  # noqa: E402

root = Path("squares").resolve()
for split, count in (("train", 300), ("val", 8)):
    for kind in ("images", "labels"):
        (root / kind / split).mkdir(parents=True)
    for index in range(count):
        image = Image.new("RGB", (64, 64))
        ImageDraw.Draw(image).rectangle((16, 16, 48, 48), fill=(255, index % 256, 0))
        image.save(root / "images" / split / f"{index}.jpg")
        (root / "labels" / split / f"{index}.txt").write_text("0 0.5 0.5 0.5 0.5\n")
Path("squares.yaml").write_text(
    f"path: {root}\ntrain: images/train\nval: images/val\nnames: [square]\n"
)

YOLO("yolov8n.yaml").train(
    data="squares.yaml",
    epochs=100,
    imgsz=64,
    batch=4,
    nbs=4,
    workers=0,
    plots=False,
    amp=False,
    device=0,
)
