"""Other people's trainers, unedited, on a wrapped model that overflows, against their fp32 runs."""

import functools
import math

import accelerate
import datasets
import lightning
import peft
import pytest
import pytorch_lightning
import tokenizers
import torch
import torch.nn.functional as F
import transformers
import trl
from accelerate.state import AcceleratorState
from torch import nn

from safetrain import guard_of, wrap
from tests.inference.models import Loud, inputs, relative_error
from tests.integrations.models import llama, t5
from tests.integrations.toy import batches, loader

pytestmark = pytest.mark.filterwarnings("ignore")

TOKENS = torch.randint(4, 50, (16, 10), generator=torch.Generator().manual_seed(0))
EXAMPLES = [{"input_ids": row, "labels": row.roll(1)} for row in TOKENS]
PAIRS = [{**each, "decoder_input_ids": each["labels"].roll(1)} for each in EXAMPLES]
QUIET = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "logging_steps": 1}


@pytest.fixture(autouse=True)
def _fresh_accelerator(monkeypatch):
    """accelerate keeps its precision in the process's state and in its environment."""
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def plain(model):
    return model


def logged(trainer, key="loss"):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def assert_guarded(model, dtype="fp16"):
    summary = guard_of(model).summary()
    assert summary["dtype"] == dtype and summary["half_fraction"] > 0.9, summary
    assert summary["dropped_steps"] == 0 and (summary["promoted"] or dtype == "bf16")
    assert not {"fp32_replay", "audit_skipped"} & {each.kind for each in guard_of(model).events}


# ---- transformers


def seq2seq(model, folder, resume=None, **options):
    AcceleratorState._reset_state(reset_partial_state=True)
    settings = {"max_steps": 4, "per_device_train_batch_size": 2, "learning_rate": 1e-3}
    settings |= {"gradient_accumulation_steps": 2, "save_steps": 2, "predict_with_generate": True}
    arguments = transformers.Seq2SeqTrainingArguments(folder, **QUIET, **settings, **options)
    trainer = transformers.Seq2SeqTrainer(model, arguments, train_dataset=PAIRS)
    trainer.train(resume)
    return trainer


@pytest.mark.parametrize(
    ("options", "mixed"),
    [
        ({}, {}),
        ({"label_smoothing_factor": 0.1}, {"fp16": True}),
        ({"gradient_checkpointing": True}, {"bf16": True}),
        (
            {
                "gradient_checkpointing": True,
                "gradient_checkpointing_kwargs": {"use_reentrant": True},
            },
            {},
        ),
    ],
)
def test_seq2seq_trainer_trains_and_generates_as_in_fp32(tmp_path, options, mixed):
    expected = seq2seq(t5(), tmp_path / "fp32", **options)
    wanted = expected.predict(PAIRS[:4], max_new_tokens=3)
    found = seq2seq(wrap(t5()), tmp_path / "wrapped", **options, **mixed)
    assert logged(found) == pytest.approx(logged(expected), rel=0.01)
    assert logged(found, "grad_norm") == pytest.approx(logged(expected, "grad_norm"), rel=0.05)
    assert_guarded(found.model, "bf16" if "bf16" in mixed else "fp16")
    predicted = found.predict(PAIRS[:4], max_new_tokens=3)
    assert (predicted.predictions == wanted.predictions).all()
    assert predicted.metrics["test_loss"] == pytest.approx(wanted.metrics["test_loss"], rel=0.01)


