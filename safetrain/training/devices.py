"""Which device a run computes on."""

import os

import torch

from safetrain.errors import ConfigError


def choose_device(name: str) -> torch.device:
    """The device for ``trainer.device``; under torchrun, each local rank takes its own GPU."""
    try:
        automatic = "cuda" if torch.cuda.is_available() else "cpu"
        device = torch.device(automatic if name == "auto" else name.lower())
    except RuntimeError:
        raise ConfigError(f"trainer.device is {name!r}; use auto, cpu, cuda or cuda:N") from None
    if device.type == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator == torch.device(device.type) else 0
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if index >= count:
        raise ConfigError(
            f"trainer.device asks for {device.type}:{index}, and PyTorch sees {count} such "
            "devices; choose one that exists, or trainer.device=cpu"
        )
    torch.accelerator.set_device_index(index)
    return torch.device(device.type, index)
