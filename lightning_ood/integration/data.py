"""Where the monitor's data comes from: its arguments, the datamodule's or module's hooks, or the Trainer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.core.hooks import DataHooks
from lightning.pytorch.trainer.connectors.data_connector import _request_dataloader
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden

from .isolation import restored_rng
from .loaders import Source, check_loader, flattened, sources_of


class FitData(NamedTuple):
    fit: list[Source]
    calibration: list[Source]
    auxiliary: list[Source]
    fits_training_loader: bool = False  # whether `fit` is what the Trainer itself is reading


@dataclass
class Loaders:
    """The loaders that the monitor was given."""

    fit: Any = None
    calibration: Any = None
    auxiliary: Any = None
    ood: dict[str, Any] = field(default_factory=dict)
    max_fit_samples: int | None = None

    def __post_init__(self) -> None:
        arguments = {"fit_dataloader": self.fit, "calibration_dataloader": self.calibration}
        for name, loader in (arguments | {"auxiliary_ood_dataloader": self.auxiliary}).items():
            if loader is not None:
                check_loader(loader, name)
        if self.max_fit_samples is not None and not (
            isinstance(self.max_fit_samples, int) and self.max_fit_samples > 1
        ):
            raise ValueError(f"max_fit_samples is a number of rows, at least 2, not {self.max_fit_samples!r}.")
        if any(loader is self.auxiliary for loader in self.ood.values()):
            raise ValueError(
                "auxiliary_ood_dataloader is also among ood_dataloaders, whose metrics would then flatter the scorer. "
                "Give it rows of its own."
            )

    def for_fit(self, trainer: Trainer, module: LightningModule, train: Any = None, validation: Any = None) -> FitData:
        """Return what to fit and calibrate on: the loaders passed here, else the monitor's, else a hook's."""
        with restored_rng():
            train = _first(train, self.fit, lambda: _from_hook(trainer, module, "ood_fit_dataloader"))
            validation = self.for_calibration(trainer, module, validation)
        return FitData(
            [] if train is None else sources_of(train, max_rows=self.max_fit_samples),
            validation,
            [] if self.auxiliary is None else sources_of(self.auxiliary),
        )

    def for_calibration(self, trainer: Trainer, module: LightningModule, given: Any = None) -> list[Source]:
        loader = _first(given, self.calibration, lambda: _from_hook(trainer, module, "ood_calibration_dataloader"))
        return [] if loader is None else [Source(flattened(loader)[0])]

    def for_training(self, trainer: Trainer, module: LightningModule) -> FitData:
        """As `for_fit`, with the running Trainer's loaders and limits where the monitor has none."""
        data = self.for_fit(trainer, module)
        if not data.fit and trainer.train_dataloader is not None:
            check_loader(trainer.train_dataloader, "The training loader")
            data = data._replace(
                fit=sources_of(trainer.train_dataloader, trainer.limit_train_batches, self.max_fit_samples),
                fits_training_loader=True,
            )
        loop = trainer.fit_loop.epoch_loop.val_loop
        if not data.calibration and loop._data_source.is_defined() and trainer.limit_val_batches:
            with restored_rng():  # Lightning asks for the loader only when it first validates
                loaders = _first(trainer.val_dataloaders, None, lambda: _request_dataloader(loop._data_source))
            if loaders is not None and not (isinstance(loaders, list) and not loaders):
                data = data._replace(
                    calibration=[Source(flattened(loaders)[0], trainer.limit_val_batches, representative=True)]
                )
        return data

    def for_trained(self, trainer: Trainer, module: LightningModule, train: Any, validation: Any) -> FitData:
        """As `for_fit`, with the datamodule's or module's own loaders where there are no others."""
        data = self.for_fit(trainer, module, train, validation)
        if not data.fit:
            train = _from_hook(trainer, module, "train_dataloader")
            if train is None:
                raise ValueError("There is no data to fit on. Pass train_dataloader, or a datamodule.")
            if not data.calibration:
                validation = _from_hook(trainer, module, "val_dataloader")
            data = self.for_fit(trainer, module, train, validation)
        return data

    def given_ood_sets(self) -> dict[str, list[Source]]:
        return {name: sources_of(loader) for name, loader in self.ood.items()}

    def ood_sets(self, trainer: Trainer, module: LightningModule) -> dict[str, list[Source]]:
        with restored_rng():
            named = self.ood or named_loaders(_from_hook(trainer, module, "ood_dataloader"))
        limit = int(trainer.fast_dev_run) or None  # type: ignore[attr-defined]
        return {name: sources_of(loader, limit) for name, loader in named.items()}


def warn_of_gaps(data: FitData, training: bool) -> None:
    """Say at the start what the data will not allow at the end."""
    if not data.calibration:
        rank_zero_warn(
            "There is no validation loader to calibrate the OOD scorer on, so it will give raw scores but no flags. "
            "Pass one, or calibration_dataloader, or call monitor.calibrate(…) afterwards."
        )
    if any(source.unbounded for source in data.fit):
        end = "for as many batches as training takes" if training else "to its end"
        rank_zero_warn(
            f"The data to fit the OOD scorer on has no length, and will be read {end}. If it is endless, set "
            "max_fit_samples or the Trainer's limit_train_batches."
        )


def named_loaders(loaders: Any) -> dict[str, Any]:
    if loaders is None:
        return {}
    if not isinstance(loaders, Mapping):
        every = flattened(loaders)
        loaders = {"ood": every[0]} if len(every) == 1 else {f"ood_{place}": one for place, one in enumerate(every)}
    for name, loader in loaders.items():
        check_loader(loader, f"ood_dataloaders[{name!r}]")
    return {str(name): loader for name, loader in loaders.items()}


def _first(given: Any, own: Any, hook: Any) -> Any:
    return given if given is not None else own if own is not None else hook()


def _from_hook(trainer: Trainer, module: LightningModule, name: str) -> Any:
    for owner in (trainer.datamodule, module):  # type: ignore[attr-defined]
        if hasattr(owner, name) and (not hasattr(DataHooks, name) or is_overridden(name, owner)):
            return getattr(owner, name)()
    return None
