"""From the layers that the user names to taps."""

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ..base.names import unknown_name
from ..detectors.base import LOGITS_LAYER
from .axes import batch_axis, channel_axis
from .network import Network
from .plan import Plan, Side, Tap, modules_by_name
from .pooling import POOLINGS
from .trace import Call

Layers = Mapping[str, str | Callable | None]


def as_layers(layers: Any) -> dict[str, str | Callable | None]:
    """Turn the `layers` argument into a dict of pattern to pooling. YAML reads a name such as 0 as a number."""
    if not isinstance(layers, Mapping):
        layers = dict.fromkeys([layers] if isinstance(layers, str | int) else layers)
    if not layers:
        raise ValueError("layers is empty. Name at least one, or leave it out for the automatic choice.")
    for name, pooling in layers.items():
        if not isinstance(name, str | int):
            raise TypeError(f"layers takes names as in model.named_modules(), not a {type(name).__name__}.")
        if not (pooling is None or callable(pooling) or pooling in POOLINGS):
            raise unknown_name("pooling", str(pooling), POOLINGS)
    return {str(name): pooling for name, pooling in layers.items()}


def match(pattern: str, names: Iterable[str]) -> tuple[list[str], Side]:
    """Return the modules that a pattern stands for, and which side of them it means."""
    names = [name for name in names if name]
    side, pattern = _split(pattern)
    found = [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
    if not found:
        raise unknown_name("layer", pattern, names)
    # "layer*" means the stages, not also everything inside them.
    return [name for name in found if name.count(".") == pattern.count(".")] or found, side


def check_names(model: nn.Module, layers: Layers | None) -> None:
    for pattern in layers or {}:
        match(pattern, modules_by_name(model))


def pooling_functions(plan: Plan, layers: Layers | None) -> dict[str, Callable]:
    """Return the user's pooling function for each layer that has one."""
    functions = {}
    for pattern, pooling in (layers or {}).items():
        side, glob = _split(pattern)
        for tap in plan.taps:
            matches = tap.side == side and (tap.module == glob or fnmatchcase(tap.module, glob))
            if callable(pooling) and tap.pooling == "function" and matches:
                functions[tap.name] = pooling
    return functions


def _split(pattern: str) -> tuple[Side, str]:
    side: Side = "input" if pattern.endswith(":input") else "output"
    return side, pattern.removesuffix(f":{side}")


def layer_name(module: str, side: Side) -> str:
    return f"{module}:{side}" if side == "input" or module in (LOGITS_LAYER, "") else module


def make_tap(network: Network, call: Call, side: Side, pooling: str | None) -> Tap:
    """Describe one side of a call, or raise why it cannot be watched."""
    name, seen = layer_name(call.name, side), call.seen(side)
    if network.counts[call.name] > 1 and not any(True for _ in call.module.parameters()):
        raise ValueError(
            f"Layer {name!r} runs {network.counts[call.name]} times in one pass of the network, so it has no single "
            "embedding per sample. Name a layer that runs once."
        )
    if seen is None or not seen.floating:
        raise ValueError(f"Layer {name!r} holds no floating-point tensor. Name another layer.")
    if not seen.of_input:
        raise ValueError(
            f"Layer {name!r} is no function of the input: it is random, or the same for every batch. Name a layer "
            "before any sampling, or pass a forward_fn that runs it on the clean input."
        )
    batch = batch_axis(network, call, side)
    if batch is None:
        raise ValueError(
            f"Layer {name!r} has shape {list(seen.shape)}, in which no axis is clearly the batch's "
            f"{network.rows} samples. Name another layer, or pass a forward_fn that runs one view."
        )
    channel = 1 if pooling in ("function", "flatten") else channel_axis(network, call, side)
    if channel is None:
        raise ValueError(
            f"Layer {name!r} has shape {list(seen.shape)}, and nothing shows which axis holds its channels. "
            f"Give its pooling as a function: layers={{{name!r}: lambda x: x.mean(…)}}."
        )
    if len(seen.shape) == 2 and pooling == "token":
        raise ValueError(f"Layer {name!r} has shape {list(seen.shape)}: no tokens to score. Use another pooling.")
    if len(seen.shape) == 2 and pooling != "function":
        pooling = "none"
    tap = Tap(name, call.name, side, pooling or "mean", list(seen.shape), batch, channel, call=call.number)
    tap.repeats = network.trace.counts[call.name] > call.number + 1
    if seen.shape[batch] != network.rows:
        tap.parts = 1 if network.parts > 0 else -1
    return tap


def named_taps(network: Network, names: Iterable[str], layers: Layers) -> list[Tap]:
    """Return the taps in the order they fire."""
    calls = {call.name: call for call in (*reversed(network.trace.calls), *reversed(network.calls))}
    names = list(names)
    taps = {}
    for pattern, pooling in layers.items():
        found, side = match(pattern, names)
        if not (ran := [name for name in found if name in calls]):
            inside = [name for name in calls if name.startswith(f"{found[0]}.")]
            hint = f"Name one inside it, such as {inside[0]!r}" if inside else "Name a layer that does"
            raise ValueError(
                f"Layer {found[0]!r} does not run in evaluation. {hint}, or pass a forward_fn that runs it."
            )
        for name in ran:
            tap = make_tap(network, calls[name], side, "function" if callable(pooling) else pooling)
            taps[tap.name] = (calls[name].seen(side).time, tap)  # type: ignore[union-attr]
    return [tap for _, tap in sorted(taps.values(), key=lambda pair: pair[0])]
