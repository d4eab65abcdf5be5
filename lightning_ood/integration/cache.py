"""A monitor's scorers, one per set of weights, and making sure that the live weights meet their own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from ..capture.extractor import require_functions
from ..fitting.engine import FitData, fit_scorer
from ..fitting.probing import Probe, probe_sources
from ..fitting.settings import Settings
from ..fitting.validation import recalibrate
from ..storage.files import STATE_KEY
from ..storage.fingerprint import Checksums
from ..storage.stored import StoredScorer
from .backend import TrainerBackend
from .checkpoints import add_state, load_weights

FINISH_LATER = "monitor.fit(trainer, model, train_dataloader, val_dataloader)"


@contextmanager
def session(backend: TrainerBackend, data: FitData, path: str | None = None) -> Iterator[None]:
    """Run extra passes on the first rank's weights, or on a checkpoint's, and put everything back after."""

    def prepare() -> None:
        if path:
            load_weights(backend, path)
        backend.model.to(backend.device)
        backend.ranks.share_weights(backend.model)

    loaders = [source.loader for source in data.training + data.validation]
    with backend.ranks.together(), backend.isolated(data=loaders, prepare=prepare):
        yield


def probe_data(backend: TrainerBackend, settings: Settings, data: FitData) -> Probe:
    return probe_sources(backend, settings, [*data.validation, *data.training, *filter(None, [data.combined])])


class ScorerCache:
    def __init__(self, settings: Settings, rate: float) -> None:
        self.settings = settings
        self.scorers: list[StoredScorer] = []  # the one in use comes first
        self.data: FitData | None = None  # what a refit would read
        self.failure: str | None = None  # the first thing that went wrong at the end of the fit
        self._raw_weights = False  # whether the loaded checkpoint also holds weights from before averaging
        self._loaded: list[StoredScorer] = []
        self._recalibration: FitData | None = None  # from monitor.calibrate
        self._recalibrated: list[StoredScorer] = []
        self._rate = rate

    @property
    def current(self) -> StoredScorer:
        if self.scorers:
            return self.scorers[0]
        if self.failure:
            raise RuntimeError(f"The monitor is not fitted, as {self.failure}. Mend that, and call {FINISH_LATER}.")
        raise RuntimeError("The monitor is not fitted. Run trainer.fit or monitor.fit, or use from_checkpoint.")

    @property
    def rate(self) -> float:
        return self.scorers[0].scorer.rate if self.scorers else self._rate

    @rate.setter
    def rate(self, rate: float) -> None:
        self._rate = rate
        if self.scorers:
            self.scorers[0].scorer.set_rate(rate)

    def hold(self, scorers: Sequence[StoredScorer]) -> None:
        """Replace the scorers, and keep the rate."""
        rate, self.scorers = self.rate, list(scorers)
        self.rate = rate

    def use(self, stored: StoredScorer) -> StoredScorer:
        self.hold([stored, *(other for other in self.scorers if other is not stored)])
        return stored

    def inherit(self, other: "ScorerCache | None") -> None:
        if other and not self.scorers and other.settings.stored() == self.settings.stored():
            self.hold(other.scorers)
            self.data, self.failure = other.data, other.failure

    def forget(self) -> None:
        self.hold([])
        self.failure, self._loaded, self._recalibration, self._recalibrated = None, [], None, []

    def load(self, checkpoint: Mapping[str, Any], key: str) -> None:
        """Take a checkpoint's scorers in place of the last checkpoint's. Those fitted here keep precedence."""
        states = checkpoint.get("callbacks", {})
        keys = sorted((other for other in states if str(other).startswith(STATE_KEY)), key=lambda other: other != key)
        named = any(self.settings.stored().values())  # then they, not the place among the callbacks, tell whose it is
        loaded = [StoredScorer.from_state(states[other]) for other in keys if other == key or named]
        self.hold([stored for stored in self.scorers if stored not in self._loaded] + loaded)
        self._loaded, self._raw_weights = loaded, "current_model_state" in checkpoint

    def matching(self, backend: TrainerBackend) -> tuple[StoredScorer | None, str]:
        """Return the scorer of the model's weights in the backend's precision, or else why there is none."""
        if not self.scorers:
            return None, "the monitor has no scorer"
        checksums, precision, objections = Checksums.of(backend.model), backend.precision, []
        for stored in self.scorers:
            conditions, difference = stored.conditions, stored.fingerprint.difference(checksums)
            objection = difference and f"the scorer was fitted on other weights ({difference})"
            objection = objection or self.settings.objection(stored.settings)
            if precision != conditions.requested_precision:
                objection = objection or conditions.objection(precision)
            if not objection:
                return stored, ""
            objections.append((bool(difference), objection))
        return None, min(objections, key=lambda pair: pair[0])[1]

    def for_live_weights(self, backend: TrainerBackend, given: Callable[[], FitData]) -> tuple[StoredScorer, bool]:
        """Return the scorer of the model's weights, refitted or recalibrated if need be, and whether it was."""
        stored, reason = self.matching(backend)
        if all(backend.ranks.gather(stored is not None)):
            assert stored
            require_functions(stored.plan, self.settings.functions, True, stored.settings.get("group_fn") == "function")
            stored.scorer.to(backend.device)
            return self._with_latest_calibration(backend, self.use(stored))
        if self.failure:
            raise RuntimeError(f"Cannot score, as {self.failure}. Mend that, and call {FINISH_LATER}.")
        reason = reason or "the ranks hold different weights"
        if self._raw_weights:
            reason = f"the checkpoint's raw weights were loaded, and its scorer is for the averaged ones: {reason}"
        data = self.data or given()
        if not data.training:
            raise RuntimeError(
                f"Cannot score: {reason}. Pass the ckpt_path of a checkpoint that was kept at fit end, or use "
                f"OODMonitorCallback.from_checkpoint(path), or fit a scorer for this model with {FINISH_LATER}."
            )
        rank_zero_warn(f"Refitting the OOD scorer, as {reason}.")
        with session(backend, data):
            stored = self.use(
                fit_scorer(backend, self.settings, probe_data(backend, self.settings, data), data, self.rate)
            )
        self._recalibrated.append(stored)
        return stored, True

    def recalibrate(self, backend: TrainerBackend, data: FitData) -> StoredScorer:
        """Calibrate the live weights' scorer on other data, and from now on any other that comes into use."""
        if self.data:
            self.data = replace(self.data, validation=data.validation, rejected=[])
        self._recalibration, self._recalibrated = data, []
        with session(backend, data):
            return self.for_live_weights(backend, lambda: data)[0]

    def _with_latest_calibration(self, backend: TrainerBackend, stored: StoredScorer) -> tuple[StoredScorer, bool]:
        if self._recalibration is None or stored in self._recalibrated:
            return stored, False
        with session(backend, self._recalibration):
            recalibrate(
                backend, self.settings, stored, self._recalibration.validation[0], self._recalibration.auxiliary
            )
        self._recalibrated.append(stored)
        self._loaded = [other for other in self._loaded if other is not stored]
        return stored, True

    def fit_all(
        self, backend: TrainerBackend, data: FitData, paths: Sequence[str], key: str
    ) -> tuple[list[str], list[tuple[str, Exception]]]:
        """Fit the live weights and those of each checkpoint, storing each scorer in its file.

        Returns the files that were written, and what failed. Weights that diverged late must not cost the best
        checkpoint its scorer, nor a full disk the live weights theirs.
        """
        self.forget()
        self.data, probe, written, failures = data, None, [], []
        for path in [None, *backend.ranks.share(paths)]:
            rejected = list(data.rejected)
            try:
                with backend.ranks.together():
                    with session(backend, data, path):
                        probe = probe or probe_data(backend, self.settings, data)
                        stored = self.matching(backend)[0] or fit_scorer(backend, self.settings, probe, data, self.rate)
                    stored.scorer.cpu()
                    if len(self.scorers) < 3 and stored not in self.scorers:
                        self.scorers.append(stored)  # final, best and last; any others are read from their files
                    if path and backend.ranks.rank == 0:
                        add_state(backend.trainer, path, key, stored.state())
                        written.append(path)
            except Exception as error:
                failures.append((path or "the final weights", error))
                data.rejected = rejected  # the weights may have been at fault, and not the rows
        return written, failures
