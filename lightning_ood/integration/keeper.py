"""A monitor's scorers, one per set of weights, and making sure that the live weights meet their own."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from ..capture.hooks import require_functions
from ..capture.plan import Functions
from ..detectors import Detector
from ..fitted import describe
from ..statistics import FitError
from ..storage import STATE_KEY, Fit, checksums_of
from .checkpoints import add_state, load_weights
from .data import FitData
from .fitter import Fitter, Probe
from .isolation import restored_weights, scratch_state
from .passes import Passes


class Keeper:
    def __init__(self, detectors: Sequence[Detector] | None, functions: Functions, rate: float) -> None:
        self.detectors, self.functions = detectors, functions
        layers = functions.layers
        self.settings = {
            "layers": layers
            and {name: "function" if callable(pooling) else pooling for name, pooling in layers.items()},
            "detectors": [f"{one.name} {describe(one)['values']}" for one in detectors] if detectors else None,
        }
        self.fits: list[Fit] = []  # the one in use comes first
        self.data: FitData | None = None  # what a refit would read
        self.raw_weights = False  # whether the loaded checkpoint also holds weights from before averaging
        self._loaded: list[Fit] = []
        self._recalibration: FitData | None = None  # from monitor.calibrate
        self._recalibrated: list[Fit] = []
        self._rate = rate

    @property
    def rate(self) -> float:
        return self.fits[0].scorer.false_alarm_rate if self.fits else self._rate

    @rate.setter
    def rate(self, rate: float) -> None:
        self._rate = rate
        if self.fits:
            self.fits[0].scorer.false_alarm_rate = rate

    def hold(self, fits: Sequence[Fit]) -> None:
        """Replace the scorers, and keep the rate."""
        rate, self.fits = self.rate, list(fits)
        self.rate = rate

    def use(self, fit: Fit) -> Fit:
        self.hold([fit, *(other for other in self.fits if other is not fit)])
        return fit

    def forget(self) -> None:
        self.hold([])
        self._loaded, self._recalibration, self._recalibrated = [], None, []

    def load(self, checkpoint: Mapping[str, Any], key: str) -> None:
        """Take a checkpoint's scorers in place of the last checkpoint's. Those fitted here keep precedence."""
        states = checkpoint.get("callbacks", {})
        keys = sorted((other for other in states if str(other).startswith(STATE_KEY)), key=lambda other: other != key)
        named = any(self.settings.values())  # then the settings, not the place among the callbacks, tell whose it is
        loaded = [Fit.from_state(states[other]) for other in keys if other == key or named]
        self.hold([fit for fit in self.fits if all(fit is not old for old in self._loaded)] + loaded)
        self._loaded = loaded
        self.raw_weights = "current_model_state" in checkpoint

    def matching(self, module: LightningModule) -> Fit | None:
        checksums = checksums_of(module) if self.fits else {}
        return next((fit for fit in self.fits if not self._objection(fit, checksums)), None)

    def _objection(self, fit: Fit, checksums: Mapping[str, int]) -> str | None:
        if difference := fit.fingerprint.difference(checksums):
            return f"the scorer was fitted on other weights ({difference})"
        for name, wanted in self.settings.items():
            if wanted is not None and wanted != fit.settings[name]:
                return f"the scorer was fitted with {name}={fit.settings[name]}, not those of this monitor"
        return None

    def for_live_weights(
        self, trainer: Trainer, module: LightningModule, fallback: Callable[[], FitData]
    ) -> tuple[Fit, bool]:
        """Return the scorer of the module's weights, refitted or recalibrated if need be, and whether it was."""
        fitter = self.fitter(trainer, module)
        fit = self.matching(module)
        if all(fitter.ranks.gather(fit is not None)):
            assert fit
            require_functions(fit.plan, self.functions, extra_passes=True)
            fit.scorer.to(module.device)
            return self._with_latest_calibration(fitter, self.use(fit))
        reason = self._objection(self.fits[0], checksums_of(module)) if self.fits else "the monitor has no scorer"
        if self.raw_weights:
            reason = (
                f"the checkpoint's raw weights were loaded, and its scorer belongs to the averaged (EMA) ones: {reason}"
            )
        data = self.data or fallback()
        if not data.fit:
            raise RuntimeError(
                f"Cannot score: {reason}. Pass the ckpt_path of a checkpoint that was kept at fit end, or use "
                "OODMonitorCallback.from_checkpoint(path), or fit a scorer for these weights with "
                "monitor.fit(trainer, model, train_dataloader, val_dataloader)."
            )
        rank_zero_warn(f"Refitting the OOD scorer, as {reason}.")
        with self.session(fitter):
            fit = self.use(fitter.fit(fitter.probe_first(data.fit), data, self.rate))
        self._recalibrated.append(fit)
        return fit, True

    def recalibrate(self, trainer: Trainer, module: LightningModule, data: FitData) -> Fit:
        """Calibrate the live weights' scorer on other data, and from now on any other that comes into use."""
        if self.data:
            self.data = self.data._replace(calibration=data.calibration)
            data = data._replace(fit=self.data.fit)
        self._recalibration, self._recalibrated = data, []
        with self.session(self.fitter(trainer, module)):
            return self.for_live_weights(trainer, module, lambda: data)[0]

    def _with_latest_calibration(self, fitter: Fitter, fit: Fit) -> tuple[Fit, bool]:
        if self._recalibration is None or any(fit is other for other in self._recalibrated):
            return fit, False
        with self.session(fitter):
            fitter.calibrate(fit, self._recalibration)
        self._recalibrated.append(fit)
        self._loaded = [other for other in self._loaded if other is not fit]
        return fit, True

    def fitter(self, trainer: Trainer, module: LightningModule) -> Fitter:
        return Fitter(Passes(trainer, module, self.functions), self.detectors, self.settings)

    @contextmanager
    def session(self, fitter: Fitter) -> Iterator[None]:
        """Run extra passes on the strategy's device and the first rank's weights, and put everything back after."""
        module, device = fitter.module, fitter.module.device
        fitter.passes.trainer.strategy.model_to_device()
        try:
            with restored_weights(module), fitter.passes.isolated():
                fitter.ranks.share_weights(module)
                yield
        finally:
            module.to(device)

    def fit_all(self, fitter: Fitter, data: FitData, paths: Sequence[str], key: str) -> Fit:
        """Fit the live weights and those of each checkpoint, storing each scorer in its file. Returns the first."""
        self.forget()
        self.data = data
        failures: list[FitError] = []
        first = None
        with self.session(fitter):
            probe = fitter.probe_first(data.fit)
            for path in [None, *fitter.ranks.share(paths)]:
                try:
                    fit = self._fit_one(fitter, probe, data, path, key)
                except FitError as error:
                    # Weights that diverged late must not cost the best checkpoint its scorer.
                    failures.append(FitError(f"No OOD scorer for {path or 'the final weights'}: {error}"))
                    continue
                first = first or fit
        if first is None:
            raise failures[0]
        for failure in failures:
            warnings.warn(str(failure), stacklevel=2)
        return first

    def _fit_one(self, fitter: Fitter, probe: Probe, data: FitData, path: str | None, key: str) -> Fit:
        trainer, module, ranks = fitter.passes.trainer, fitter.module, fitter.ranks
        with scratch_state(module):
            with ranks.together():
                if path and ranks.rank == 0:
                    load_weights(trainer, module, path)
            ranks.share_weights(module)
            fit = self.matching(module) or fitter.fit(probe, data, self.rate)
        if len(self.fits) < 3 and all(fit is not other for other in self.fits):
            self.fits.append(fit)  # final, best and last; any others are read from their files
        fit.scorer.cpu()
        with ranks.together():
            if path and ranks.rank == 0:
                add_state(trainer, path, key, fit.state())
        return fit
