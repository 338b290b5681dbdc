"""The step benchmarks run, and their meters read what can be worked out by hand."""

import importlib
from pathlib import Path

import pytest
import torch
from torch import nn

from safetrain import emulation


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts" / "benchmarks")
    return importlib.import_module


@pytest.fixture
def two_layers(script):
    """Builds a contender whose two layers each read 256 by 16 activations."""

    def build(name):
        networks, layers = script("networks"), nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 1))
        model = networks.Supervised(layers, lambda output, _: output.mean())
        workload = networks.Workload(model, (torch.randn(256, 16), torch.zeros(1)))
        contender = script("contenders").CONTENDERS[name](workload, False)
        contender.step()
        return contender

    with emulation.forced(native=False):
        yield build


@pytest.mark.parametrize(
    ("name", "width", "reads"), [("fp32", 4, 0), ("safetrain", 2, 1), ("amp-fp16", 2, 1)]
)
def test_saved_bytes_and_host_reads(script, two_layers, name, width, reads):
    contender, meters = two_layers(name), script("meters")
    assert meters.saved_activations(contender) == 2 * 256 * 16 * width
    assert meters.host_reads(contender) == reads


def test_peak_memory_holds_the_hidden_activations_and_their_gradient(script, two_layers):
    assert 2 < script("meters").peak_memory(two_layers("fp32")) / (256 * 16 * 4) < 3


def test_traffic_is_what_each_operator_reads_and_writes(script, two_layers):
    elements = (16 + 256 * 16 + 16 * 16 + 256 * 16) + (1 + 256 * 16 + 16 + 256)
    assert script("traffic").bytes_moved(two_layers("safetrain"))["addmm"] == 2 * elements


@pytest.mark.parametrize("name", ["edsr", "transformer", "resnet", "rssm"])
def test_a_workload_compiles_as_one_graph(script, name):
    workload = script("workloads").build(name, "tiny")
    losses = []
    for model in (workload.model, torch.compile(workload.model, fullgraph=True, backend="eager")):
        torch.manual_seed(0)
        losses.append(model(*workload.batch))
    torch.testing.assert_close(*losses)


def test_torchs_header_gives_cudas_rules(script):
    rules = script("traffic").CudaAmp(script("workloads").build("edsr", "tiny")).rules
    x = torch.ones(2, dtype=torch.float16)
    with rules:
        assert [y.dtype.itemsize for y in (x.exp(), x.softmax(0), x.relu())] == [4, 4, 2]


@pytest.mark.parametrize(
    ("name", "options", "rows"),
    [
        ("speed", "--contenders safetrain wrap amp-bf16 --measures time saved reads", 16),
        ("stand_ins", "--models resnet --figures host bytes depth modules", 4),
    ],
)
def test_a_short_run_prints_its_table(script, capsys, name, options, rows):
    script(name).main(f"--size tiny --modes eager --rounds 1 {options}".split())
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    assert len(lines[2:]) == rows and all(" ms)" in line or "MiB" in line for line in lines[2:])


@pytest.mark.slow
def test_the_simulated_counts_of_torch_amp_are_what_its_design_implies(script, capsys):
    script("stand_ins").main(["--models", "transformer", "--figures", "counts"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]
    amp = {row[1]: int(row[-1].split()[1].replace(",", "")) for row in rows}
    assert amp["waits in a step"] == amp["waits in an evaluation call"] == 0
    # A weight, two moments and a gradient in fp32, and the 16-bit weight that backward needs.
    assert 18 <= amp["peak bytes, accumulating"] / (12 * 256 * 256) < 19
