"""Where the monitor's data comes from: its arguments, the datamodule's or module's hooks, or the Trainer."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.utils._pytree import tree_flatten, tree_unflatten

from ..capture.rollback import restored_rng
from ..fitting.engine import FitData
from ..fitting.loaders import check_loader, flattened, has_indices, private
from ..fitting.sources import Source, sources_of
from .backend import TrainerBackend
from .internals import validation_loaders


class Zipped:
    """Several loaders as one, whose batches have the form of their container, as with a `CombinedLoader`."""

    def __init__(self, loaders: Any) -> None:
        self.loaders, self.structure = tree_flatten(getattr(loaders, "iterables", loaders))

    def __iter__(self) -> Iterator[Any]:
        return (tree_unflatten(batches, self.structure) for batches in zip(*map(private, self.loaders), strict=False))


def can_be_read_again(source: Source) -> bool:
    """Whether reading leaves all rows for the Trainer. A stream may give each of them only once."""
    loaders = source.loader.loaders if isinstance(source.loader, Zipped) else [source.loader]
    return all(has_indices(loader) or isinstance(loader, list | tuple) for loader in loaders)


@dataclass
class Loaders:
    """The loaders that the monitor was given."""

    fit: Any = None
    calibration: Any = None
    auxiliary: Any = None
    ood: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        arguments = {"fit_dataloader": self.fit, "calibration_dataloader": self.calibration}
        for name, loader in (arguments | {"auxiliary_ood_dataloader": self.auxiliary}).items():
            if loader is not None:
                check_loader(loader, name)
        if any(loader is self.auxiliary for loader in self.ood.values()):
            raise ValueError(
                "auxiliary_ood_dataloader is also among ood_dataloaders, whose metrics would then flatter the scorer. "
                "Give it rows of its own."
            )

    def given(self, backend: TrainerBackend, train: Any = None, validation: Any = None) -> FitData:
        """Return what to fit and calibrate on: the loaders passed here, else the monitor's, else a hook's."""
        chosen = _first(self.fit, backend, "ood_fit_dataloader") if train is None else None
        validation = _first(
            self.calibration if validation is None else validation, backend, "ood_calibration_dataloader"
        )
        data = FitData(
            sources_of(chosen), sources_of(validation), sources_of(self.auxiliary), trusted=chosen is not None
        )
        return data if train is None else _with_training(data, train, None)

    def for_training(self, backend: TrainerBackend) -> FitData:
        """As `given`, with the running Trainer's loaders and limits where the monitor has none."""
        trainer, data = backend.trainer, self.given(backend)
        if not data.training and trainer.train_dataloader is not None:
            data = _with_training(data, trainer.train_dataloader, trainer.limit_train_batches)
        if not data.validation and (limit := trainer.limit_val_batches):
            with restored_rng(backend.device):
                loaders, together = validation_loaders(trainer)
            if loaders is not None and not (isinstance(loaders, list) and not loaders):
                representative = not trainer.fast_dev_run  # type: ignore[attr-defined]
                zipped = together and isinstance(loaders, dict | list | tuple)
                data.validation = sources_of(Zipped(loaders) if zipped else loaders, limit, representative)
        return data

    def for_trained(self, backend: TrainerBackend, train: Any, validation: Any) -> FitData:
        """As `given`, with the datamodule's or module's own loaders where there are no others."""
        data = self.given(backend, train, validation)
        if not data.training:
            if (train := _first(None, backend, "train_dataloader")) is None:
                raise ValueError("There is no data to fit on. Pass train_dataloader, or a datamodule.")
            data = _with_training(data, train, None)
            data.validation = data.validation or sources_of(_first(None, backend, "val_dataloader"))
        return data

    def ood_sets(self, backend: TrainerBackend) -> dict[str, list[Source]]:
        named = self.ood or named_loaders(_first(None, backend, "ood_dataloader"))
        limit = int(backend.trainer.fast_dev_run) or None  # type: ignore[attr-defined]
        return {name: sources_of(loader, limit) for name, loader in named.items()}


def _with_training(data: FitData, loaders: Any, limit: float | None) -> FitData:
    data.training = sources_of(loaders, limit)
    if isinstance(getattr(loaders, "iterables", loaders), dict) or len(data.training) > 1:
        data.combined = Source(Zipped(loaders), limit)
    return data


def named_loaders(loaders: Any) -> dict[str, Any]:
    if loaders is None:
        return {}
    if not isinstance(loaders, Mapping):
        every = flattened(loaders)
        loaders = {"ood": every[0]} if len(every) == 1 else {f"ood_{place}": one for place, one in enumerate(every)}
    named = {}
    for name, loader in loaders.items():
        check_loader(loader, f"ood_dataloaders[{name!r}]")
        if str(name) in named:
            raise ValueError(f"Two OOD sets would be logged as {str(name)!r}. Rename one.")
        named[str(name)] = loader
    return named


def _first(given: Any, backend: TrainerBackend, hook: str) -> Any:
    """Return what was given, else what the datamodule's or the module's hook returns."""
    for owner in (backend.trainer.datamodule, backend.model) if given is None else ():  # type: ignore[attr-defined]
        if hasattr(owner, hook) and (hook.startswith("ood_") or backend.overrides(hook, owner)):
            with restored_rng(backend.device):
                return getattr(owner, hook)()
    return given
