"""The examples of docs/integrations.md run as written. test_trainers.py compares with fp32."""

import re
from pathlib import Path

import datasets
import lightning
import pytest
import torch
import transformers

import safetrain
from tests.integrations import test_trainers as trainers
from tests.integrations.models import llama, t5
from tests.integrations.test_trainers import _fresh_accelerator  # noqa: F401
from tests.integrations.toy import Task, batches, loader

pytestmark = pytest.mark.filterwarnings("ignore")

PAGE = (Path(__file__).parents[2] / "docs/integrations.md").read_text()
EXAMPLES = [
    pytest.param(code, id=f"{section.splitlines()[0]}-{index}")
    for section in re.split(r"^#+ ", PAGE, flags=re.MULTILINE)
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", section, re.DOTALL))
]


def given(code):
    """What an example takes for granted, and the network that it is to train."""
    names = {"safetrain": safetrain, "torch": torch, "lightning": lightning, "device": "cpu"}
    names |= {"Trainer": transformers.Trainer, "TrainingArguments": transformers.TrainingArguments}
    names |= {"loader": loader(batches()), "criterion": torch.nn.MSELoss()}
    if "pairs" in code:
        return names | {"t5": (net := t5()), "pairs": trainers.PAIRS[:4]}, net
    if "train_dataset" in code:
        texts = datasets.Dataset.from_list([{"text": trainers.text(r)} for r in trainers.TOKENS])
        names |= {"dataset": trainers.EXAMPLES, "texts": texts, "tokenizer": trainers.tokenizer()}
        return names | {"model": (net := llama(layers=4))}, net
    if "module" in code:
        return names | {"module": (net := Task())}, net
    net = trainers.deep_loud()
    return names | {"model": net, "optimizer": torch.optim.SGD(net.parameters(), 0.05)}, net


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_repairs_the_overflow_and_trains(code, tmp_path, monkeypatch):
    if "import timm" in code:
        pytest.importorskip("timm")
    monkeypatch.chdir(tmp_path)
    names, net = given(code)
    before = {parameter: parameter.detach().clone() for parameter in net.parameters()}
    exec(code, names)
    guard = names["plugin"].mixed if "plugin" in names else safetrain.guard_of(net)
    summary = guard.summary()
    assert summary["promoted"] and summary["half_fraction"] > 0 and not summary["dropped_steps"]
    trained = [parameter for parameter in net.parameters() if parameter.requires_grad]
    assert all(parameter.isfinite().all() for parameter in trained)
    # LoRA's new parameters have no earlier value, but half of them start at zero.
    assert all((each != before.get(each, 0)).any() for each in trained[-2:])
