"""Training the detector's network with `fit`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from hogsvm.cnn.image_store import store_images
from hogsvm.cnn.loss import compute_detection_loss
from hogsvm.cnn.mining import mine_hard_examples
from hogsvm.cnn.network import Widths, build_network
from hogsvm.cnn.sampling import CropDataset, Sampling
from minicnn.annotations import LabelledImage
from minicnn.layers import Layer
from minicnn.layers.randomness import use_seed
from minicnn.optim.muon import Muon
from minicnn.serialization.archive import FilePath
from minicnn.training.loop import fit

WARMUP_EPOCHS = 0.5
DECAY_FRACTION = 0.7  # Of the epochs, over which the learning rate falls linearly to 0.
WEIGHT_DECAY = 0.05


@dataclass(frozen=True, kw_only=True)
class DetectorRecipe:
    """The size of the network, and how it is trained. An epoch is only the interval between checkpoints."""

    widths: Widths
    epochs: int
    steps_per_epoch: int = 250
    batch_size: int = 16
    lr: float = 4e-3
    zoom: float = 1  # Of the detector that will run the network.
    sampling: Sampling = field(default_factory=Sampling)

    def compute_lr_factor(self, epochs_done: float) -> float:
        decay = (self.epochs - epochs_done) / (DECAY_FRACTION * self.epochs)
        return min(epochs_done / WARMUP_EPOCHS, 1, decay)


def train_network(
    images: Sequence[LabelledImage],
    recipe: DetectorRecipe,
    network: Layer | None = None,
    *,
    seed: int = 0,
    checkpoint: FilePath | None = None,
    progress: bool = True,
) -> Layer:
    """Train a network for `CNNDetector`. If `checkpoint` exists, training resumes from it.

    Without a `network`, training starts from scratch. A trained one is trained further, in place, and its
    errors supply the recipe's hard examples.
    """
    stored_images, checksum = store_images(images, progress)
    length, hard_examples = recipe.steps_per_epoch * recipe.batch_size, None
    if network is None:
        with use_seed(seed):
            network = build_network(recipe.widths)
    elif recipe.sampling.hard_probability > 0:
        hard_examples = mine_hard_examples(network, recipe.zoom, stored_images, progress)
    fit(
        network,
        CropDataset(stored_images, checksum, recipe.sampling, length, seed, hard_examples),
        loss=compute_detection_loss,
        optimizer=Muon(network.parameters(), recipe.lr, weight_decay=WEIGHT_DECAY),
        epochs=recipe.epochs,
        batch_size=recipe.batch_size,
        schedule=recipe.compute_lr_factor,
        seed=seed,
        checkpoint=checkpoint,
        progress=progress,
    )
    return network
