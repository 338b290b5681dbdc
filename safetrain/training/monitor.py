"""Which metric ``trainer.monitor`` means, and whether lower or higher is better."""

import itertools
import logging
import re
from collections.abc import Iterable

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
_NEGATED = re.compile(r"(?<![a-z])(neg|negative|minus|inv|inverse)(?![a-z])")


def find_metric(wanted: str, names: Iterable[str]) -> str | None:
    """The one of ``names`` that is ``wanted``, in any case, or else the first set's of it."""
    spellings = {name: name.lower() for name in names}
    exact = (name for name, lower in spellings.items() if lower == wanted.lower())
    of_a_set = (name for name, lower in spellings.items() if lower.endswith(f"/{wanted.lower()}"))
    return next(itertools.chain(exact, of_a_set), None)


def direction(metric: str, mode: str) -> tuple[str, bool]:
    """``min`` or ``max`` under ``trainer.monitor_mode``, and whether that is a guess."""
    if mode != "auto":
        return mode, False
    # A set's name says nothing of its metric, but ``loss/total`` has only its first part to go by.
    for name in reversed(metric.lower().split("/")):
        lower, higher = bool(_LOWER_IS_BETTER.search(name)), bool(_HIGHER_IS_BETTER.search(name))
        if lower or higher:
            return "min" if lower else "max", lower == higher or bool(_NEGATED.search(name))
    return "max", True


def announce(settings: TrainerConfig) -> None:
    """Say what chooses the best checkpoint, with a warning if its direction is a guess."""
    metric = settings.monitor or "loss"
    mode, is_guess = direction(metric, settings.monitor_mode)
    rule = f"the best checkpoint has the {'lowest' if mode == 'min' else 'highest'} {metric}"
    if is_guess:
        logger.warning(f"{rule}, which is a guess; set trainer.monitor_mode=min or max")
    else:
        logger.info(rule if settings.required_metric else f"{rule}, if evaluation gives one")
