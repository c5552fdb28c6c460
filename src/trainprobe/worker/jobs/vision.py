"""Ready-made jobs for the models of torchvision and timm."""

import inspect
from functools import partial
from typing import Any

import torch

from trainprobe.errors import UsageError
from trainprobe.job import Job
from trainprobe.records.wording import nearest
from trainprobe.worker.jobs.batches import Noise
from trainprobe.worker.jobs.flags import Flags, refuse

OBJECTS = 20  # per image, unless --objects says otherwise
_FRAMES = 16


def torchvision_job(name: str, flags: Flags) -> Job:
    """Classification, segmentation, detection or video, by where torchvision keeps the model."""
    from torchvision import models

    if name.lower() not in models.list_models():
        raise UsageError(f"torchvision has no model {name!r}.{nearest(name, models.list_models())}")
    builder = models.get_model_builder(name)
    family = builder.__module__.split(".")[2]
    if family in ("quantization", "optical_flow"):
        raise UsageError(f"There is no ready-made job for {family} models. Write a trainprobe.Job.")
    if family != "detection":
        refuse(flags, ["objects"], f"{name}, which is not a detector")

    weights = models.get_model_weights(name).DEFAULT
    classes = len(weights.meta["categories"])
    shape = input_shape(flags, _usual_shape(family, weights))
    if shape[0] != 3:
        raise UsageError(f"torchvision's models take 3 channels, not {shape[0]}. Change --input.")
    options: dict[str, Any] = {"weights": weights if flags.pretrained else None}
    if "weights_backbone" in inspect.signature(builder).parameters:
        options["weights_backbone"] = None  # the default downloads one
    if family == "vision_transformer" and not flags.pretrained:
        options["image_size"] = shape[-1]

    def batch(n: int) -> Any:
        if family == "detection":
            count, kind = flags.objects or OBJECTS, builder.__module__.rpartition(".")[2]
            extras = kind == "mask_rcnn", kind == "keypoint_rcnn"
            targets = [detection_target(shape, classes, count, *extras) for _ in range(n)]
            return [Noise(shape) for _ in range(n)], targets
        if family == "segmentation":
            return Noise((n, *shape)), Noise((n, *shape[1:]), classes)
        return Noise((n, *shape)), torch.randint(classes, (n,))

    return Job(partial(builder, **options), batch)


def timm_job(name: str, flags: Flags) -> Job:
    """Image classification at the size in the model's configuration."""
    import timm

    refuse(flags, ["objects"], f"{name}, which is not a detector")
    if not timm.is_model(name):
        raise UsageError(f"timm has no model {name!r}.{nearest(name, timm.list_models())}")
    try:
        found = timm.models.get_pretrained_cfg(name)
    except RuntimeError:
        tags = timm.list_pretrained(name.partition(".")[0] + ".*")
        raise UsageError(f"timm has no weights {name!r}.{nearest(name, tags)}") from None
    config = found or timm.models.PretrainedCfg()
    shape = input_shape(flags, tuple(config.input_size))
    classes = config.num_classes or 1000  # self-supervised weights come without a head
    options = {"pretrained": flags.pretrained, "num_classes": classes, "in_chans": shape[0]}
    if config.fixed_input_size and shape[1:] != tuple(config.input_size[1:]):
        options["img_size"] = shape[1] if shape[1] == shape[2] else shape[1:]
    return Job(
        partial(timm.create_model, name, **options),
        lambda n: (Noise((n, *shape)), torch.randint(classes, (n,))),
    )


def input_shape(flags: Flags, usual: tuple[int, ...]) -> tuple[int, ...]:
    """`--input` if it has the axes that the model needs, or the usual shape without it."""
    if flags.input is not None and len(flags.input) != len(usual):
        example = "x".join(map(str, usual))
        raise UsageError(f"--input is one sample's shape. For this model it is like {example}.")
    return flags.input or usual


def _usual_shape(family: str, weights: Any) -> tuple[int, ...]:
    if family == "detection":  # these resize images themselves
        return (3, 800, 800)
    preset = weights.transforms()
    side = (preset.resize_size if family == "segmentation" else preset.crop_size)[0]
    return (3, _FRAMES, side, side) if family == "video" else (3, side, side)


def detection_target(
    shape: tuple[int, ...], classes: int, count: int, masks: bool, keypoints: bool
) -> dict[str, Any]:
    """One image's targets, with as many objects as it may ever hold."""
    height, width = shape[1:]
    scale = torch.tensor([width, height])
    corners = torch.rand(count, 2) * 0.5 * scale
    sizes = (0.1 + 0.4 * torch.rand(count, 2)) * scale
    target: dict[str, Any] = {
        "boxes": torch.cat([corners, corners + sizes], dim=1),
        "labels": torch.randint(1, classes, (count,)),
    }
    if masks:
        target["masks"] = torch.zeros(count, height, width, dtype=torch.uint8)
        for mask, box in zip(target["masks"], target["boxes"].int().tolist(), strict=True):
            mask[box[1] : box[3], box[0] : box[2]] = 1
    if keypoints:  # COCO's 17 joints, all visible
        points = corners[:, None] + torch.rand(count, 17, 2) * sizes[:, None]
        target["keypoints"] = torch.cat([points, torch.ones(count, 17, 1)], dim=2)
    return target
