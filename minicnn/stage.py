"""A stage: a trained network with a fixed crop size. Predictors and verifiers are cascades of stages."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from minicnn.checks import as_integer
from minicnn.frames import Frames
from minicnn.frozen_cache import FrozenCache
from minicnn.images import MID_GREY
from minicnn.layers import Layer
from minicnn.layers.sequential import check_layer
from minicnn.serialization.archive import Arrays, Settings
from minicnn.serialization.saving import deserialize_network, serialize_network
from minicnn.warping import Size, as_crop_size, warp

MAX_PIXELS = 1024**2


class Stage:
    """A network that runs on grey crops of one size.

    Args:
        net: The network. Predictions use its current weights.
        size: The crops' (height, width), or one number for a square.
        auxiliary_count: The number of the network's last outputs that `predict` omits, such as uncertainties.

    Raises:
        ValueError: If a crop would have more than 1024² pixels.
    """

    def __init__(self, net: Layer, size: Size, auxiliary_count: int = 0) -> None:
        check_layer("net", net)
        self.net, self.size = net, as_crop_size(size)
        self.auxiliary_count = as_integer("auxiliary_count", auxiliary_count, minimum=0)
        self._cache = FrozenCache()
        if math.prod(self.size) > MAX_PIXELS:
            raise ValueError(f"size is {size}; the limit is {MAX_PIXELS:,} pixels.")

    def crops(self, pixels: np.ndarray, frames: Frames) -> np.ndarray:
        """Return the network's inputs (n, height, width, 1), from a grey image."""
        crops = warp(pixels, frames.compute_matrices(self.size), self.size)
        crops -= MID_GREY
        return crops[..., None]

    def predict(self, crops: np.ndarray) -> np.ndarray:
        return self.predict_all(crops)[:, : -self.auxiliary_count or None]

    def predict_all(self, crops: np.ndarray) -> np.ndarray:
        """The network's outputs, including the auxiliary ones."""
        return self._cache.get_frozen(self.net).predict(crops)

    def __repr__(self) -> str:
        return f"<Stage: a network for crops of {self.size[1]}×{self.size[0]} pixels>"

    @staticmethod
    def pack(stages: Sequence[Stage], half: bool) -> tuple[list[Settings], Arrays]:
        """Return the stages as archive contents. A shared network is stored as its first stage's index."""
        settings: list[Settings] = []
        arrays: Arrays = {}
        first_indices: dict[int, int] = {}
        for index, stage in enumerate(stages):
            first_index = first_indices.setdefault(id(stage.net), index)
            common = {"size": stage.size, "auxiliary_count": stage.auxiliary_count}
            if first_index < index:
                settings.append({"net": first_index} | common)
                continue
            network, weights = serialize_network(stage.net, half=half, prefix=f"look{index}/")
            settings.append({"net": network} | common)
            arrays |= weights
        return settings, arrays

    @staticmethod
    def unpack(settings: list[Any], arrays: Arrays, layers: Collection[type[Layer]]) -> list[Stage]:
        """The inverse of `pack`."""
        stages: list[Stage] = []
        for index, stage in enumerate(settings):
            if isinstance(stage["net"], int):
                network = stages[as_integer("the index of a shared network", stage["net"], minimum=0)].net
            else:
                network = deserialize_network(stage["net"], arrays, layers, prefix=f"look{index}/")
            stages.append(Stage(network, stage["size"], stage.get("auxiliary_count", 0)))
        return stages
