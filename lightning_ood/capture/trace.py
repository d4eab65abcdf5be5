"""One step of the model, observed: which modules ran, on what, and where each part of the batch went."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .batches import leaves, main_tensor, sizes
from .plan import Side, modules_by_name

CONVOLUTIONS = (nn.modules.conv._ConvNd,)
_MIXING = (nn.Linear, *CONVOLUTIONS, nn.RNNBase, nn.MultiheadAttention, nn.Embedding, nn.EmbeddingBag)
_PERMUTING = {"permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "einsum"}
_LEAVING_TORCH = {"tolist", "item", "numpy", "__array__", "__bool__", "__int__", "__index__"}
Origins = frozenset[tuple]  # paths into the batch


class Seen(NamedTuple):
    """A tensor that entered or left a module."""

    shape: tuple[int, ...]
    floating: bool
    packed: bool
    origins: Origins
    lineage: int  # a bit for each weighted call that it was computed from
    permutations: int  # how many had happened by then
    time: int
    first_seen: int  # the time at which this same tensor first came by


@dataclass
class Call:
    name: str
    module: nn.Module
    parent: "Call | None"
    input: Seen | None
    arguments: dict[int | str, Tensor]  # those with at most two axes, by position or keyword
    output: Seen | None = None
    bit: int = 0  # its own in a lineage, if it is weighted
    has_children: bool = False

    @property
    def level(self) -> int:
        return self.parent.level + 1 if self.parent else 0

    @property
    def depth(self) -> int:
        """How many weighted layers its output has been through."""
        return self.output.lineage.bit_count() if self.output else 0

    @property
    def weighted(self) -> bool:
        """Whether this is one layer that mixes features, such as a convolution."""
        weight = self.module._parameters.get("weight")
        return isinstance(self.module, _MIXING) or (not self.has_children and weight is not None and weight.ndim > 1)

    def seen(self, side: Side) -> Seen | None:
        return self.input if side == "input" else self.output


class Loss(NamedTuple):
    classifies: bool
    width: int  # of the prediction's second axis
    target: Origins
    ignored: int
    lineage: int  # of the prediction


@dataclass
class Trace:
    batch: Any
    calls: list[Call] = field(default_factory=list)  # in the order they began
    losses: list[Loss] = field(default_factory=list)
    read: list[tuple[int, Origins]] = field(default_factory=list)  # what left torch as Python values, and when
    error: Exception | None = None

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(call.name for call in self.calls)

    @cached_property
    def head(self) -> Call | None:
        """The last weighted layer that feeds the loss, a classification loss first, or else the last of all."""
        weighted = [call for call in self.calls if call.weighted and call.input and call.output]
        for loss in sorted(self.losses, key=lambda loss: not loss.classifies):
            if feeding := [call for call in weighted if call.bit & loss.lineage]:
                return feeding[-1]
        return weighted[-1] if weighted else None

    @cached_property
    def inputs(self) -> Origins:
        """The parts of the batch that the head may depend on."""
        if not (self.head and self.head.input and self.head.input.origins):
            return frozenset(tuple(path) for path, _ in leaves(self.batch))
        return self.head.input.origins.union(*(origins for time, origins in self.read if time < self.head.input.time))

    @cached_property
    def time_major_modules(self) -> bool:
        return any(_sequence_axis(call) == 1 for call in self.calls)

    @cached_property
    def batch_size(self) -> tuple[int, bool]:
        """The number of samples, and whether the batch's own tensors have time as their first axis."""
        found = [
            call.input.shape[axis] for call in self.calls if (axis := _sequence_axis(call)) is not None and call.input
        ]
        if self.head and self.head.output and len(self.head.output.shape) == 2:
            found.append(self.head.output.shape[0])
        plain, transposed = sizes(self.batch), sizes(self.batch, time_major=True)
        for size in found:
            if plain[:1] != [size] and self.time_major_modules and transposed[:1] == [size]:
                return size, True
            if size in plain or not plain:
                return size, False
        return (plain or [self.head.output.shape[0] if self.head and self.head.output else 0])[0], False


