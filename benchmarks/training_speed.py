"""A whole training step against PyTorch's, and what `fit` adds to it."""

import statistics
from collections.abc import Iterator
from pathlib import Path

import torch

import minicnn as nn
from benchmarks.networks import EXPERIMENTS, OTHERS, Case, build_case, create_torch_step, create_training_step
from benchmarks.timing import Row, time_interleaved
from minicnn.kernels.runtime.thread_pool import THREAD_COUNT
from minicnn.keypoints import IMM_NOSE_TIP, Augment, KeypointDataset, load_300w, load_imm

AUGMENT = Augment(rotation=15, shift=0.08, scale=0.1, mirror=True, brightness=0.3, saturation=0.3)
SLOW_CASES = EXPERIMENTS[3:]  # The others alternate more often, since a shared CPU's speed drifts.


def run_benchmarks(data: Path | None) -> Iterator[Row]:
    torch.set_num_threads(THREAD_COUNT)
    yield from map(time_training_step, EXPERIMENTS)
    ratios = []
    for row in map(time_training_step, OTHERS):
        ratios.append(row.theirs / row.ours)
        yield row
    yield Row(f"geometric mean of the last {len(ratios)} ratios", statistics.geometric_mean(ratios), "×")
    if data is not None:
        yield from time_fit_epochs(data)


def time_training_step(case: Case) -> Row:
    batch = build_case(case)
    steps = create_training_step(*batch), create_torch_step(*batch, True), create_torch_step(*batch, False)
    ours, *theirs = time_interleaved(*steps, seconds=1.5, rounds=3 if case in SLOW_CASES else 12)
    layout = "channels last" if theirs[0] < theirs[1] else "channels first"
    return Row(f"`{case[0].__name__}`, batch {case[1][0]}", ours, "ms", "PyTorch", min(theirs), layout)


def time_fit_epochs(data: Path) -> Iterator[Row]:
    imm = load_imm(data)[:192]
    nose = Augment(**{**vars(AUGMENT), "mirror": [0]})
    datasets = [
        KeypointDataset(imm.select_points(IMM_NOSE_TIP), (60, 80), nose),
        KeypointDataset(imm, (120, 160), AUGMENT),
        KeypointDataset(load_300w(data, "course_train")[:64], 224, AUGMENT),
    ]
    for case, dataset in zip([EXPERIMENTS[1], EXPERIMENTS[2], EXPERIMENTS[4]], datasets, strict=True):
        yield time_fit_epoch(case, dataset)


def time_fit_epoch(case: Case, dataset: KeypointDataset) -> Row:
    network, batch_size = build_case(case)[0], case[1][0]
    optimizer = nn.Adam(network.parameters(), lr=1e-4)
    batches = [
        dataset.batch(slice(start, start + batch_size)) for start in range(0, len(dataset), batch_size)
    ]
    epoch, steps = time_interleaved(
        lambda: nn.fit(network, dataset, optimizer=optimizer, batch_size=batch_size, progress=False),
        lambda: [nn.train_step(network, x, y, nn.mse, optimizer) for x, y in batches],
        seconds=3,
    )
    work = f"`fit` of `{case[0].__name__}`, {len(dataset)} augmented images"
    return Row(work, epoch, "ms", "its bare steps", steps, f"{epoch / steps - 1:+.0%}")