def test_trainer_logs_events_saves_a_plain_model_and_resumes_bit_for_bit(tmp_path):
    whole = seq2seq(wrap(t5()), tmp_path)
    assert "DenseReluDense.wo (linear) reached" in logged(whole, "safetrain")[0][0]
    resumed = seq2seq(wrap(t5()), tmp_path / "again", tmp_path / "checkpoint-2")
    assert guard_of(resumed.model).promoted == guard_of(whole.model).promoted
    assert "promoted" not in {event.kind for event in guard_of(resumed.model).events}
    whole.model.save_pretrained(tmp_path / "final")
    loaded = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path / "final")
    torch.testing.assert_close(loaded.state_dict(), resumed.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("wrapped_first", [False, True])
@pytest.mark.parametrize("base", [torch.float32, torch.float16])
def test_lora_is_wrapped_before_or_after(tmp_path, base, wrapped_first):
    def train(door, dtype):
        config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
        model = llama(layers=4).to(base).to(dtype)
        if wrapped_first:
            model = peft.get_peft_model(door(model), config)
        else:
            model = door(peft.get_peft_model(model, config))
        arguments = transformers.TrainingArguments(
            tmp_path, **QUIET, max_steps=3, learning_rate=1e-2, gradient_checkpointing=True
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=EXAMPLES)
        trainer.train()
        return trainer

    expected, found = train(plain, torch.float32), train(wrap, base)
    for key in ("loss", "grad_norm"):
        assert logged(found, key) == pytest.approx(logged(expected, key), rel=0.01)
    assert_guarded(found.model)
    assert found.model.get_input_embeddings().weight.dtype is base


# ---- TRL


@functools.cache
def tokenizer():
    words = ["<pad>", "<s>", "</s>", "<unk>", *map(str, range(4, 50))]
    table = tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, unk_token="<unk>")
    inner = tokenizers.Tokenizer(table)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def text(tokens):
    return "".join(f"{token} " for token in tokens.tolist())


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_trl_with_its_defaults_counts_everything_once(tmp_path, method, dtype):
    def train(door, **options):
        AcceleratorState._reset_state(reset_partial_state=True)
        rows = [
            {"prompt": text(r[:4]), "chosen": text(r[4:7]), "rejected": text(r[7:])} for r in TOKENS
        ]
        rows = rows if method == "DPO" else [{"text": text(row)} for row in TOKENS]
        extras = {"ref_model": door(llama(layers=4))} if method == "DPO" else {}
        arguments = getattr(trl, f"{method}Config")(
            tmp_path, **QUIET, max_steps=3, learning_rate=1e-3, **options
        )
        trainer = getattr(trl, f"{method}Trainer")(
            door(llama(layers=4)),
            args=arguments,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer(),
            **extras,
        )
        trainer.train()
        return trainer

    expected = train(plain, bf16=False)
    found = train(wrap if dtype == "bf16" else functools.partial(wrap, dtype="fp16"))
    assert logged(found) == pytest.approx(logged(expected), rel=0.01)
    assert logged(found, "grad_norm") == pytest.approx(logged(expected, "grad_norm"), rel=0.05)
    assert logged(found, "num_tokens") == logged(expected, "num_tokens") != []
    assert_guarded(found.model, dtype)


# ---- accelerate


def deep_loud():
    """``Loud``, with most of its arithmetic in a healthy layer."""
    model = Loud()
    model.last = nn.Sequential(nn.Linear(32, 512), nn.Tanh(), nn.Linear(512, 4))
    return model


def moved(model):
    now, before = (nn.utils.parameters_to_vector(m.last.parameters()) for m in (model, deep_loud()))
    return (now - before).detach()


@pytest.mark.parametrize("mixed", ["no", "fp16", "bf16"])
@pytest.mark.parametrize("wrapped_first", [False, True])
def test_accelerate_accumulates_and_clips_as_in_fp32(mixed, wrapped_first):
    def train(door, mixed):
        AcceleratorState._reset_state(reset_partial_state=True)
        accelerator = accelerate.Accelerator(
            cpu=True, mixed_precision=mixed, gradient_accumulation_steps=2
        )
        model = door(deep_loud()) if wrapped_first else deep_loud()
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        model, optimizer, data = accelerator.prepare(model, optimizer, loader(batches()))
        for x, y in data:
            with accelerator.accumulate(door(model)):
                accelerator.backward(F.mse_loss(model(x), y))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
        return model

    expected, found = train(plain, "no"), train(wrap, mixed)
    assert relative_error(moved(found), moved(expected)) < 0.02
    assert_guarded(found, "bf16" if mixed == "bf16" else "fp16")


# ---- Lightning


@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("package", [lightning, pytorch_lightning])
def test_lightning_loses_no_good_batch_and_saves_the_promotions(tmp_path, package, manual):
    class Task(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = deep_loud(), not manual

        def training_step(self, batch, index):
            loss = batch[2] * F.mse_loss(self.net(batch[0]), batch[1])
            if manual:
                self.manual_backward(loss)
                if index % 2:
                    self.optimizers().step()
                    self.optimizers().zero_grad()
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.02)

    def fit(task, last):
        quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        options = {"max_epochs": 1, "accumulate_grad_batches": 1 if manual else 2}
        runner = package.Trainer(accelerator="cpu", **dict.fromkeys(quiet, False), **options)
        runner.fit(task, loader([*((*each, 1.0) for each in batches(5)), last]))
        runner.save_checkpoint(tmp_path / "last.ckpt")
        return task

    y = batches(1)[0][1]
    expected, found = fit(Task(), (inputs(), y, 0.0)), fit(wrap(Task()), (inputs(math.nan), y, 1.0))
    assert relative_error(moved(found.net), moved(expected.net)) < 0.02
    summary = guard_of(found).summary()
    assert summary["half_fraction"] > 0.9 and summary["dropped_steps"] == 1
    later = wrap(Task())
    later.load_state_dict(torch.load(tmp_path / "last.ckpt", weights_only=True)["state_dict"])
    assert guard_of(later).promoted == summary["promoted"] == ["net.loud"]
