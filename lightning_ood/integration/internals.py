"""All that relies on Lightning's private names, for both `lightning.pytorch` and `pytorch_lightning`."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from lightning.pytorch import LightningModule, Trainer


def lightning_name(trainer: Trainer, path: str) -> Any:
    """Return, say, `callbacks.ModelCheckpoint` of the Trainer's own package. The other's class is unrelated."""
    renamed = any(cls.__module__.startswith("pytorch_lightning.") for cls in type(trainer).__mro__)
    module, _, name = f"{'pytorch_lightning' if renamed else 'lightning.pytorch'}.{path}".rpartition(".")
    return getattr(import_module(module), name)


def before_batch_transfer(module: LightningModule, batch: Any) -> Any:
    """Call the datamodule's hook if it has one, else the module's."""
    return module._on_before_batch_transfer(batch, dataloader_idx=0)


def validation_loaders(trainer: Trainer) -> tuple[Any, bool]:
    """Return the validation loaders or None, and whether a step gets one batch of each at once."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    if not loop._data_source.is_defined():
        return None, False
    loaders: Any = loop._combined_loader  # made only when Lightning first validates
    loaders = loop._data_source.dataloader() if loaders is None else loaders
    return getattr(loaders, "iterables", loaders), getattr(loaders, "_mode", "sequential") != "sequential"


def last_saved(saver: Any) -> str:
    """Return the file that a `ModelCheckpoint` saved last. With `save_top_k=-1` it keeps no list of them."""
    return saver._last_checkpoint_saved


def forget_uploads(logger: Any, paths: Sequence[str]) -> bool:
    """Make a logger take checkpoints for new ones. Returns whether it had uploaded any of them."""
    uploaded = getattr(logger, "_logged_model_time", {})
    return any([uploaded.pop(path, None) is not None for path in paths])  # noqa: C419


def connect(trainer: Trainer, module: LightningModule, datamodule: Any) -> None:
    """Prepare a Trainer that is not running as far as `fit` would before it makes optimizers."""
    trainer.strategy.connect(module)
    module.trainer = trainer
    trainer._data_connector.attach_datamodule(module, datamodule or trainer.datamodule)  # type: ignore[attr-defined]
    trainer.strategy.setup_environment()
    if datamodule is not None:
        trainer._data_connector.prepare_data()
        datamodule.setup("fit")
    lightning_name(trainer, "trainer.call._call_configure_model")(trainer)
    trainer.precision_plugin.convert_module(module)
