"""A training step's part in `max_epochs`: it refuses to break the cap, and records how often it repeated its data."""

from marin import Context
from marin.basics.stored import write_stored
from marin.data.mixing.epochs import Epochs, Reading
from marin.data.mixing.mixture import EPOCHS
from marin.train.config import TrainConfig, trained_legs
from marin.train.records.history import read_history


def require_within_cap(config: TrainConfig) -> None:
    _epochs(config, config.stop_step).require_within_cap()


def record_epochs(config: TrainConfig, ctx: Context) -> None:
    step = read_history(ctx.output, metrics=False).diverged_at or config.stop_step
    epochs = _epochs(config, step)
    accounts = list(epochs.accounts())
    write_stored(ctx.output / EPOCHS, {"phases": accounts})
    for warning in epochs.warnings(accounts[-1]):
        ctx.warn(warning)


def _epochs(config: TrainConfig, step: int) -> Epochs:
    """The epochs of the run's first `step` updates.

    The cap applies only to this step's, since earlier ones are done.
    """
    extended = any(leg.extends for leg in config.legs)
    readings = []
    for leg, end in trained_legs(config.legs, step):
        capped = end > config.start_step and not extended
        readings.append(Reading(leg.mixture, leg.sequence, end - leg.step, leg.batch, leg.context, capped))
    return Epochs(readings, config.data_share)
