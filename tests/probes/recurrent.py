"""cuDNN's RNNs."""

import contextlib
import queue
from unittest import mock

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.probes.probe import WITH_BF16
from tests.probes.training import Gained, Setup


class Recurrent(nn.Module):
    def __init__(self, kind, *, packed=False, flattens=False, **options):
        super().__init__()
        self.rnn = kind(32, 64, 2, batch_first=True, **options)
        self.packed, self.flattens = packed, flattens

    def forward(self, x):
        if self.flattens:
            self.rnn.flatten_parameters()
        if not self.packed:
            return self.rnn(x)[0]
        lengths = torch.arange(len(x)) % x.shape[1] + 1
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0]


@contextlib.contextmanager
def _like_cudnns_dropout():
    """On a CPU, a GRU's dropout gets a stream of its own, which any set_rng_state reseeds."""
    stream = queue.SimpleQueue()  # It holds the state where no snapshot can rewind it.
    set_state, forward = torch.set_rng_state, nn.GRU.forward

    def forgetting(state):
        if not stream.empty():
            stream.get()
        set_state(state)

    def drawing(self, *args):
        if stream.empty():
            stream.put(torch.Generator().manual_seed(int(torch.randint(2**31, ()))).get_state())
        outer = torch.get_rng_state()
        set_state(stream.get())
        result = forward(self, *args)
        stream.put(torch.get_rng_state())
        set_state(outer)
        return result

    with (
        mock.patch.object(torch, "set_rng_state", forgetting),
        mock.patch.object(nn.GRU, "forward", drawing),
    ):
        yield


def rnn_dropout_replay(probe):
    """set_rng_state does not rewind cuDNN's dropout, so a replay in backward has other masks."""
    data = probe.regression((64, 12, 32), (64, 12, 64), gains=(3, 0.02))
    with probe.native_kernels(), contextlib.nullcontext() if probe.cuda else _like_cudnns_dropout():
        for kind in (nn.LSTM, nn.GRU) if probe.cuda else (nn.GRU,):
            setup = Setup(
                lambda: Gained(Recurrent(kind, dropout=0.5), 64), data, policy={"audit_every": 0}
            )
            probe.compare(kind.__name__, setup)


def rnn_dropout_audit(probe):
    """A healthy model must pass its audits without an event."""
    for kind in (nn.LSTM, nn.GRU):
        setup = Setup(
            lambda: Gained(Recurrent(kind, dropout=0.5, packed=True), 64),
            probe.regression((64, 12, 32), (64, 12, 64)),
            steps=16 if probe.cuda else 4,
            overflow_at=None,
        )
        probe.compare(kind.__name__, setup)


def rnn_packed(probe):
    """The flat 16-bit weight buffer, in cuDNN's layouts. A warning that amp lacks is a fault."""
    cases = {
        "bidirectional LSTM": (nn.LSTM, 128, {"packed": True, "bidirectional": True}),
        "GRU, flatten_parameters": (nn.GRU, 64, {"flattens": True}),
        "LSTM, projected, no bias": (nn.LSTM, 20, {"proj_size": 20, "bias": False}),
    }
    for label, (kind, width, options) in cases.items():
        data = probe.regression((16, 8, 32), (16, 8, width))
        probe.compare(label, Setup(lambda: Recurrent(kind, **options), data), doors=WITH_BF16)


PROBES = (rnn_dropout_replay, rnn_dropout_audit, rnn_packed)
