"""The Lightning callback."""

import logging
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import pytorch_lightning
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from typing_extensions import override

from .capture.extractor import require_functions
from .capture.layers import check_names
from .detectors import Detector
from .drift import DriftAlarm
from .fitting.engine import FitData
from .fitting.loaders import check_loader
from .fitting.settings import Settings
from .integration import during_training
from .integration.backend import TrainerBackend, check_trainer, forget_ranks, ranks_of
from .integration.cache import FINISH_LATER, ScorerCache
from .integration.checkpoints import kept_checkpoints, latest_checkpoints, upload_again
from .integration.data import Loaders, named_loaders
from .integration.launching import ParentChannel, run_standalone
from .integration.live import LiveScoring, extend_test_results, undo_patches
from .reporting.evaluation import MeasuredSet, measure_sets
from .reporting.reporter import Reporter
from .reporting.stream import AnomalousRow, StreamSummary
from .scorer import OODScorer, public_view
from .scoring.conformal import check_rate
from .storage.files import read_from_checkpoint, state_key
from .storage.stored import StoredScorer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    _Callback = Callback
else:

    class _Callback(Callback, pytorch_lightning.Callback):
        """A callback of both of Lightning's packages."""


class OODMonitorCallback(_Callback):
    """Fits an out-of-distribution scorer at fit end, logs its metrics in test, and flags rows in predict.

    Args:
        layers: Module names or glob patterns (`"fc:input"` for what enters a module), or a dict of those to a pooling:
            `"mean"`, `"max"`, `"mean_std"`, `"cls"`, `"flatten"`, `"token"` or a function. Automatic if left out.
        detectors: Names or `Detector` instances, run on each layer and fused. The default set if left out.
        ood_dataloaders: A loader, or a dict of name to loader. They are measured, never learned from.
        auxiliary_ood_dataloader: OOD data on which to choose hyper-parameters and the weights of the fused score.
        false_alarm_rate: The share of in-distribution rows that may be flagged. It can be changed after fitting.
        fit_dataloader: The rows to fit on, taken as they are. By default the training loader's, without augmentation.
        calibration_dataloader: The rows to calibrate on. By default those of the clean validation loader.
        max_fit_samples: The most rows to fit on, or `"all"`. By default as many as the statistics need, at least
            10,000. They are drawn at random where the data set has a length.
        forward_fn: `(module, batch)`, to run a batch in the extra passes in place of `validation_step`.
        label_fn: `(batch)`, to return a batch's classes. False for none.
        mask_fn: `(batch)`, to return the padding mask, True where real.
        group_fn: `"class"` (the predicted one), or `(batch)` to return a number or a string per row, such as its site.
            The false-alarm rate then holds within each group.
        explain: Whether to add `ood_reason` and `ood_attribution` to predictions. It must be set for the fit. By
            default off, or as a stored scorer was fitted.
        every_n_epochs: How often to log `ood/val/{set}/auroc` and its kin during training. By default never.
        checkpoints: Which files get a scorer at fit end: `"best"` and last, `"all"` that were kept, or `"none"`.
        attach_to_predictions: Whether `trainer.predict` returns the flags, or only logs.
        log_figures: Whether to draw figures for the loggers.
        log_top_rows: How many of the most anomalous test or predict rows to list, by data set index.
        log_inputs: Whether to send thumbnails of those rows (by default 16) to the loggers, and their pixel maps.
        name: The prefix of the logged keys and the flags. By default `ood`, and `ood_2` for a second monitor.
    """

    def __init__(
        self,
        *,
        layers: list[str | int] | dict[Any, str | Callable | None] | str | int | None = None,
        detectors: list[str | Detector] | str | Detector | None = None,
        ood_dataloaders: Any = None,
        auxiliary_ood_dataloader: Any = None,
        false_alarm_rate: float = 0.05,
        fit_dataloader: Any = None,
        calibration_dataloader: Any = None,
        max_fit_samples: int | Literal["all"] | None = None,
        forward_fn: Callable | None = None,
        label_fn: Callable | Literal[False] | None = None,
        mask_fn: Callable | None = None,
        group_fn: Callable | Literal["class"] | None = None,
        explain: bool | None = None,
        every_n_epochs: int | None = None,
        checkpoints: Literal["best", "all", "none"] = "best",
        attach_to_predictions: bool = True,
        log_figures: bool = True,
        log_top_rows: int = 0,
        log_inputs: bool = False,
        name: str | None = None,
    ) -> None:
        if checkpoints not in ("best", "all", "none"):
            raise ValueError(f"checkpoints is 'best', 'all' or 'none', not {checkpoints!r}.")
        if name is not None and not re.fullmatch(r"\w+", name):
            raise ValueError(f"name becomes part of keys and paths, so it takes letters, digits and _, not {name!r}.")
        if log_top_rows < 0:
            raise ValueError(f"log_top_rows is a number of rows, not {log_top_rows!r}.")
        if every_n_epochs is not None and not (isinstance(every_n_epochs, int) and every_n_epochs > 0):
            raise ValueError(f"every_n_epochs is a number of epochs, at least 1, not {every_n_epochs!r}.")
        functions = {"forward_fn": forward_fn, "label_fn": label_fn, "mask_fn": mask_fn, "group_fn": group_fn}
        self._settings = Settings.checked(detectors, layers, max_fit_samples, explain, **functions)
        self.checkpoints, self.attach_to_predictions, self.log_inputs = checkpoints, attach_to_predictions, log_inputs
        self.every_n_epochs = every_n_epochs
        ood = named_loaders(ood_dataloaders)
        self._loaders = Loaders(fit_dataloader, calibration_dataloader, auxiliary_ood_dataloader, ood)
        self._cache = ScorerCache(self._settings, check_rate(false_alarm_rate))
        self._reporter = Reporter(log_figures, log_top_rows or 16 * log_inputs)
        self._given_name, self._reporter.name = name, name or "ood"
        self._slot: int | None = None  # its place among the Trainer's monitors
        self._parent = ParentChannel()
        self._saved: dict[str, None] = {}  # the checkpoints seen during this fit
        self._has_looked = False
        self._live: LiveScoring | None = None
        self._results: dict[str, float] = {}
        self._compared: object = None  # the scorer whose OOD sets predict has already measured

    @classmethod
    def from_checkpoint(
        cls, path: str | os.PathLike, *, weights_only: bool = True, **arguments: Any
    ) -> "OODMonitorCallback":
        """Return a monitor with a checkpoint's scorer.

        Args:
            path: The checkpoint.
            weights_only: As in `torch.load`.
            **arguments: The monitor's. Functions that the fit used must be given again.
        """
        stored = read_from_checkpoint(path, arguments.get("name") or "ood", weights_only)
        arguments.setdefault("false_alarm_rate", stored.scorer.rate)
        monitor = cls(**arguments)
        require_functions(stored.plan, monitor._settings.functions, True, stored.settings.get("group_fn") == "function")
        monitor._cache.use(stored)
        return monitor

    def fit(
        self,
        trainer: Trainer,
        model: LightningModule,
        train_dataloader: Any = None,
        val_dataloader: Any = None,
        *,
        datamodule: LightningDataModule | None = None,
    ) -> None:
        """Fit and calibrate for a model that is already trained. `trainer.save_checkpoint` then stores the scorer.

        After a run that was interrupted, or whose scorer failed, it also completes that run's checkpoints.

        Args:
            trainer: Gives the device, the precision and the processes.
            model: The trained model.
            train_dataloader: The rows to fit on. By default the monitor's, the datamodule's or the model's.
            val_dataloader: The rows to calibrate on, with the same defaults.
            datamodule: In place of the two loaders.
        """
        for argument, loader in {"train_dataloader": train_dataloader, "val_dataloader": val_dataloader}.items():
            if loader is not None:
                check_loader(loader, argument)
        self._receive()
        unfinished = bool(trainer.interrupted or self._cache.failure) and trainer.lightning_module is model
        work = partial(self._fit_trained, train_dataloader, val_dataloader, unfinished)
        run_standalone(trainer, model, work, datamodule)

    def calibrate(self, trainer: Trainer, model: LightningModule, dataloader: Any) -> None:
        """Calibrate on other rows. Save a checkpoint afterwards to keep the result.

        A scorer that this monitor later takes from a checkpoint is calibrated on the same rows.

        Args:
            trainer: Gives the device, the precision and the processes.
            model: The model whose scorer is calibrated.
            dataloader: In-distribution rows that neither the model nor the scorer was fitted on.
        """
        check_loader(dataloader, "dataloader")
        run_standalone(trainer, model, partial(self._recalibrate, dataloader))

    @property
    def scorer(self) -> OODScorer:
        """The scorer of the weights that were last fitted, tested or predicted with."""
        return public_view(self._fitted_cache().current.scorer)

    @property
    def false_alarm_rate(self) -> float:
        """The share of in-distribution rows that may be flagged. It can be changed at any time."""
        return self._cache.rate

    @false_alarm_rate.setter
    def false_alarm_rate(self, rate: float) -> None:
        self._cache.rate = check_rate(rate)

    @property
    def metrics(self) -> dict[str, float]:
        """The latest value of every logged scalar."""
        self._receive()
        return self._reporter.metrics

    @property
    def most_anomalous(self) -> list[AnomalousRow]:
        """The `log_top_rows` highest-scoring rows of the last test or prediction, and what drove their scores."""
        self._receive()
        return self._reporter.anomalous

    def figures(self) -> dict[str, "Figure"]:
        """Draw the last test's figures: `scores`, `curves`, `auroc` and `explained_variance`."""
        return self._reporter.figures()

    @property
    @override
    def state_key(self) -> str:
        # A Trainer may want its callbacks' keys to differ before they have been told their places.
        return state_key(self._reporter.name if self._given_name or self._slot is not None else str(id(self)))

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        check_trainer(trainer)
        self._receive()
        monitors = [callback for callback in trainer.callbacks if isinstance(callback, OODMonitorCallback)]  # type: ignore[attr-defined]
        place = [monitor for monitor in monitors if not monitor._given_name or monitor is self].index(self)
        name = self._reporter.name = self._given_name or (f"ood_{place + 1}" if place else "ood")
        if any(monitor is not self and monitor._given_name == name for monitor in monitors):
            raise ValueError(f"Two monitors on this Trainer are named {name!r}. Give each its own name=….")
        self._slot = monitors.index(self)
        # `configure_callbacks` makes a new monitor for every stage, which takes over from the last.
        caches = vars(trainer).setdefault("_ood_caches", {})
        self._cache.inherit(caches.get(name))
        caches[name] = self._cache

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        check_names(pl_module, self._settings.functions.layers)
        self._saved, self._has_looked = {}, False

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._cache.forget()

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self.checkpoints == "all":
            self._saved.update(dict.fromkeys(latest_checkpoints(trainer)))
        if self._has_looked:
            return
        self._has_looked, backend = True, self._backend(trainer, pl_module)
        if self.every_n_epochs:
            sets = self._loaders.ood_sets(backend)
            during_training.await_epoch_metrics(trainer, self._reporter.name, list(sets))
        if plan := during_training.first_look(backend, self._settings, self._loaders, batch):
            self._reporter.plan(trainer, plan)

    @override
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._log_epoch_metrics(trainer, pl_module)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.every_n_epochs and not trainer.enable_validation:
            self._log_epoch_metrics(trainer, pl_module)

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with self._never_raising("fitting at the end of training"), ranks_of(trainer).together():
            backend = self._backend(trainer, pl_module)
            data, paths = self._loaders.for_training(backend), self._kept(trainer)
            if data.training:
                self._fit(backend, data, paths)

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._receive()
        if self._cache.scorers and (stored := self._cache.matching(self._backend(trainer, pl_module))[0]):
            checkpoint["callbacks"][state_key(self._reporter.name)] = stored.state()

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":  # a resumed fit ends with new scorers
            self._cache.load(checkpoint, state_key(self._reporter.name))

    @override
    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        extend_test_results(trainer, partial(self._finish_test, trainer))

    @override
    def on_test_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._scoring(trainer, pl_module).next_batch(batch_idx, dataloader_idx)

    on_predict_batch_start = on_test_batch_start

    @override
    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        live = self._scoring(trainer, pl_module)
        totals = live.backend.ranks.gather(live.summary.totals())
        self._results = self._reporter.test(trainer, live.stored.scorer, totals, self._measure_sets(live))

    @override
    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        live = self._scoring(trainer, pl_module)
        scorer, totals = live.stored.scorer, live.backend.ranks.gather(live.summary.totals())
        identity = scorer.rows is not None and (live.stored.fingerprint, scorer.rows.threshold(scorer.rate))
        sets = self._measure_sets(live) if identity and identity != self._compared else {}
        self._reporter.predict(trainer, scorer, totals, sets)
        self._compared = identity

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stop(trainer)
        with self._never_raising("handing over the results"):
            self._reporter.print(trainer)
            self._hand_over(trainer, pl_module)
            forget_ranks(trainer)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._stop(trainer)

    def _backend(self, trainer: Trainer, module: LightningModule) -> TrainerBackend:
        return TrainerBackend(trainer, module, self._settings.functions, self._slot or 0)

    def _fitted_cache(self) -> ScorerCache:
        self._receive()
        return self._cache

    def _kept(self, trainer: Trainer) -> list[str]:
        return kept_checkpoints(trainer, self.checkpoints, self._saved)

    @contextmanager
    def _never_raising(self, work: str) -> Iterator[None]:
        """Once training has begun, nothing of ours may end the run."""
        try:
            yield
        except Exception as error:
            self._report_failure(work, error)

    def _report_failure(self, work: str, error: Exception) -> None:
        cause = f"{work} failed ({type(error).__name__}: {error})"
        self._cache.failure = self._cache.failure or cause
        message = f"OOD monitor: {cause}. The run goes on. To finish later, mend that and call {FINISH_LATER}."
        logging.getLogger(__name__).error(message)
        with suppress(Exception):  # warnings may have been made errors
            warnings.warn(message, stacklevel=2)

    def _fit(self, backend: TrainerBackend, data: FitData, paths: list[str], strict: bool = False) -> None:
        written, failures = self._cache.fit_all(backend, data, paths, state_key(self._reporter.name))
        if strict and not self._cache.scorers:
            raise failures[0][1]
        for place, error in failures:
            self._report_failure(f"making the OOD scorer for {place}", error)
        with self._never_raising("uploading the checkpoints"):
            upload_again(backend.trainer, written)
        if self._cache.scorers:
            self._reporter.fit(backend.trainer, self._cache.current)

    def _fit_trained(
        self, train: Any, validation: Any, unfinished: bool, trainer: Trainer, module: LightningModule
    ) -> None:
        backend = self._backend(trainer, module)
        data = self._loaders.for_trained(backend, train, validation)
        during_training.warn_without_validation(data)
        self._fit(backend, data, self._kept(trainer) if unfinished else [], strict=True)
        self._hand_over(trainer, module)

    def _recalibrate(self, loader: Any, trainer: Trainer, module: LightningModule) -> None:
        backend = self._backend(trainer, module)
        self._reporter.fit(
            trainer, self._fitted_cache().recalibrate(backend, self._loaders.given(backend, None, loader))
        )
        self._hand_over(trainer, module)

    def _log_epoch_metrics(self, trainer: Trainer, module: LightningModule) -> None:
        if self.every_n_epochs and (trainer.current_epoch + 1) % self.every_n_epochs == 0:
            with self._never_raising(f"measuring epoch {trainer.current_epoch}"), ranks_of(trainer).together():
                backend, name = self._backend(trainer, module), self._reporter.name
                found = during_training.epoch_metrics(backend, self._settings, self._loaders, self._cache.rate)
                self._reporter.metrics |= (named := {f"{name}/{key}": value for key, value in found.items()})
                module.log_dict(named, sync_dist=True, add_dataloader_idx=False)

    def _scoring(self, trainer: Trainer, module: LightningModule) -> LiveScoring:
        """Start at the first batch and no earlier: the module's own start hooks may swap in other weights."""
        if self._live:
            return self._live
        backend = self._backend(trainer, module)
        stored, changed = self._cache.for_live_weights(backend, partial(self._loaders.given, backend))
        if changed:
            self._reporter.fit(trainer, stored)
        scorer, flags = stored.scorer, trainer.predicting and self.attach_to_predictions
        if flags:
            scorer.calibration()
        elif scorer.rows is None:
            rank_zero_warn(
                "The OOD scorer is not calibrated, so only raw scores are logged. Call monitor.calibrate(…)."
            )
        alarm = (
            DriftAlarm(len(scorer.rows.fused), 0.05 / trainer.world_size)
            if trainer.predicting and scorer.rows
            else None
        )
        summary = StreamSummary(scorer, trainer.testing, alarm, self._reporter.top_rows, self.log_inputs)
        self._live = LiveScoring(
            backend, stored, summary, self._reporter.name if flags else None, self._settings.explain
        )
        return self._live

    def _measure_sets(self, live: LiveScoring) -> dict[str, MeasuredSet]:
        if not (sets := self._loaders.ood_sets(live.backend)):
            return {}
        live.scorer.one_padding_side = live.scorer.side_is_known = False
        with live.backend.isolated():
            return measure_sets(live.backend, live.scorer, sets)

    def _finish_test(self, trainer: Trainer) -> dict[str, float]:
        self._reporter.print(trainer)
        return self._results

    def _stop(self, trainer: Trainer) -> None:
        undo_patches(trainer)
        self._live = None

    def _hand_over(self, trainer: Trainer, module: LightningModule) -> None:
        """Leave the scorer where the model is, and with the parent of a spawned process."""
        for stored in self._cache.scorers:
            stored.scorer.to(module.device if stored is self._cache.current else "cpu")
        self._parent.send(
            trainer,
            lambda: {
                "scorers": [stored.state() for stored in self._cache.scorers],
                "failure": self._cache.failure,
                "metrics": self._reporter.metrics,
                "anomalous": list(map(tuple, self._reporter.anomalous)),
            },
        )

    def _receive(self) -> None:
        if parcel := self._parent.receive():
            self._cache.hold(list(map(StoredScorer.from_state, parcel["scorers"])))
            self._cache.failure = parcel["failure"]
            self._reporter.metrics |= parcel["metrics"]
            self._reporter.anomalous = [AnomalousRow(*row) for row in parcel["anomalous"]]
