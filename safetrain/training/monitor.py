"""Which metric ``trainer.monitor`` means, and whether lower or higher is better."""

import itertools
import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from safetrain.errors import ConfigError
from safetrain.training.config.schema import TrainerConfig

logger = logging.getLogger("safetrain")

# Each pattern has the words that may be part of a longer one, and then those that stand alone.
_LOWER_IS_BETTER = re.compile(
    r"loss|error|perplexity|divergence|distance|"
    r"(?<![a-z])(err|r?mse|mae|mape|l1|l2|nll|ppl|bpd|bpc|kld?|wer|cer|ece|brier|"
    r"fid|kid|fvd|lpips|dists|niqe|brisque)(?![a-z])"
)
_HIGHER_IS_BETTER = re.compile(
    r"accuracy|return|reward|success|psnr|ssim|precision|recall|"
    r"(?<![a-z])(acc|f1|auc|auroc|m?ap|m?iou|dice|bleu|rouge|r2|mrr|ndcg)(?![a-z])"
)
# Words that can turn the sense round, as in ``accuracy_drop`` and ``error_free``.
_MODIFIERS = re.compile(
    r"(?<![a-z])(neg|negative|minus|inv|inverse|no|non|not|free|lossless|drop|gap|gain|decrease|"
    r"reduction|improvement|delta|diff|difference|std|var|variance)(?![a-z])"
)


def find_metric(wanted: str, names: Iterable[str]) -> str | None:
    """The one of ``names`` that is ``wanted``, in any case, or else the first set's of it."""
    spellings = {name: name.lower() for name in names}
    exact = (name for name, lower in spellings.items() if lower == wanted.lower())
    of_a_set = (name for name, lower in spellings.items() if lower.endswith(f"/{wanted.lower()}"))
    return next(itertools.chain(exact, of_a_set), None)


def direction(metric: str, mode: str) -> str | None:
    """``min`` or ``max`` under ``trainer.monitor_mode``; None if the metric's name does not say."""
    if mode != "auto":
        return mode
    # A set's name says nothing of its metric, but ``loss/total`` has only its first part to go by.
    for name in reversed(metric.lower().split("/")):
        lower, higher = bool(_LOWER_IS_BETTER.search(name)), bool(_HIGHER_IS_BETTER.search(name))
        if _MODIFIERS.search(name) or (lower and higher):
            return None
        if lower or higher:
            return "min" if lower else "max"
    return None


def require_direction(settings: TrainerConfig) -> None:
    """Refuse to guess: the wrong end of a metric would get the best checkpoint deleted."""
    if direction(settings.monitor or "loss", settings.monitor_mode) is None:
        raise ConfigError(
            f"trainer.monitor is {settings.monitor}, and that name does not say whether lower or "
            "higher is better; set trainer.monitor_mode=min or trainer.monitor_mode=max"
        )


def keep_saved_direction(settings: TrainerConfig, progress: Mapping[str, Any]) -> None:
    """A run that was saved with a guessed direction goes on in it, and says so."""
    metric, saved = settings.monitor or "loss", progress["monitor"]
    if direction(metric, settings.monitor_mode) or not (saved and find_metric(metric, [saved])):
        return
    guess: Literal["min", "max"] = "min" if _LOWER_IS_BETTER.search(metric.lower()) else "max"
    settings.monitor_mode = progress.get("monitor_mode") or guess
    logger.warning(
        f"the run was saved with trainer.monitor_mode={settings.monitor_mode} for {metric}, which "
        "was a guess; if it is wrong, resume with the other of min and max"
    )


def announce(settings: TrainerConfig) -> None:
    """Say what chooses the best checkpoint."""
    metric = settings.monitor or "loss"
    end = "lowest" if direction(metric, settings.monitor_mode) == "min" else "highest"
    rule = f"the best checkpoint has the {end} {metric}"
    logger.info(rule if settings.required_metric else f"{rule}, if evaluation gives one")
