"""What a checkpoint holds, taken from a training session and put back into one."""

import dataclasses
import itertools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from safetrain import plain_state
from safetrain.errors import ConfigError
from safetrain.runtime import random_streams
from safetrain.runtime.tensors import tensors_in, to_host
from safetrain.training import run_folder
from safetrain.training.checkpoints import compatibility, encoding, shards, weights
from safetrain.training.hooks import Hooks
from safetrain.training.optimizers import parameters_of
from safetrain.training.progress import Progress
from safetrain.training.training_session import TrainingSession

logger = logging.getLogger("safetrain")


def save(session: TrainingSession) -> None:
    """Write the checkpoint of the present step. Every rank must call this."""
    # With an average, the checkpoint's weights are those that were evaluated.
    with session.updates.average.applied() as trained:
        entries = session.trainer.model.state_dict()
        # Whole weights get a file of their own, which any program, or weights=FILE, can load.
        whole = entries if session.strategy.mesh is None else {}
        shared = _shared_parts(session, {} if whole else entries)
        shared["updates"]["trained_weights"] = trained
        shared["updates"]["average_counts"] = session.updates.average.update_counts()
        session.store.save(session.trainer.step, whole, shared, _own_part(session))


def _shared_parts(session: TrainingSession, model_entries: dict[str, Any]) -> dict[str, Any]:
    """The state that all ranks have in common, by file name."""
    trainer = session.trainer
    return {
        "model": {"entries": model_entries, "promoted": list(trainer.precision.promoted)},
        "updates": {**session.updates.state_dict(), "parameters": _outside_the_model(trainer)},
        "run": {
            "step": trainer.step,
            "total_steps": trainer.total_steps,
            "pace": session.data.pace(),
            **compatibility.saved_settings(trainer.config),
            "precision": trainer.precision.state_dict(),
            "progress": dataclasses.asdict(session.progress),
            "journal": session.journal.state_dict(),
        },
    }


def require_saveable(session: TrainingSession) -> None:
    """Find state that a checkpoint cannot hold now, and not hours into the run."""
    parts = _shared_parts(session, session.trainer.model.state_dict()) | _own_part(session)
    plain_state.encode(parts, "state", tensor=lambda *_: None)
    find_non_finite(session)  # It raises for a kind of tensor that it cannot look into.


def _own_part(session: TrainingSession) -> dict[str, Any]:
    """The state that is this rank's alone."""
    return {
        "random": random_streams.capture(session.trainer.device),
        "position": session.data.position,
        "train_data": session.data.own_state(),
        "extra_state": session.trainer.extra_state(),
    }


def find_non_finite(session: TrainingSession) -> str | None:
    """The name of a weight, buffer or optimizer moment that is not fit to be saved, on any rank."""
    trainer = session.trainer
    trained = [
        *trainer.model.named_parameters(),
        *((f"parameters.{n}", p) for n, p in enumerate(_outside_the_model(trainer))),
        *(
            (f"optimizers.{name}.{n}", moment)
            for name, optimizer in trainer.optimizers.items()
            for n, moment in enumerate(tensors_in(list(optimizer.state.values())))
        ),
    ]
    flags = {name: ~_values(tensor).isfinite().all() for name, tensor in trained}
    # An infinite buffer is legitimate: an attention mask, or a running minimum not yet begun.
    flags |= {name: _values(buffer).isnan().any() for name, buffer in trainer.model.named_buffers()}
    found = next(itertools.compress(flags, to_host(list(flags.values()))), None)
    return next(filter(None, session.ranks.all_gather(found)), None)


def _values(tensor: torch.Tensor) -> torch.Tensor:
    held = shards.local(tensor.detach())
    if hasattr(held, "__tensor_flatten__"):  # An 8-bit optimizer's moment: codes and their scales.
        parts = (_values(getattr(held, name)) for name in held.__tensor_flatten__()[0])
        return torch.stack([part.float().abs().max() for part in parts if part.numel()])
    return held if held.layout is torch.strided else held.to_sparse_coo().coalesce().values()


def _outside_the_model(trainer: Hooks) -> list[torch.Tensor]:
    """Trained parameters that ``model.state_dict()`` lacks, such as a learnt temperature."""
    inside = set(trainer.model.parameters())
    return [p for p in parameters_of(trainer.optimizers.values()) if p not in inside]


def read_run(checkpoint: Path, trainer: Hooks) -> dict[str, Any]:
    """A checkpoint's small part, which says whether this config can resume it."""
    run = encoding.read(checkpoint / "run.pt")
    compatibility.require_compatible(run, trainer.config, trainer.resumable_keys)
    return run


def load_model(checkpoint: Path, model: nn.Module, mesh: DeviceMesh | None = None) -> list[str]:
    """Load a checkpoint's weights, and return the places that the run had promoted to fp32."""
    part, file = _read_part(checkpoint, "model", mesh), checkpoint / run_folder.WEIGHTS
    tensors = weights.read(file) if file.exists() else {}
    weights.load(model, {**tensors, **part["entries"]}, checkpoint)
    return part["promoted"]


def _read_part(checkpoint: Path, name: str, mesh: DeviceMesh | None) -> dict[str, Any]:
    """A part that may have shards: whole, or sharded anew on ``mesh``."""
    return shards.fill(encoding.read(checkpoint / f"{name}.pt"), checkpoint, mesh)


def restore(session: TrainingSession, checkpoint: Path, run: Mapping[str, Any]) -> None:
    """Put a freshly built session into the state of ``checkpoint``."""
    trainer, mesh = session.trainer, session.strategy.mesh
    if (trainer.total_steps or run["step"]) < run["step"]:
        raise ConfigError(
            f"trainer.max_steps and trainer.max_epochs allow {trainer.total_steps} steps, and the "
            f"run is at step {run['step']}; a resume cannot go back"
        )
    load_model(checkpoint, trainer.model, mesh)
    updates = _read_part(checkpoint, "updates", mesh)
    trained, counts = (updates.get(key, {}) for key in ("trained_weights", "average_counts"))
    session.updates.average.resume(trained, counts)
    for parameter, saved in zip(_outside_the_model(trainer), updates["parameters"], strict=True):
        parameter.detach().copy_(saved)
    session.updates.load_state_dict(updates, same_length=run["total_steps"] == trainer.total_steps)
    trainer.precision.load_state_dict(run["precision"])
    trainer.step = run["step"]
    session.progress = Progress(**run["progress"])
    session.progress.follow(session.config.trainer)
    session.journal.load_state_dict(run["journal"])
    # In version 1, the position in the data may be in the run's part alone.
    ranks = encoding.read(checkpoint / "ranks.pt")
    _restore_own(session, [{"position": run.get("position"), **own} for own in ranks])


def _restore_own(session: TrainingSession, saved: list[dict[str, Any]]) -> None:
    trainer, ranks = session.trainer, session.ranks
    if len(saved) != ranks.size:
        logger.warning(
            f"the run had {len(saved)} ranks and now has {ranks.size}; trainer.batch_size is per "
            "rank, so change it or trainer.accumulate to keep the size of an update"
        )
    own = saved[ranks.rank % len(saved)]
    if ("cuda" in own["random"]) != (trainer.device.type == "cuda"):
        logger.warning(
            f"the run was saved on another kind of device than {trainer.device}, so its random "
            "numbers and rounding differ from here on; trainer.device chooses the device"
        )
    session.data.position = own["position"]
    session.data.load_own_state(own["train_data"])
    trainer.load_extra_state(own["extra_state"])
    if ranks.rank < len(saved):
        random_streams.restore(own["random"], trainer.device)