def _sequence_axis(call: Call) -> int | None:
    """Return the batch axis of what enters a recurrent or attention module."""
    if not (isinstance(call.module, nn.RNNBase | nn.MultiheadAttention) and call.input and len(call.input.shape) == 3):
        return None
    return 0 if call.module.batch_first or call.input.packed else 1


def _tensors(value: Any) -> list[Tensor]:
    return [leaf[0] if isinstance(leaf, PackedSequence) else leaf for _, leaf in leaves(value)]


class _Tracer(TorchFunctionMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace
        self.origins = WeakIdKeyDictionary()
        self.lineages = WeakIdKeyDictionary()
        self.first_seen = WeakIdKeyDictionary()
        self.stack: list[Call] = []
        self.permutations = self.time = self.weighted = 0
        for path, leaf in leaves(trace.batch):
            self.origins[leaf.data if isinstance(leaf, PackedSequence) else leaf] = frozenset([tuple(path)])

    def origins_of(self, value: Any) -> Origins:
        return frozenset().union(*(self.origins.get(tensor, ()) for tensor in _tensors(value)))

    def lineage_of(self, value: Any) -> int:
        return reduce(or_, (self.lineages.get(tensor, 0) for tensor in _tensors(value)), 0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        origins, lineage = self.origins_of([args, kwargs]), self.lineage_of([args, kwargs])
        self.permutations += name in _PERMUTING
        if name in _LEAVING_TORCH:
            self.trace.read.append((self.time, origins))
        if name.endswith("_loss") or "cross_entropy" in name:
            classifies = func in (functional.cross_entropy, functional.nll_loss) and args[0].ndim > 1
            width = args[0].shape[1] if classifies else 0
            target = self.origins_of(args[1:2])
            self.trace.losses.append(
                Loss(classifies, width, target, kwargs.get("ignore_index", -100), self.lineage_of(args[:1]))
            )
        result = func(*args, **kwargs)
        for tensor in _tensors(args[0] if name == "__setitem__" else result):
            self.origins[tensor], self.lineages[tensor] = origins, lineage
        return result

    def see(self, value: Any) -> Seen | None:
        self.time += 1
        tensor = main_tensor(value)
        if tensor is None:
            return None
        packed = isinstance(tensor, PackedSequence)
        if isinstance(tensor, PackedSequence):
            shape, tensor = (int(tensor.batch_sizes[0]), len(tensor.batch_sizes), *tensor.data.shape[1:]), tensor.data
        else:
            shape = tuple(tensor.shape)
        first_seen = self.first_seen.setdefault(tensor, self.time)
        return Seen(
            shape,
            tensor.is_floating_point(),
            packed,
            self.origins_of(tensor),
            self.lineage_of(tensor),
            self.permutations,
            self.time,
            first_seen,
        )

    def enter(self, name: str, module: nn.Module, args: tuple, kwargs: dict) -> None:
        named = [*enumerate(args), *kwargs.items()]
        small = {key: value for key, value in named if isinstance(value, Tensor) and value.ndim <= 2}
        with torch._C.DisableTorchFunction():
            call = Call(name, module, self.stack[-1] if self.stack else None, self.see([args, kwargs]), small)
        if call.parent:
            call.parent.has_children = True
        self.stack.append(call)
        self.trace.calls.append(call)

    def leave(self, module: nn.Module, args: tuple, output: Any) -> None:
        call = self.stack.pop()
        if call.weighted:
            call.bit, self.weighted = 1 << self.weighted, self.weighted + 1
            for tensor in _tensors(output):
                self.lineages[tensor] = self.lineages.get(tensor, 0) | call.bit
        with torch._C.DisableTorchFunction():
            call.output = self.see(output)


def trace_step(model: nn.Module, step: Callable[[Any], Any], batch: Any) -> Trace:
    """Run the step to its end, or to its error, and return what was seen."""
    trace = Trace(batch)
    tracer = _Tracer(trace)
    with ExitStack() as hooks:
        for name, module in modules_by_name(model).items():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(partial(tracer.enter, name), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(tracer.leave))
        try:
            with tracer:
                step(batch)
        except Exception as error:
            trace.error = error
    return trace
