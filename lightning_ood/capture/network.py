"""Which network is served, and which of its layers are a function of the input. Both are found by running it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..base.transfers import to_host
from .batches import leaves, replaced, sizes
from .rollback import rolled_back
from .trace import CONVOLUTIONS, Call, Origins, Seen, Step, Trace, sequence_axis, trace_step


@dataclass
class Network:
    """One pass of the served network within a traced step, ending at the weighted layer `head`."""

    step: str
    trace: Trace
    head: Call
    rows: int  # of its activations: the batch's samples, times their views if those are stacked
    views: int = 1  # negative if each sample's views are next to each other, not one view after the other
    time_major: bool = False
    parts: int = 0  # of each sample, such as frames, that early layers get as rows of their own; signed like `views`
    others: list[Call] = field(default_factory=list)  # served layers that read inputs which this pass does not

    @cached_property
    def calls(self) -> list[Call]:
        """The calls that lead to the head, and those that it lies within."""
        end = self.head.output
        assert end
        return [
            call
            for call in self.trace.calls
            if call in self.head.ancestors
            or (call.output and call.output.time <= end.time and not call.output.lineage & ~end.lineage)
        ]

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(call.name for call in self.calls)

    @cached_property
    def inputs(self) -> Origins:
        """The parts of the batch that the watched layers may depend on."""
        seen = self.head.input
        if not (seen and seen.origins):
            return frozenset(tuple(path) for path, _ in leaves(self.trace.batch))
        read = [origins for time, origins in self.trace.read if time < seen.time]
        return seen.origins.union(*read, *(call.input.origins for call in self.others if call.input))


def find_network(model: nn.Module, steps: Mapping[str, Step], served: Mapping[str, Step], batches: list) -> Network:
    """Return the network that the first working `served` step runs, as one of `steps` runs it if it does."""
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        trace_step(model, next(iter(steps.values())), batches[0])  # or each run would draw other weights
    for name, step in steps.items():
        trace = _examine(model, step, batches, brief=name in served)
        if trace.error is None or _failed_after_network(model, trace):
            break
    else:
        assert trace.error
        raise ValueError(
            f"{' and '.join(steps)} failed on a batch ({type(trace.error).__name__}: {trace.error}). "
            "Pass forward_fn=lambda module, batch: … to say how a batch is run."
        ) from trace.error
    validated = _network(model, name, trace, steps[name], _without_targets(trace), trace)

    for serving, step in served.items() if name not in served else ():
        run = _examine(model, step, batches, brief=True)
        lineage, clean = run.result or -1, _without_targets(run)
        feeding = [call for call in clean if call.bit & lineage]
        if run.error is None and (network := _network(model, serving, run, step, feeding, trace)):
            # The validation step is sure to fit the validation data, so it is used if it runs that network alike.
            names = {(call.name, call.number) for call in feeding}
            same = [call for call in _without_targets(trace) if (call.name, call.number) in names]
            alike = _network(model, name, trace, steps[name], same, trace)
            # Of `forward`'s optional inputs, such as a mask, nothing is known.
            validated = alike if alike and _runs_alike(alike, network, serving != "forward") else network
            break
    if validated is None:
        raise ValueError(
            f"No layer that {' or '.join([name, *list(served)[:1]])} runs is a function of the input: none has weights "
            "and a row per sample, or they get random values, such as noise. Pass forward_fn=lambda module, batch: … "
            "that runs a network on the clean input."
        )
    return validated


def _runs_alike(validated: Network, served: Network, same_inputs: bool) -> bool:
    fewer = same_inputs and not validated.head.input.origins <= served.inputs  # type: ignore[union-attr]
    return validated.head.name == served.head.name and abs(validated.views) <= abs(served.views) and not fewer


def _without_targets(trace: Trace) -> list[Call]:
    """Return the layers, less those that are fed the right answer, as a decoder's are, if a network is left then."""
    weighted = [call for call in trace.calls if call.bit] or [call for call in trace.calls if call.name]
    layers = [call for call in weighted if call.input and call.input.of_input and call.output]
    targets = frozenset().union(*(loss.target for loss in trace.losses if loss.kind == "softmax"))
    blind = [call for call in layers if call.input and call.input.origins.isdisjoint(targets)]
    return blind if len(blind) > 2 else layers


def _examine(model: nn.Module, step: Step, batches: Sequence[Any], brief: bool) -> Trace:
    """Trace a batch twice, and another if nothing shows where the batch went, and mark what follows the input."""

    def run(batch: Any) -> Trace:
        with rolled_back(model, weights=False):
            return trace_step(model, step, batch, brief)

    trace = run(batches[0])
    if trace.error is not None and brief:
        return trace
    repeats = _agreement(trace, run(batches[0]))
    traceable = any(call.bit and call.input and call.input.origins for call in trace.calls)
    constant = _agreement(trace, run(batches[1])) if len(batches) > 1 and not traceable else set()
    random = sum(call.bit for call in trace.calls if call.input and call.input.time not in repeats)
    for seen in _all_seen(trace).values():
        follows = bool(seen.origins) if traceable else seen.time not in constant
        seen.of_input = follows and seen.time in repeats and not seen.lineage & random
    return trace


def _all_seen(trace: Trace) -> dict[tuple[str, int, bool], Seen]:
    sides = [(call, seen) for call in trace.calls for seen in (call.input, call.output)]
    return {(call.name, call.number, seen is call.input): seen for call, seen in sides if seen}


