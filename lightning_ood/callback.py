"""The Lightning callback."""

import os
import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from typing_extensions import override

from .calibration.drift import DriftAlarm
from .capture.hooks import Capture, require_functions
from .capture.layers import as_layers, check_names
from .capture.plan import Functions
from .detectors import Detector
from .detectors.base import resolve
from .integration import live
from .integration.checkpoints import kept_checkpoints, latest_checkpoints
from .integration.data import FitData, Loaders, named_loaders, warn_of_gaps
from .integration.keeper import Keeper
from .integration.launching import Mailbox, check_trainer, run_standalone
from .integration.loaders import check_loader
from .integration.passes import Passes
from .reporting.reporter import Reporter
from .reporting.tally import AnomalousRow, Tally
from .runner import Runner
from .scorer import OODScorer, check_rate
from .storage import Fit, read_fit, state_key

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class OODMonitorCallback(Callback):
    """Fits an out-of-distribution scorer at fit end, logs its metrics in test, and flags rows in predict.

    Args:
        layers: Module names or glob patterns (`"fc:input"` for what enters a module), or a dict of those to a pooling:
            `"mean"`, `"max"`, `"mean_std"`, `"cls"`, `"flatten"`, `"token"` or a function. Automatic if left out.
        detectors: Names or `Detector` instances, run on each layer and fused. The default set if left out.
        ood_dataloaders: A loader, or a dict of name to loader. They are measured, never learned from.
        auxiliary_ood_dataloader: OOD data on which to choose hyper-parameters and the weights of the fused score.
        false_alarm_rate: The share of in-distribution rows that may be flagged. It can be changed after fitting.
        fit_dataloader: In place of the training loader, say without augmentation.
        calibration_dataloader: In place of the first validation loader.
        max_fit_samples: The most rows to fit on, drawn at random where the data set has a length.
        forward_fn: `(module, batch)`, to run a batch in the extra passes in place of `validation_step`.
        label_fn: `(batch)`, to return a batch's classes. False for none.
        mask_fn: `(batch)`, to return the padding mask, True where real.
        checkpoints: Which files get a scorer at fit end: the best and the last, all that were kept, or none.
        attach_to_predictions: Whether `trainer.predict` returns the flags, or only logs.
        log_figures: Whether to draw figures for the loggers.
        log_top_rows: How many of the most anomalous test or predict rows to list, by data set index.
        log_inputs: Whether to send thumbnails of those rows to the loggers.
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
        max_fit_samples: int | None = None,
        forward_fn: Callable | None = None,
        label_fn: Callable | Literal[False] | None = None,
        mask_fn: Callable | None = None,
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
        if log_top_rows < 0 or (log_inputs and not log_top_rows):
            raise ValueError("log_top_rows is a number of rows, and log_inputs=True needs it: say log_top_rows=16.")
        self.functions = Functions(forward_fn, label_fn, mask_fn, None if layers is None else as_layers(layers))
        self.checkpoints, self.attach_to_predictions, self.log_inputs = checkpoints, attach_to_predictions, log_inputs
        ood = named_loaders(ood_dataloaders)
        self._loaders = Loaders(fit_dataloader, calibration_dataloader, auxiliary_ood_dataloader, ood, max_fit_samples)
        self._keeper = Keeper(
            None if detectors is None else resolve(detectors), self.functions, check_rate(false_alarm_rate)
        )
        self._reporter = Reporter(log_figures, log_top_rows)
        self._given_name, self._reporter.name = name, name or "ood"
        self._mailbox = Mailbox()
        self._saved: dict[str, None] = {}  # the checkpoints seen during this fit
        self._live: live.LiveScoring | None = None
        self._results: dict[str, float] = {}
        self._compared: object = None  # the scorer whose OOD sets predict has already measured

    @classmethod
    def from_checkpoint(
        cls, path: str | os.PathLike, *, weights_only: bool = True, **arguments: Any
    ) -> "OODMonitorCallback":
        """Return a monitor with a checkpoint's scorer. Functions that the fit used must be given again."""
        fit = read_fit(path, arguments.get("name") or "ood", weights_only)
        arguments.setdefault("false_alarm_rate", fit.scorer.false_alarm_rate)
        monitor = cls(**arguments)
        require_functions(fit.plan, monitor.functions, extra_passes=True)
        monitor._keeper.use(fit)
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
        """Fit and calibrate for a model that is already trained. `trainer.save_checkpoint` then stores the scorer."""
        for argument, loader in {"train_dataloader": train_dataloader, "val_dataloader": val_dataloader}.items():
            if loader is not None:
                check_loader(loader, argument)
        interrupted = trainer.interrupted and trainer.lightning_module is model
        run_standalone(
            trainer, model, partial(self._fit_trained, train_dataloader, val_dataloader, interrupted), datamodule
        )

    def calibrate(self, trainer: Trainer, model: LightningModule, dataloader: Any) -> None:
        """Calibrate the scorer of the model's weights anew, on in-distribution rows that it was not fitted on."""
        check_loader(dataloader, "dataloader")
        run_standalone(trainer, model, partial(self._recalibrate, dataloader))

    @property
    def scorer(self) -> OODScorer:
        """The scorer of the weights that were last fitted, tested or predicted with."""
        return self.fits()[0].scorer

    def fits(self) -> list[Fit]:
        self._receive()
        if not self._keeper.fits:
            raise RuntimeError("The monitor is not fitted. Run trainer.fit or monitor.fit, or use from_checkpoint.")
        return self._keeper.fits

    @property
    def false_alarm_rate(self) -> float:
        return self._keeper.rate

    @false_alarm_rate.setter
    def false_alarm_rate(self, rate: float) -> None:
        self._keeper.rate = check_rate(rate)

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
        return state_key(self._reporter.name)

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        check_trainer(trainer)
        self._receive()
        monitors = [callback for callback in trainer.callbacks if isinstance(callback, OODMonitorCallback)]  # type: ignore[attr-defined]
        place = [monitor for monitor in monitors if not monitor._given_name or monitor is self].index(self)
        name = self._reporter.name = self._given_name or (f"ood_{place + 1}" if place else "ood")
        if any(monitor is not self and monitor._given_name == name for monitor in monitors):
            raise ValueError(f"Two monitors on this Trainer are named {name!r}. Give each its own name=….")
        self._keeper = live.inherited(trainer, name, self._keeper)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        check_names(pl_module, self.functions.layers)
        self._saved = {}

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._keeper.forget()
        live.on_first_training_batch(trainer, partial(self._check_settings, trainer, pl_module))

    @override
    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if self.checkpoints == "all":
            self._saved.update(dict.fromkeys(latest_checkpoints(trainer)))

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = self._loaders.for_training(trainer, pl_module)
        for source in data.fit:
            source.bound(live.batches_trained(trainer))
        if data.fit:
            self._fit(trainer, pl_module, data, kept_checkpoints(trainer, self.checkpoints, self._saved))

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._receive()
        if fit := self._keeper.matching(pl_module):
            checkpoint["callbacks"][self.state_key] = fit.state()

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":  # a resumed fit ends with new scorers
            self._keeper.load(checkpoint, self.state_key)

    @override
    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        live.extend_test_results(trainer, partial(self._finish_test, trainer))

    @override
    def on_test_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._scoring(trainer, pl_module).next_batch(batch_idx, dataloader_idx)

    on_predict_batch_start = on_test_batch_start

    @override
    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        scoring = self._scoring(trainer, pl_module)
        self._results = self._reporter.test(trainer, self.scorer, scoring.totals(), scoring.score_sets(self._loaders))

    @override
    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        scoring, scorer = self._scoring(trainer, pl_module), self.scorer
        identity = scorer.is_calibrated and (self.fits()[0].fingerprint, scorer.threshold)
        sets = scoring.score_sets(self._loaders) if identity and identity != self._compared else {}
        self._reporter.predict(trainer, scorer, scoring.totals(), sets)
        self._compared = identity

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stop(trainer)
        self._reporter.print(trainer)
        self._mailbox.send(trainer, self._parcel)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._stop(trainer)

    def _check_settings(self, trainer: Trainer, module: LightningModule, training_batches: list) -> None:
        fitter = self._keeper.fitter(trainer, module)
        data = self._loaders.for_training(trainer, module)
        with fitter.passes.isolated():
            fitter.check(data, self._loaders.given_ood_sets(), training_batches)
        warn_of_gaps(data, training=True)

    def _fit(self, trainer: Trainer, module: LightningModule, data: FitData, paths: list[str]) -> None:
        fit = self._keeper.fit_all(self._keeper.fitter(trainer, module), data, paths, self.state_key)
        self._reporter.fit(trainer, fit)

    def _fit_trained(
        self, train: Any, validation: Any, interrupted: bool, trainer: Trainer, module: LightningModule
    ) -> None:
        data = self._loaders.for_trained(trainer, module, train, validation)
        warn_of_gaps(data, training=False)
        self._fit(
            trainer, module, data, kept_checkpoints(trainer, self.checkpoints, self._saved) if interrupted else []
        )
        self._mailbox.send(trainer, self._parcel)

    def _recalibrate(self, loader: Any, trainer: Trainer, module: LightningModule) -> None:
        self._receive()
        data = self._loaders.for_fit(trainer, module, validation=loader)
        self._reporter.fit(trainer, self._keeper.recalibrate(trainer, module, data))
        self._mailbox.send(trainer, self._parcel)

    def _scoring(self, trainer: Trainer, module: LightningModule) -> live.LiveScoring:
        """Start at the first batch and no earlier: the module's own start hooks may swap in other weights."""
        if self._live:
            return self._live
        fit, changed = self._keeper.for_live_weights(trainer, module, partial(self._loaders.for_fit, trainer, module))
        if changed:
            self._reporter.fit(trainer, fit)
        scorer, flags = fit.scorer, trainer.predicting and self.attach_to_predictions
        if flags:
            scorer.calibration()
        elif not scorer.is_calibrated:
            rank_zero_warn(
                "The OOD scorer is not calibrated, so only raw scores are logged. Call monitor.calibrate(…)."
            )
        watches_drift = trainer.predicting and scorer.is_calibrated
        alarm = DriftAlarm.for_scorer(scorer, 0.05 / trainer.world_size) if watches_drift else None
        tally = Tally(scorer, trainer.testing, alarm, self._reporter.top_rows, self.log_inputs)
        passes, runner = (
            Passes(trainer, module, self.functions),
            Runner(Capture(module, fit.plan, self.functions), scorer),
        )
        self._live = live.LiveScoring(passes, runner, tally, self._reporter.name if flags else None)
        return self._live

    def _finish_test(self, trainer: Trainer) -> dict[str, float]:
        self._reporter.print(trainer)
        return self._results

    def _stop(self, trainer: Trainer) -> None:
        live.undo_patches(trainer)
        self._live = None

    def _parcel(self) -> dict[str, Any]:
        fits = [fit.state() for fit in self._keeper.fits]
        return {
            "fits": fits,
            "metrics": self._reporter.metrics,
            "anomalous": list(map(tuple, self._reporter.anomalous)),
        }

    def _receive(self) -> None:
        if parcel := self._mailbox.receive():
            self._keeper.hold(list(map(Fit.from_state, parcel["fits"])))
            self._reporter.metrics |= parcel["metrics"]
            self._reporter.anomalous = [AnomalousRow(*row) for row in parcel["anomalous"]]
