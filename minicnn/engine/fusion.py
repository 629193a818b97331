"""Planning: replacing layers by their operations, and fusing neighbours to save passes over memory.

A network is planned again at each call, which takes microseconds, so no plan can become stale.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from minicnn.checks import Array, as_contiguous_array
from minicnn.engine.acceleration import check_input, get_planner, is_reference_mode
from minicnn.engine.operations.activations import ReLUOperation
from minicnn.engine.operations.base import AnyOperation
from minicnn.engine.operations.containers import ConcatOperation, ResidualOperation, SequenceOperation
from minicnn.engine.operations.convolution import (
    AffineOperation,
    ConvolutionMaxPoolOperation,
    ConvolutionOperation,
    FrozenAffineOperation,
)
from minicnn.engine.operations.fallback import FallbackOperation
from minicnn.engine.operations.normalization import BatchNormMaxPoolOperation, BatchNormOperation
from minicnn.engine.operations.pooling import MaxPoolOperation
from minicnn.engine.operations.reshaping import IdentityOperation
from minicnn.engine.protocols import ConcatLike, LayerLike, ResidualLike, SequentialLike


def plan_network(network: LayerLike) -> AnyOperation:
    """Return the operation that runs a whole network."""
    return _plan_network_for(network, network.dtype)


def _plan_network_for(network: LayerLike, dtype: np.dtype[Any]) -> AnyOperation:
    if dtype == np.float32 and not is_reference_mode():
        return _plan_layer(network)
    if dtype == np.float64:
        network._propagate_float64()
    return FallbackOperation(network, dtype)


def start_training_step(network: LayerLike, x: Any) -> tuple[Array, Callable[[Array], None]]:
    """Run the forward pass in training mode. Return y, and a function that backpropagates dy once."""
    dtype = network.dtype  # It searches the layers, so it is read once.
    operation = _plan_network_for(network, dtype)
    x = as_contiguous_array("x", x, dtype)
    check_input(network, x.shape)
    y, saved = operation.forward(x, True)
    return y, lambda dy: operation.backward_parameters(as_contiguous_array("dy", dy, dtype), saved)


def plan_sequence(layer: SequentialLike) -> AnyOperation:
    return _plan_layers(layer.layers)


def plan_residual(layer: ResidualLike) -> AnyOperation:
    body, shortcut, tail = layer.get_branches()
    residual = ResidualOperation(layer, _plan_layers(body), _plan_layers(shortcut))
    return _fuse_operations([residual, *map(_plan_layer, tail)])


def plan_concat(layer: ConcatLike) -> AnyOperation:
    return ConcatOperation(layer, [_plan_layers([branch]) for branch in layer.branches])


def _plan_layer(layer: LayerLike) -> AnyOperation:
    planner = get_planner(layer)
    return planner(layer) if planner else FallbackOperation(layer)


def _plan_layers(layers: Iterable[LayerLike]) -> SequenceOperation:
    return _fuse_operations([_plan_layer(layer) for layer in layers])


def _fuse_operations(planned: list[AnyOperation]) -> SequenceOperation:
    operations: list[AnyOperation] = []
    sequences = (each.operations if type(each) is SequenceOperation else [each] for each in planned)
    for operation in itertools.chain.from_iterable(sequences):
        last = operations[-1] if operations else None
        if type(operation) is ReLUOperation and last is not None and last.can_fuse_relu:
            last.clamp_min = 0.0
        elif type(operation) is MaxPoolOperation and type(last) is BatchNormOperation:
            operations[-1] = BatchNormMaxPoolOperation(last, operation)
        elif type(operation) is MaxPoolOperation and type(last) is ConvolutionOperation and last.is_dense:
            operations[-1] = ConvolutionMaxPoolOperation(last, operation)
        elif type(operation) is not IdentityOperation:
            operations.append(operation)
    return SequenceOperation(operations)


def freeze_operation(operation: AnyOperation) -> AnyOperation:
    """Return an operation for prediction only: weights are packed, and batch norms folded into them."""
    if isinstance(operation, AffineOperation):
        return FrozenAffineOperation(operation)
    if isinstance(operation, ConvolutionMaxPoolOperation):
        return SequenceOperation([freeze_operation(operation.convolution), operation.pooling])
    if isinstance(operation, SequenceOperation):
        operation = SequenceOperation(_fold_batch_norms(operation.operations))
    return operation.map_children(freeze_operation)


def _fold_batch_norms(operations: list[AnyOperation]) -> list[AnyOperation]:
    folded: list[AnyOperation] = []
    for operation in operations:
        last = folded[-1] if folded else None
        if (
            isinstance(operation, BatchNormOperation)
            and isinstance(last, AffineOperation)
            and last.clamp_min != 0
        ):
            folded[-1] = FrozenAffineOperation(last, operation)
            if isinstance(operation, BatchNormMaxPoolOperation):
                folded.append(MaxPoolOperation(operation.pooling_layer))
        else:
            folded.append(operation)
    return folded
