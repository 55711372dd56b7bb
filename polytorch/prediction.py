"""Predictions from a result, batch by batch."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from polytorch.data.arrays import as_inputs
from polytorch.data.source import Source
from polytorch.kernels import choose_kernels

if TYPE_CHECKING:
    from polytorch.result import Result


def predict(result: "Result", x: Any) -> Any:
    source = as_inputs(x, result.schema)
    batches = list(predict_batches(result, source))
    predictions = batches[0] if len(batches) == 1 else torch.cat(batches)
    if result.schema.flat:
        predictions = predictions[:, 0]
    return predictions if isinstance(x, Tensor) else predictions.cpu().numpy()


def predict_batches(result: "Result", source: Source) -> Iterator[Tensor]:
    """(rows, targets) in the targets' units, for consecutive batches of the source; at least one."""
    model, device = result.model, source.device
    basis = model.basis(device)
    kernels = choose_kernels(device, source.span, len(model.terms))(basis)
    weights = model.stacked_weights().to(device) * basis.scales.target_scale
    logged = [at for at, column in enumerate(result.schema.targets) if column.log]
    unused = [at for at, limit in enumerate(model.terms.limits) if not limit]
    for start in range(0, max(source.span, 1), source.batch_rows):
        x = source.read(start, min(start + source.batch_rows, source.span)).x
        predictions = kernels.evaluate(x, weights).add_(basis.scales.target_center)
        if unused:
            predictions[x[:, unused].isnan().any(1)] = torch.nan
        if logged:
            predictions[:, logged] = predictions[:, logged].exp()
        yield predictions
