"""Test-time augmentation by a horizontal flip."""

from collections.abc import Callable

import numpy as np

type ArrayFunction = Callable[[np.ndarray], np.ndarray]


def predict_with_flip(predict: ArrayFunction, crops: np.ndarray, unflip: ArrayFunction) -> np.ndarray:
    """Return the outputs (2, N, ...) for crops (N, H, W, C) and for their mirror images, run in one batch.

    `unflip` maps the outputs for the mirror images to the coordinates of the original crops.
    """
    outputs = predict(np.concatenate([crops, crops[:, :, ::-1]]))
    return np.array([outputs[: len(crops)], unflip(outputs[len(crops) :])])
