"""The errors that safetrain raises on purpose. Each message names the cause and the remedy."""


class SafetrainError(Exception):
    """Base of every safetrain error. The command line prints these without a traceback."""


class ConfigError(SafetrainError, ValueError):
    """A setting or an input file is wrong."""


class PrecisionError(SafetrainError, FloatingPointError):
    """A value left the 16-bit range under ``on_overflow=raise``."""


class DivergenceError(SafetrainError, FloatingPointError):
    """``max_bad_steps`` batches in a row were dropped."""


class RunFolderError(SafetrainError):
    """A run folder or a checkpoint is in use, damaged, too new, or cannot be written."""


class Interrupted(SafetrainError):
    """A signal stopped the run, after its state was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number
