"""One step of the model, observed: which modules ran, on what, and where each part of the batch went."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from operator import or_
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .batches import cloned, leaves, main_tensor, tensors_of
from .plan import Side, modules_by_name
from .weights import weights_of

Step = Callable[[Any], Any]
Origins = frozenset[tuple]  # paths into the batch
CONVOLUTIONS = (nn.modules.conv._ConvNd,)
_MIXING = (nn.Linear, *CONVOLUTIONS, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention, nn.Embedding, nn.EmbeddingBag)
_PERMUTING = {"permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "einsum"}
_EXPORTING = {"tolist", "item", "numpy", "__array__", "__reduce_ex__"}
_LEAVING_TORCH = _EXPORTING | {"__bool__", "__int__", "__index__"}
_TAKES_ONLY_THE_FORM = re.compile(r"new_.*|.*_like")
_WRITES = re.compile(r".*[^_]_|__setitem__|__i(add|sub|mul)__")
_LOSS = re.compile(r".*_loss|.*cross_entropy.*|kl_div")
_MAX_CALLS = 5000  # a step that generates has shown its network long before
_GLIMPSE = 256  # values of each row


@dataclass
class Seen:
    """A tensor that entered or left a module."""

    shape: tuple[int, ...]
    floating: bool
    packed: bool
    origins: Origins
    lineage: int  # a bit for each weighted call that it was computed from
    permutations: int  # how many had happened by then
    time: int
    first_seen: int  # the time at which this same tensor first came by
    glimpse: Tensor | None  # (shape[0], a few): enough of it to compare two runs
    of_input: bool = True  # whether it is a function of the input: the same on the same batch, and not on another


@dataclass(eq=False)
class Call:
    name: str
    number: int  # how often the module had run before
    module: nn.Module
    parent: "Call | None"
    input: Seen | None
    arguments: dict[int | str, Tensor]  # those that may be or show a mask, by position or keyword
    output: Seen | None = None
    bit: int = 0  # its own in a lineage, if it is weighted
    has_children: bool = False

    @property
    def ancestors(self) -> list["Call"]:
        return [self.parent, *self.parent.ancestors] if self.parent else []

    @property
    def depth(self) -> int:
        """How many weighted layers its output has been through."""
        return self.output.lineage.bit_count() if self.output else 0

    @property
    def weighted(self) -> bool:
        """Whether this is one layer that mixes features, such as a convolution."""
        if isinstance(self.module, _MIXING):
            return True
        own = self.module.parameters(recurse=bool(self.module._modules.get("parametrizations")))
        packed = "_packed_params" in self.module._modules
        return not self.has_children and (packed or any(weight.ndim > 1 for weight in own))

    def seen(self, side: Side) -> Seen | None:
        return self.input if side == "input" else self.output


class Loss(NamedTuple):
    kind: Literal["softmax", "sigmoid", "other"]
    width: int  # of the prediction's second axis
    target: Origins
    ignored: int
    lineage: int  # of the prediction
    first_seen: int | None  # of the prediction, if a module gave that very tensor


@dataclass
class Trace:
    batch: Any
    calls: list[Call] = field(default_factory=list)  # in the order they began
    losses: list[Loss] = field(default_factory=list)
    read: list[tuple[int, Origins]] = field(default_factory=list)  # what left torch as Python values, and when
    weight_owners: set[str] = field(default_factory=set)  # the model's children whose weights an operation read
    result: int = 0  # the lineage of what the step gave
    error: Exception | None = None

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(call.name for call in self.calls)

    @cached_property
    def time_major_modules(self) -> bool:
        return any(sequence_axis(call) == 1 for call in self.calls)


def sequence_axis(call: Call) -> int | None:
    """Return the batch axis of what enters a recurrent or attention module."""
    if not (isinstance(call.module, nn.RNNBase | nn.MultiheadAttention) and call.input and len(call.input.shape) == 3):
        return None
    return 0 if call.module.batch_first or call.input.packed else 1


class _SeenEnough(BaseException):
    """Leaves a step before it goes on for long, or writes its predictions somewhere."""


class _Tracer(TorchFunctionMode):
    def __init__(self, model: nn.Module, trace: Trace, batch: Any, brief: bool) -> None:
        super().__init__()
        self.trace, self.brief = trace, brief
        self.origins = WeakIdKeyDictionary()
        self.lineages = WeakIdKeyDictionary()
        self.first_seen = WeakIdKeyDictionary()
        self.owners = {id(tensor): name.partition(".")[0] for name, tensor in weights_of(model).items()}
        self.stack: list[Call] = []
        self.numbers: Counter[str] = Counter()
        self.permutations = self.time = self.weighted = 0
        for path, leaf in leaves(batch):
            self.origins[leaf.data if isinstance(leaf, PackedSequence) else leaf] = frozenset([tuple(path)])

    def origins_of(self, value: Any) -> Origins:
        return frozenset().union(*(self.origins.get(tensor, ()) for tensor in tensors_of(value)))

    def lineage_of(self, value: Any) -> int:
        return reduce(or_, (self.lineages.get(tensor, 0) for tensor in tensors_of(value)), 0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        sources = [args, kwargs]
        if _TAKES_ONLY_THE_FORM.fullmatch(name) or name in ("to", "type_as", "expand_as", "view_as"):
            sources = [args[1:]] if _TAKES_ONLY_THE_FORM.fullmatch(name) else [args[:1]]
        origins, lineage = self.origins_of(sources), self.lineage_of(sources)
        if not any(call.name for call in self.stack):
            self.trace.weight_owners.update(self.owners.get(id(tensor), "") for tensor in tensors_of(sources))
        self.permutations += name in _PERMUTING
        if name in _LEAVING_TORCH:
            self.trace.read.append((self.time, origins))
        if self.brief and lineage and name in _EXPORTING and not any(call.name for call in self.stack):
            self.trace.result = lineage
            raise _SeenEnough
        if _LOSS.fullmatch(name) and args and isinstance(args[0], Tensor):
            self.trace.losses.append(self.loss(name, args, kwargs))
        result = func(*args, **kwargs)
        for tensor in tensors_of(args[0] if name == "__setitem__" else result):
            self.origins[tensor], self.lineages[tensor] = origins, lineage
            if _WRITES.fullmatch(name) and (base := tensor._base) is not None:  # as when images are padded into a batch
                self.origins[base], self.lineages[base] = (
                    origins | self.origins_of(base),
                    lineage | self.lineage_of(base),
                )
        return result

    def loss(self, name: str, args: tuple, kwargs: dict) -> Loss:
        softmax = name in ("cross_entropy", "nll_loss") and args[0].ndim > 1
        sigmoid = name.startswith("binary_cross_entropy") or name.endswith("soft_margin_loss")
        return Loss(
            "softmax" if softmax else "sigmoid" if sigmoid else "other",
            args[0].shape[1] if args[0].ndim > 1 else 1,
            self.origins_of(args[1:2]),
            kwargs.get("ignore_index", -100),
            self.lineage_of(args[:1]),
            self.first_seen.get(args[0]),
        )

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
        origins, lineage = self.origins_of(tensor), self.lineage_of(tensor)
        floating = tensor.is_floating_point()
        return Seen(
            shape, floating, packed, origins, lineage, self.permutations, self.time, first_seen, _glimpse(tensor)
        )

    def enter(self, name: str, module: nn.Module, args: tuple, kwargs: dict) -> None:
        if self.brief and len(self.trace.calls) >= _MAX_CALLS:
            raise _SeenEnough
        with torch._C.DisableTorchFunction():
            named = [(key, value) for key, value in [*enumerate(args), *kwargs.items()] if isinstance(value, Tensor)]
            small = {key: value for key, value in named if value.ndim <= (2 if self.weighted else 3)}
            parent = self.stack[-1] if self.stack else None
            call = Call(name, self.numbers[name], module, parent, self.see([args, kwargs]), small)
        if parent and ".parametrizations" not in name:
            parent.has_children = True
        self.numbers[name] += 1
        self.stack.append(call)
        self.trace.calls.append(call)

    def leave(self, module: nn.Module, args: tuple, output: Any) -> None:
        call = self.stack.pop()
        with torch._C.DisableTorchFunction():
            if call.weighted:
                call.bit, self.weighted = 1 << self.weighted, self.weighted + 1
                for tensor in tensors_of(output):
                    self.lineages[tensor] = self.lineages.get(tensor, 0) | call.bit
            call.output = self.see(output)


def _glimpse(tensor: Tensor) -> Tensor | None:
    if tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided or not tensor.numel():
        return None
    rows = tensor.detach().reshape(len(tensor), -1)
    return rows[:, :: rows.shape[1] // _GLIMPSE | 1].clone()


def trace_step(model: nn.Module, step: Step, batch: Any, brief: bool = False) -> Trace:
    """Run the step on a copy of the batch, to its end or its error, and return what was seen.

    A `brief` trace ends where the step itself takes the network's output out of torch.
    """
    trace, batch = Trace(batch), cloned(batch)
    tracer = _Tracer(model, trace, batch, brief)
    with ExitStack() as hooks:
        for name, module in modules_by_name(model).items():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(partial(tracer.enter, name), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(tracer.leave))
        try:
            with tracer:
                trace.result = tracer.lineage_of(step(batch))
        except _SeenEnough:
            pass
        except Exception as error:
            trace.error = error
    return trace
