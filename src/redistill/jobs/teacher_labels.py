"""One soft label for each image or tile, from the teacher: the mean of its logits over ten views."""

import numpy as np
import torch

from redistill.batches.crops import Cropper
from redistill.batches.planner import resized_crops
from redistill.jobs.teachers import TeacherInfo
from redistill.labels.image_labels import ImageLabels
from redistill.models.frozen import Labeller, images_a_call
from redistill.runtime.context import Runtime, random_state
from redistill.sources.folder import FolderSource

VIEWS = 10
_CROP_SCALE = (0.5, 1.0)


def teacher_labels(
    images: FolderSource, across: int, teacher: TeacherInfo, classes: dict[int, str], mirror: bool, runtime: Runtime
) -> ImageLabels:
    """`across`: the tiles along an image's side. `classes`: the name of each of the teacher's outputs to keep.

    Every tile of one size gets the same crops. With `mirror`, every second crop is mirrored.
    """
    preprocessing = teacher.model_info.preprocessing
    crops = []
    for number, shape in enumerate(images.shapes(np.arange(len(images)))):
        boxes = resized_crops(random_state(0, "image labels"), np.tile(shape // across, (VIEWS, 1)), _CROP_SCALE)
        for place in np.ndindex(across, across):
            corners = boxes[:, :2] + place * shape // across
            crops.append(np.column_stack([np.full(VIEWS, number), corners, boxes[:, 2:]]))

    labeller = Labeller(teacher.load(), preprocessing, runtime, tuple(classes))
    batch_size = VIEWS * max(1, images_a_call(preprocessing.image_size, runtime.device) // VIEWS)
    means = []
    cropper = Cropper(images, preprocessing, runtime.device)
    for views in cropper.in_batches(np.concatenate(crops), preprocessing.image_size, batch_size):
        if mirror:
            views[1::2] = views[1::2].flip(3)
        means.append(labeller(views).unflatten(0, (-1, VIEWS)).mean(1).cpu())
    names = [images.names[position] for position in images.positions.tolist()]
    return ImageLabels(list(classes.values()), dict(zip(names, torch.cat(means).split(across**2), strict=True)))
