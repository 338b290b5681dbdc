"""Finding what would stop the first evaluation, before the run has trained its way there."""

import contextlib
import logging
from collections.abc import Iterator

import torch

from safetrain.errors import ConfigError
from safetrain.guard.state.reach import Reach
from safetrain.guard.state.snapshot import Snapshot
from safetrain.runtime import random_streams
from safetrain.training import metrics
from safetrain.training.monitor import find_metric
from safetrain.training.session import evaluation_mode
from safetrain.training.training_session import TrainingSession

logger = logging.getLogger("safetrain")


def require_evaluable(session: TrainingSession) -> None:
    """Open the evaluation data, and refuse hooks that could not score it or give the monitor."""
    has_data, hooks = bool(session.eval_sets), session.own_hooks
    name, monitor = type(session.trainer).__name__, session.config.trainer.required_metric
    if has_data and hooks == {"training_step"}:
        remedy = "define eval_step(), evaluate() or compute_loss()"
        raise ConfigError(f"{name} has eval_data() but nothing that scores it; {remedy}")
    if monitor is not None and not has_data and "evaluate" not in hooks:
        key = "monitor" if session.config.trainer.monitor else "patience"
        value = getattr(session.config.trainer, key)
        remedy = f"define eval_data() or evaluate(), or set trainer.{key}=null"
        raise ConfigError(f"trainer.{key} is {value}, but {name} has no evaluation; {remedy}")


def foresee_metrics(session: TrainingSession, monitor: str) -> list[str] | None:
    """The names that ``eval_step`` gives, up to the first batch that has ``monitor``.

    None if only a real evaluation can tell. Every rank must call this.
    """
    if "evaluate" in session.own_hooks:  # Its cost and its side effects are unknown.
        return None
    names = None
    with _without_trace(session):
        try:
            names = session.strategy.with_parameters(lambda: _names_until(session, monitor))
        except Exception:  # It may need the precision policy, or a model that has learnt something.
            logger.debug("eval_step failed in its trial", exc_info=True)
    shares = session.ranks.all_gather(names)
    if None in shares:
        return None
    return list(dict.fromkeys(name for share in shares for name in share or ()))


def _names_until(session: TrainingSession, monitor: str) -> list[str]:
    found: dict[str, None] = {}
    for prefix, data in session.eval_sets.items():
        # Outside autocast(), where an overflow would promote a module and so change the training.
        with torch.no_grad(), contextlib.closing(data.batches()) as batches:
            for batch, _ in batches:
                names = metrics.scalars(session.trainer.eval_step(batch), "eval_step")
                found.update(dict.fromkeys(prefix + name for name in names))
                if find_metric(monitor, found):
                    return list(found)
    return list(found)


@contextlib.contextmanager
def _without_trace(session: TrainingSession) -> Iterator[None]:
    trainer = session.trainer
    snapshot = Snapshot(Reach([trainer.model]), trainer.device)
    with random_streams.set_aside(trainer.device), session.journal.discarding():
        with evaluation_mode(trainer.model):
            yield
        snapshot.restore()