def _agreement(first: Trace, second: Trace) -> set[int]:
    """Return the times of the tensors that two runs have in common."""
    others = _all_seen(second)
    pairs = {seen.time: (seen.glimpse, others[key].glimpse) for key, seen in _all_seen(first).items() if key in others}
    return {time for time, (a, b) in to_host(pairs).items() if a is None or b is None or _close(a, b)}


def _close(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or not a.is_floating_point():
        return torch.equal(a, b)
    tolerance = max(1e-5, torch.finfo(a.dtype).eps / 2)  # some GPU kernels add up in a different order each time
    a, b = a.double().nan_to_num(0, 0, 0), b.double().nan_to_num(0, 0, 0)
    return bool((a - b).norm() <= tolerance * a.norm())


def _network(
    model: nn.Module, name: str, trace: Trace, step: Step, layers: list[Call], validation: Trace
) -> Network | None:
    layers = [call for call in layers if call.output and len(call.output.shape) > 1]
    rows, time_major = _batch_size(trace, layers)
    views = 1
    if not any(_has_rows(trace, call, rows) for call in layers):
        stacked = [call for call in layers if rows and call.input and call.input.shape[0] % rows == 0]
        views = _stacked_views(model, trace, step, stacked[-1], rows) if stacked else 0
    early, layers = layers, [call for call in layers if views and _has_rows(trace, call, rows * abs(views))]
    if not layers:
        return None
    network = Network(name, trace, _head(model, layers, validation), rows * abs(views), views, time_major)
    shapes = [(call, call.input.shape[0]) for call in early if call in network.calls and call.input]
    folded = [call for call, size in shapes if size > rows and size % rows == 0 and not _has_rows(trace, call, rows)]
    if folded and rows > 1 and views == 1 and sizes(trace.batch)[:1] == [rows]:
        network.parts = _stacked_views(model, trace, step, folded[-1], rows)
    covered = network.head.input.origins  # type: ignore[union-attr]
    network.others = [call for call in layers if call.input and call.input.origins.isdisjoint(covered) and covered]
    return network


def _head(model: nn.Module, layers: list[Call], validation: Trace) -> Call:
    """Return the last layer to run for the first time, among those that classify, else those that are trained."""
    layers = list({call.name: call for call in reversed(layers)}.values())
    layers.sort(key=lambda call: call.output.time)  # type: ignore[union-attr]
    trained = {name.partition(".")[0] for name, weight in model.named_parameters() if weight.requires_grad}
    names = {call.name for call in layers}
    for loss in sorted(validation.losses, key=lambda loss: loss.kind == "other"):
        feeding = [call.name for call in validation.calls if call.bit & loss.lineage]
        if loss.kind != "other" and feeding and feeding[-1] in names:
            layers = [call for call in layers if call.name in feeding]
            break
    else:
        layers = [call for call in layers if call.name.partition(".")[0] in trained] or layers
        if validation.losses:
            feeding = [call.name for call in validation.calls if call.bit & validation.losses[0].lineage]
            layers = [call for call in layers if call.name in feeding] or layers
    last = layers[-1]
    assert last.input
    assert last.output
    # An adapter's last layer gives only a correction. The layer beside it, with the same result's shape, is the head.
    return next(
        call
        for call in layers[-3:]
        if call.input and call.output and call.output.shape == last.output.shape
        if (call is last or call.bit)
        and not call.bit & last.input.lineage
        and not call.input.lineage & ~last.input.lineage
    )


def _has_rows(trace: Trace, call: Call, rows: int) -> bool:
    assert call.input
    shape = call.input.shape
    return shape[0] == rows or (trace.time_major_modules and len(shape) > 1 and shape[1] == rows)


def _batch_size(trace: Trace, layers: list[Call]) -> tuple[int, bool]:
    """Return the number of samples, and whether the batch's own tensors have time as their first axis."""
    outputs = [call.output.shape for call in reversed(layers) if call.output]
    found = [call.input.shape[axis] for call in trace.calls if (axis := sequence_axis(call)) is not None and call.input]
    found += [shape[0] for shape in outputs]
    plain, transposed = sizes(trace.batch), sizes(trace.batch, time_major=True)
    for size in found:
        if plain[:1] != [size] and trace.time_major_modules and transposed[:1] == [size]:
            return size, True
        if size in plain or not plain:
            return size, False
    return (plain or [0])[0], False


def _stacked_views(model: nn.Module, trace: Trace, step: Step, call: Call, rows: int) -> int:
    """Roll the batch by one sample, and see from where the layer's rows go how its views are stacked. 0 if neither."""
    with rolled_back(model, weights=False):
        rolled = trace_step(model, step, replaced(trace.batch, lambda x: x.roll(1, 0) if x.ndim else x), brief=True)
    before = call.input.glimpse if call.input else None
    after = getattr(_all_seen(rolled).get((call.name, call.number, True)), "glimpse", None)
    if before is not None and after is not None:
        views = len(before) // rows
        for signed, shape, axis in [(views, (views, rows), 1), (-views, (rows, views), 0)]:
            if torch.allclose(before.unflatten(0, shape).roll(1, axis).flatten(0, 1), after, 1e-2, 1e-3):
                return signed
    return 0


def _failed_after_network(model: nn.Module, trace: Trace) -> bool:
    """Whether only the step's bookkeeping failed: on mixup's labels, or on a list that an epoch-start hook makes."""
    last = [module for module in model.modules() if isinstance(module, (nn.Linear, *CONVOLUTIONS))][-1:]
    return bool(trace.losses) or any(call.module in last and call.output for call in trace.calls)
