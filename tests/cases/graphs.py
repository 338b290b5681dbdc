"""What CUDA graphs do. These test torch and the simulated device, not safetrain.

An H200 with torch 2.11 showed all of these behaviours. On a real GPU, each needs a process.
"""

import copy

import torch
from torch import nn

CASES = {}


def case(function):
    CASES[function.__name__] = function


def captured(body):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = body()
    return graph, result


def warmed_up(body):
    """Libraries set themselves up at their first call, which a capture does not allow."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        body()
    torch.cuda.current_stream().wait_stream(stream)


def is_refused(body):
    try:
        captured(body)
    except RuntimeError:
        return True
    return False


@case
def a_capture_runs_nothing():
    count = torch.zeros(2, device="cuda")
    graph, _ = captured(lambda: count.add_(1))
    assert count[0] == 0
    graph.replay()
    graph.replay()
    assert count[0] == 2


@case
def a_replay_overwrites_its_outputs_and_moves_no_version():
    x = torch.ones(2, device="cuda")
    graph, y = captured(lambda: x.mul_(2) + 1)
    graph.replay()
    kept, versions = y.detach(), (x._version, y._version)
    graph.replay()
    assert kept[0] == 5 and versions == (x._version, y._version)


@case
def python_runs_once_and_its_numbers_are_frozen():
    x, weight, calls = torch.ones(2, device="cuda"), torch.tensor(2.0), []
    graph, y = captured(lambda: calls.append(1) or x * weight * len(calls))
    weight.fill_(7)
    calls.append(1)
    graph.replay()
    assert y[0] == 2 and len(calls) == 2


@case
def a_replaced_tensor_is_not_seen():
    weight = nn.Parameter(torch.ones(2, device="cuda"))
    graph, y = captured(lambda: weight.detach() * 3)
    old, weight.data = weight.data, torch.zeros(2, device="cuda")  # Freed, it would be any memory.
    graph.replay()
    assert y[0] == 3 * old[0]


@case
def a_replay_draws_what_eager_code_would():
    x = torch.ones(4096, device="cuda")

    def body():
        return nn.functional.dropout(x) + torch.empty_like(x).exponential_()

    torch.manual_seed(0)
    expected = [body() for _ in range(3)]
    torch.manual_seed(0)
    graph, y = captured(body)
    state = torch.cuda.get_rng_state()
    for each in expected[:2]:
        graph.replay()
        assert torch.equal(y, each)
    assert torch.equal(body(), expected[2])
    torch.cuda.set_rng_state(state)
    graph.replay()
    assert torch.equal(y, expected[0])


@case
def forward_and_backward_follow_the_weights():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1)).cuda()
    x = torch.randn(16, 8, device="cuda")

    def gradients(net):
        with torch.autocast("cuda", torch.float16, cache_enabled=False):
            loss = net(x).float().square().mean()
        return torch.autograd.grad(loss, list(net.parameters()))

    warmed_up(lambda: gradients(model))
    twin = copy.deepcopy(model)
    graph, found = captured(lambda: gradients(model))
    for _ in range(2):
        x.normal_()
        for net in (model, twin):
            net[3].weight.data.mul_(2)
        graph.replay()
        torch.testing.assert_close(found, gradients(twin))
        torch.testing.assert_close(model.state_dict(), twin.state_dict())


@case
def a_wait_can_be_found_beforehand():
    x, found = torch.ones(2, device="cuda"), 0
    torch.cuda.set_sync_debug_mode("error")
    for wait in (lambda: x.sum().item(), lambda: x[x > 0], lambda: torch.ones(2).cuda()):
        try:
            wait()
        except RuntimeError:
            found += 1
    torch.cuda.set_sync_debug_mode("default")
    assert found == 3 and x.sum() == 2


@case
def a_copy_from_the_host_is_refused():
    assert is_refused(lambda: torch.tensor([1.0, 2.0]).cuda())


@case
def a_shape_from_data_is_refused():
    x = torch.ones(2, device="cuda")
    assert is_refused(lambda: x[x > 0])


@case
def a_failed_capture_breaks_random_numbers():
    """So look for waits beforehand. This case spoils the process, and has to come last."""
    x = torch.ones(2, device="cuda")
    assert is_refused(lambda: x.sum().item())
    try:
        torch.rand_like(x)
    except RuntimeError as error:
        assert "outside graph capture" in str(error)
    else:
        raise AssertionError("the generator still works")
