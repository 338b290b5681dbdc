"""``python -m safetrain.run`` on scripts that know nothing of safetrain."""

import json
import textwrap

import pytest

from tests.launching import TORCHRUN, python

RUN = "-m", "safetrain.run"
FP16 = *RUN, "--dtype", "fp16"
# Each function is a torch.amp loop with a well-known failure. It returns its first and last loss.
AMP_SCRIPT = """
    import json, sys, warnings
    import torch
    import torch.nn.functional as F
    from torch import nn
    from torch.amp import GradScaler, autocast

    AMP = sys.argv[1] == "amp"

    def train(model, loss, optimizers):
        scaler, losses = GradScaler("cpu", enabled=AMP), []
        for _ in range(30):
            model.zero_grad()
            with autocast("cpu", torch.float16, enabled=AMP):
                losses.append(loss())
            scaler.scale(losses[-1]).backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
        return losses[0].item(), losses[-1].item()

    def no_inf_checks():
        model, idle, x = nn.Linear(4, 1), nn.Linear(4, 1), torch.randn(16, 4)
        optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, idle)]
        return train(model, lambda: F.mse_loss(model(x), x[:, :1]), optimizers)

    def simplex():
        class Prior(nn.Linear):
            def forward(self, x):
                probs = 0.99 * super().forward(x).softmax(-1) + 0.01 / 32
                return torch.distributions.OneHotCategorical(probs)

        model, x, y = Prior(4, 32), torch.randn(64, 4), F.one_hot(torch.arange(64) % 4, 32)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        return train(model, lambda: -model(x).log_prob(y).mean(), [optimizer])

    def pooling():
        class Pool(nn.Module):
            def forward(self, x):
                return x.flatten(2).sum(2) / x[0, 0].numel() / 100

        model = nn.Sequential(nn.Conv2d(1, 4, 1), Pool(), nn.Linear(4, 1))
        x, optimizer = 200 * torch.rand(4, 1, 64, 64), torch.optim.SGD(model.parameters(), 0.02)
        return train(model, lambda: (model(x) - 1).square().mean(), [optimizer])

    def gram_matrix_in_the_script():
        model, x = nn.Linear(4, 4), 300 * torch.randn(64, 4)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        stored = torch.eye(4).half() if AMP else torch.eye(4)
        gram = lambda: model(x).T @ model(x) @ stored
        return train(model, lambda: gram().abs().mean().log(), [optimizer])

    def head_kept_in_fp32():
        model, x = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1)), torch.randn(16, 4)
        nn.init.constant_(model[1].bias, 1000)

        def loss():
            features = model[0](x)
            with autocast("cpu", enabled=False):
                output = model[1](features.float())
            assert not torch.equal(output, output.half().float())
            return F.mse_loss(output, 1000 + x[:, :1])

        return train(model, loss, [torch.optim.SGD(model.parameters(), 0.05)])

    def adam_in_half():
        model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)), torch.randn(16, 4)
        model, x = (model.half(), x.half()) if AMP else (model, x)
        optimizer, losses = torch.optim.Adam(model.parameters(), 0.02), []
        for _ in range(30):
            optimizer.zero_grad()
            losses.append(F.mse_loss(model(x), x[:, :1]))
            losses[-1].backward()
            optimizer.step()
        return losses[0].item(), losses[-1].item()

    def cuda_spelling():
        warnings.simplefilter("ignore")
        scaler = torch.cuda.amp.GradScaler(1024.0, enabled=AMP)
        assert isinstance(scaler, torch.cuda.amp.GradScaler)
        model, x, losses = nn.Linear(4, 1), torch.randn(16, 4), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(30):
            optimizer.zero_grad()
            with torch.cuda.amp.autocast(enabled=AMP):
                losses.append(F.mse_loss(model(x), x[:, :1]))
            scaler.scale(losses[-1]).backward()
            scaler.step(optimizer)
            scaler.update()
        return losses[0].item(), losses[-1].item()

    results = {}
    cases = no_inf_checks, simplex, pooling, gram_matrix_in_the_script, adam_in_half, cuda_spelling
    for case in (*cases, head_kept_in_fp32):
        torch.manual_seed(0)
        try:
            results[case.__name__] = case()
        except (AssertionError, ValueError):
            results[case.__name__] = [float("nan")] * 2
    print(json.dumps(results))
"""
FP32_SCRIPT = """
    import io, json, os, sys
    import torch
    from torch import nn
    import neighbour

    class Data(torch.utils.data.Dataset):
        transform = nn.Linear(4, 4).requires_grad_(False)

        def __len__(self):
            return 32

        def __getitem__(self, index):
            x = torch.full((4,), index / 7)
            plain = nn.functional.linear(x, *self.transform.parameters())
            assert torch.equal(self.transform(x), plain)
            return 1e6 * self.transform(x)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 1))
    seen = set()
    hook = model[2].register_forward_hook(lambda m, args, output: seen.add(str(output.dtype)))
    parallel = model
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        parallel = nn.parallel.DistributedDataParallel(model)
    if "--compile" in sys.argv:
        parallel = torch.compile(model, backend="aot_eager")
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    torch.multiprocessing.set_start_method("fork")  # From Python 3.14, workers would run this file.
    for workers in (0, 1):
        for x in torch.utils.data.DataLoader(Data(), 8, num_workers=workers):
            seen.clear()
            optimizer.zero_grad()
            (loss := (parallel(x) - 1).square().mean()).backward()
            optimizer.step()
    hook.remove()
    torch.save(model, file := io.BytesIO())
    assert b"safetrain" not in file.getvalue() and sys.modules["__main__"].model is model
    print(json.dumps([__name__, sys.argv, sys.path[0], sorted(seen), loss.item()]), flush=True)
    sys.exit(3 * ("--fail" in sys.argv))
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "code").mkdir()
    for name, text in {"amp": AMP_SCRIPT, "train": FP32_SCRIPT, "neighbour": ""}.items():
        text = textwrap.dedent(text).replace("class Data(", "torch.manual_seed(1)\nclass Data(")
        (tmp_path / "code" / f"{name}.py").write_text(text)
    return tmp_path


@pytest.mark.slow
def test_torch_amp_scripts_train_as_in_fp32(folder):
    expected, broken, found = (
        json.loads(python(*launch, "code/amp.py", mode, cwd=folder).stdout)
        for launch, mode in (((), "fp32"), ((), "amp"), (RUN, "amp"))
    )
    failures = [name for name, (_, last) in broken.items() if not last < 1e3]
    assert failures == [
        name for name in expected if name not in ("cuda_spelling", "head_kept_in_fp32")
    ]
    for name, (first, last) in expected.items():
        assert abs(found[name][1] - last) < 0.02 * (first - last), name


def test_a_script_sees_what_it_would_and_keeps_its_exit_status(folder):
    arguments = "code/train.py", "--dtype", "x", "-m", "--fail"
    plain, run = (python(*each, *arguments, cwd=folder, status=3) for each in ((), FP16))
    *expected, _, loss = json.loads(plain.stdout)
    *found, dtypes, found_loss = json.loads(run.stdout)
    assert found == expected and "torch.float16" in dtypes
    assert found_loss == pytest.approx(loss, rel=0.02)
    assert "promoted to fp32: 0;" in run.stderr.splitlines()[-2]
    assert run.stderr.endswith("add --fp32-modules 0\n")
    assert "model (Sequential): step 1: 0 (linear) " in run.stderr


@pytest.mark.slow
def test_a_compiled_module_runs_with_options(folder):
    options = "--dtype=bf16", "--fp32-modules", "0,nothing", "--audit_every", "0"
    run = python(*RUN, *options, "-m", "train", "--compile", cwd=folder / "code")
    name, argv, _, dtypes, _ = json.loads(run.stdout)
    assert (name, argv[1:], dtypes) == ("__main__", ["--compile"], ["torch.bfloat16"])
    assert "'nothing', which matched no module" in run.stderr


@pytest.mark.slow
def test_each_rank_of_torchrun_is_wrapped(folder):
    run = python(*TORCHRUN, *FP16, "code/train.py", cwd=folder)
    assert run.stderr.count("promoted to fp32: 0;") == 2


def test_a_traceback_is_the_scripts_own(folder):
    (folder / "bug.py").write_text("def train():\n    1 / 0\n\ntrain()\n")
    plain, run = (python(*each, "bug.py", cwd=folder, status=1).stderr for each in ((), RUN))
    assert run.startswith(plain) and "nothing was wrapped" in run
