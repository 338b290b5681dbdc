"""torch's process-wide switches that let an fp32 kernel round its operands, to TF32 or bf16.

They are held for one kernel at a time: while they are, torch's older getters, such as
``torch.backends.cudnn.allow_tf32``, may raise.
"""

import threading

from safetrain.compat.lookup import function

_get = function("torch._C._get_fp32_precision_getter", "true fp32")
_set = function("torch._C._set_fp32_precision_setter", "true fp32")
_lock = threading.RLock()
_held: list[list[tuple[str, str, str]]] = []  # For each hold, what it has changed, as it was.

Switch = tuple[str, str]  # A back end, "cuda" or "mkldnn", and "matmul", "conv" or "rnn".


def may_round(switch: Switch) -> bool:
    return bool(_held) or _get(*switch) in ("tf32", "bf16")


def hold(switch: Switch) -> None:
    """Make these kernels true fp32 until ``release``."""
    with _lock:
        _held.append([])
        # From the top down: a level that inherits is never written, as it could not be put back.
        for level in (("generic", "all"), (switch[0], "all"), switch):
            if (before := _get(*level)) != "ieee":
                _held[0].append((*level, before))
                _set(*level, "ieee")


def release() -> None:
    """The last one puts the user's settings back."""
    with _lock:
        for setting in reversed(_held.pop() if _held else []):
            _set(*setting)


def release_all() -> None:
    """For the holds of a backward kernel that raised."""
    while _held:
        release()
