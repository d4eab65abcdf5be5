"""Trying other precisions and other padding on a few validation batches, to learn what serving may change."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..capture.batches import cloned, replaced
from ..capture.padding import padded_ends, repadded
from ..capture.recording import Embeddings
from ..capture.rollback import rolled_back
from ..capture.trace import Step
from ..scoring.batch import BatchScorer
from ..scoring.conditions import Conditions
from .backend import Backend

TOLERATED = 1.5  # times the false-alarm rate
PRECISIONS = ("bfloat16", "bfloat16 autocast", "float16", "float16 autocast", "float32")
_MILDER = {"bfloat16": PRECISIONS, "float16": ("float16 autocast",)}  # harmless if that one is, after float32


def conditions_of(backend: Backend, scorer: BatchScorer, batches: Sequence[Any], lengths: list[int]) -> Conditions:
    """`batches` are on the device, and `lengths` are those that all validation batches were padded to, ascending."""
    step = backend.step(scorer.extractor.plan.step)
    embeddings = [scorer.extractor.embed(step, cloned(batch)) for batch in batches]
    fused = [_fused(scorer, step, batch, found) for batch, found in zip(batches, embeddings, strict=True)]
    conditions = Conditions(embeddings[0].precision, backend.precision)

    settled = {conditions.precision}
    for precision in PRECISIONS:
        if precision not in settled:
            rate = _rate_in(precision, backend, scorer, batches, torch.cat(fused))
            if rate > TOLERATED * max(scorer.scorer.rate, 0.01):
                conditions.harmful_precisions[precision] = rate
            elif conditions.precision == "float32":
                settled.update(_MILDER.get(precision, ()))

    plan = scorer.extractor.plan
    padded = [case for case in zip(batches, embeddings, fused, strict=True) if case[1].mask is not None]
    if plan.mask and padded and not plan.time_major and abs(plan.views) == 1:
        ends = [padded_ends(found.mask) for found in embeddings if found.mask is not None]
        left, right = (any(end[side] for end in ends) for side in (0, 1))
        conditions.pads_left = left and not right
        moves = partial(_padding_moves_scores, scorer, step, padded)
        conditions.side_matters = left != right and moves(lambda mask: (right, mask.shape[1]))
        # Never longer: a position past the end of an embedding table would take a GPU down with it.
        if left != right and moves(lambda mask: (left, int(mask.sum(1).median()))):
            conditions.padded_lengths = [lengths[0], lengths[len(lengths) // 2], lengths[-1]]
    return conditions


def _fused(scorer: BatchScorer, step: Step, batch: Any, embeddings: Embeddings | None = None) -> Tensor:
    scores = scorer.scores(step, batch, embeddings or scorer.extractor.embed(step, cloned(batch)), fused_only=True)
    lengths = None if scores.mask is None else scores.mask.flatten(1).sum(1)
    return scorer.scorer.calibration().fusion(scores.rows, lengths).cpu()


def _padding_moves_scores(
    scorer: BatchScorer, step: Step, cases: Sequence[tuple], change: Callable[[Tensor], tuple[bool, int]]
) -> bool:
    source, gaps = scorer.extractor.plan.mask, [torch.zeros(0)]
    assert source
    for batch, (_, mask, *_), before in cases:
        left, length = change(mask)
        with suppress(Exception):  # what the model cannot run, it will not be served
            after = _fused(scorer, step, repadded(batch, mask, source, left, length)[0])
            gaps.append((after - before)[(mask.sum(1) <= length).cpu()])
    calibration = scorer.scorer.calibration().fused.cpu()
    spread = calibration[len(calibration) * 9 // 10] - calibration[len(calibration) // 10]
    return bool(torch.cat(gaps).nan_to_num(0, 0, 0).abs().mean() > 0.02 * spread)


def _rate_in(precision: str, backend: Backend, scorer: BatchScorer, batches: Sequence[Any], before: Tensor) -> float:
    """Estimate the false-alarm rate in another precision: the rows' changes, added to all calibration scores."""
    step = backend.method(scorer.extractor.plan.step)  # without the Trainer's autocast
    try:
        with rolled_back(backend.model), _rounded(backend.model, precision) as rounded:
            after = torch.cat([_fused(scorer, step, replaced(batch, rounded)) for batch in batches])
    except Exception:  # a model that casts for itself, or has no room in float32, will not be served so either
        return 0.0
    calibration = scorer.scorer.calibration()
    threshold, scores = calibration.threshold(max(scorer.scorer.rate, 0.01)), calibration.fused.cpu()
    reach = (threshold - (after - before)[before.isfinite()]).contiguous()
    return float(1 - torch.searchsorted(scores, reach, right=True).float().mean() / len(scores))


@contextmanager
def _rounded(model: nn.Module, precision: str) -> Iterator[Callable[[Tensor], Tensor]]:
    """Compute in float32, rounding wherever the precision would. That runs on any device, at its usual speed.

    Gives the function that prepares an input.
    """
    dtype, autocast = getattr(torch, precision.split()[0]), precision.endswith("autocast")

    def rounded(x: Tensor) -> Tensor:
        return x.to(dtype).float() if x.is_floating_point() else x.clone()

    def on_output(module: nn.Module, args: tuple, output: Any) -> Any:
        return tree_map_only(Tensor, rounded, output) if type(output) in (Tensor, tuple, list) else None

    with ExitStack() as hooks:
        if any(weight.element_size() != 4 for weight in model.parameters() if weight.is_floating_point()):
            nn.Module.float(model)
        for module in model.modules() if dtype != torch.float32 else ():
            weights = [*module.parameters(False), *module.buffers(False)]
            if not autocast or any(weight.ndim > 1 for weight in weights):
                for weight in weights:
                    if weight.is_floating_point():
                        weight.data.copy_(rounded(weight))
                if weights or not module._modules:
                    hooks.enter_context(module.register_forward_hook(on_output))
        yield (
            (lambda x: x.to(torch.float32, copy=True) if x.is_floating_point() else x.clone()) if autocast else rounded
        )
