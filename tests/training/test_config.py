"""From overrides and YAML files to a Trainer's validated config."""

import enum
import random
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pytest

import safetrain
from safetrain import load_config
from safetrain.errors import ConfigError
from safetrain.training.config.classes import import_class
from safetrain.training.config.conversion import default_keys, to_data
from safetrain.training.config.files import Catalogue, read_text
from safetrain.training.config.overrides import sweep
from tests.training import toy
from tests.training.toy import Toy


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


@dataclass(frozen=True)
class Data:
    folder: Path | None = None
    size: tuple[int, int] = (1, 2)
    mode: Literal["crop", "pad"] = "crop"
    colour: Colour = Colour.RED
    names: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class RichConfig(safetrain.Config):
    model: str = "small"
    data: Data = field(default_factory=lambda: Data(mode="pad"))


class Rich(safetrain.Trainer):
    config: "RichConfig"


def config_of(*overrides, cls=Rich, **options):
    return cls(load_config(*overrides, **options)).config


def test_overrides_are_converted_to_the_annotated_types(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = config_of(
        "model=large",
        "data.folder=my photos (é)",
        "data.size=[3,4]",
        "data.colour=blue",
        "data.names=007",
        "+data.options.gravity=1e1",
        "trainer.max_steps=1e3",
        "precision=BFloat16",
        "precision.adam_eps=1e-4",
        "precision.fp32_modules=[tail.*,LayerNorm]",
        "precision.loss_scale.init=128",
        "optimizer=sgd",
        "scheduler=cosine",
    )
    folder = tmp_path / "my photos (é)"
    assert config.data == Data(folder, (3, 4), "pad", Colour.BLUE, ["007"], {"gravity": 10.0})
    assert config.precision == safetrain.Policy(
        "bf16", ("tail.*", "LayerNorm"), adam_eps=1e-4, loss_scale={"init": 128}
    )
    assert (config.model, config.optimizer.name, config.scheduler.name) == (
        "large",
        "sgd",
        "cosine",
    )
    assert repr(config.trainer.max_steps) == "1000"
    assert Rich(config).config == Rich(to_data(config)).config == config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "trainer.max_stepz=1",
            "trainer.max_stepz is not a setting; did you mean trainer.max_steps?",
        ),
        ("max_steps=1", "did you mean trainer.max_steps?"),
        ("+precision.typo=1", "precision.typo is not a setting"),
        ("dta.mode=pad", "did you mean data.mode?"),
        ("trainer.max_steps=2.5", "trainer.max_steps is 2.5; it must be a whole number or null"),
        ("trainer.max_steps=0", "trainer.max_steps is 0; it must be above 0"),
        ("trainer.compile=maybe", "it must be true or false"),
        ("trainer=3", "trainer is 3; it must be a section"),
        ("trainer.device=gpu", "use auto, cpu, cuda or cuda:N"),
        ("trainer.device=cuda:99", "asks for cuda:99"),
        ("optimizer.lr=nan", "optimizer.lr is nan"),
        ("optimizer=lion", "it must be one of adam, adamw, sgd"),
        ("precision.adam_eps=-1e-4", "precision.adam_eps is -0.0001"),
        ("precision=fp8", "one of fp16, bf16, fp32"),
        ("precision=fp16,bf16", "add -m"),
        ("data.size=[1]", "a list of 2, each a whole number"),
        ("data.size=[1,", "close the brackets"),
        ("recipe=esdr", "there is no recipe 'esdr'; did you mean edsr?"),
        ("recipe=absent.yaml", "cannot read absent.yaml"),
        ("resume=absent", "resume=absent does not exist"),
        ("seed=${absent}", "'absent' not found"),
        ("seed", "key=value"),
    ],
)
def test_a_wrong_setting_gets_one_line_that_names_it(override, message):
    with pytest.raises(ConfigError, match=re.escape(message)) as caught:
        config_of(override)
    assert "\n" not in str(caught.value)


CLEAN = """\
# Réglages.
precision:
  dtype: bf16
  adam_eps: 0.0001
trainer:
  compile: true
width: 16
"""
AS_PEOPLE_WRITE = {
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "BOM before the header": ("# @package _global_\n" + CLEAN).encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "pasted from a web page": CLEAN.replace(" ", "\N{NO-BREAK SPACE}").encode(),
    "exponent": CLEAN.replace("0.0001", "1e-4").encode(),
    "quoted": CLEAN.replace("0.0001", "'1E-4'").replace("true", '"Yes"').encode(),
    "spelling": CLEAN.replace("bf16", "torch.BFloat16").encode(),
    "short forms": b"precision: BF16\nprecision.adam_eps: 1e-4\ntrainer.compile: on\nwidth: 16.0",
}


@pytest.mark.parametrize("variant", AS_PEOPLE_WRITE)
def test_a_file_as_people_write_it_gives_the_clean_result(tmp_path, variant):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/mine.yaml").write_bytes(AS_PEOPLE_WRITE[variant])
    config = config_of("recipe=mine", cls=Toy, config_dir=tmp_path)
    assert config.precision == safetrain.Policy("bf16", adam_eps=1e-4)
    assert (config.trainer.compile, config.width) == (True, 16)


def test_text_comes_back_as_it_was_in_each_encoding(tmp_path):
    generator, path = random.Random(0), tmp_path / "mine.yaml"
    words = [
        "é",
        "Jürgen",
        "ñ",
        "“x”",
        "€5",
        "…",
        "±1",
        "µm",
        "20°",
        "§",
        "ß",
        "œuvre",
        "¿qué?",
        "©",
    ]
    for _ in range(60):
        text = "".join(f"# {generator.choice(words)}\n" for _ in range(generator.randint(1, 4)))
        text += "seed: 1\n" * generator.choice([0, 1, 30, 600])
        big_endian = b"\xfe\xff" + text.encode("utf-16-be")
        for content in (*map(text.encode, ["utf-8", "utf-8-sig", "utf-16", "cp1252"]), big_endian):
            path.write_bytes(content)
            assert read_text(path) == text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\ntrainer:\n\tmax_steps: 1\n", "mine.yaml, line 3 is not valid YAML"),
        ("seed: 1\nseed: 2\n", "mine.yaml, line 2 is not valid YAML: found duplicate key seed"),
        ("- seed\n", "mine.yaml holds a list"),
        ("seed=1\n", "mine.yaml"),
        ("optimizer:\n  lr: 0,001\n", "optimizer.lr is '0,001'; it must be a number"),
        ("output_dir: 001\n", "output_dir is 1; it must be a path (in quotes, if it looks like"),
        ("defaults: [absent]\n", "recipe/absent"),
    ],
)
def test_a_broken_file_is_named(tmp_path, text, message):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/mine.yaml").write_text(text)
    with pytest.raises(ConfigError, match=re.escape(message)):
        config_of("recipe=mine", cls=Toy, config_dir=tmp_path)


def test_the_command_line_beats_a_preset_which_beats_the_recipe(tmp_path):
    files = {
        "recipe/mine": "defaults: [/data: wide, _self_]\nseed: 1\nmodel: a\nprecision: fp32",
        "preset/long": "defaults: [override /data: tall]\nseed: 2\nmodel: b",
        "data/wide": "size: [9, 1]",
        "data/tall": "size: [1, 9]",
        "trainer/brief": "max_steps: 3",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.yaml").write_text(text)
    chosen = ("recipe=mine", "preset=long", "seed=3", "precision=bf16", "trainer=brief")
    config = config_of(*chosen, config_dir=tmp_path)
    assert (config.seed, config.model, config.data.size) == (3, "b", (1, 9))
    assert (config.precision.dtype, config.trainer.max_steps) == ("bf16", 3)
    assert config_of(*chosen, "data=wide", config_dir=tmp_path).data.size == (9, 1)
    with pytest.raises(ConfigError, match="there is no data 'wdie'; did you mean wide"):
        config_of("recipe=mine", "data=wdie", config_dir=tmp_path)


def test_a_recipe_named_like_a_built_in_is_refused(tmp_path):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/edsr.yaml").write_text("seed: 1")
    with pytest.raises(ConfigError, match="has the same name as"):
        load_config("recipe=edsr", config_dir=tmp_path)


@pytest.mark.parametrize("recipe", Catalogue().options("recipe"))
def test_every_built_in_recipe_has_a_valid_config(recipe):
    settings = load_config(f"recipe={recipe}")
    trainer = import_class("trainer_class", settings.trainer_class, safetrain.Trainer)(settings)
    assert (trainer.config.recipe, trainer.config.precision.dtype) == (recipe, "fp16")


def test_the_manual_lists_every_common_key():
    manual = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    keys = (key.removeprefix("precision.") for key in default_keys(safetrain.Config))
    assert [key for key in keys if f"`{key}`" not in manual] == []


def test_a_folder_named_by_its_date_is_not_read_as_a_number():
    config = safetrain.load_config("output_dir=20240105_1200", "trainer.max_steps=10_000")
    assert (config.output_dir, config.trainer.max_steps) == ("20240105_1200", 10_000)


@pytest.mark.parametrize("name", ["1e-4", "001", "1.10", "10_000", "+1", "2024", "True", "nan"])
def test_a_path_or_text_stays_as_it_was_typed(name):
    keys = ("output_dir", "weights", "data.folder", "model", "data.names")
    config = config_of(*(f"{key}={name}" for key in keys), "data.options.rate=1e-4")
    assert config.output_dir == config.weights == config.data.folder == Path.cwd() / name
    assert (config.model, config.data.names) == (name, [name])
    assert config.data.options == {"rate": 1e-4}


def test_a_sweep_keeps_each_path_as_it_was_typed():
    jobs = sweep(["data.folder=1e-4,001, 1.10"])
    assert [config_of(*job).data.folder.name for job in jobs] == ["1e-4", "001", "1.10"]


def test_a_run_named_like_a_number_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toy.fit(Toy, "1e-4", "trainer.max_steps=1")
    toy.resume(Toy, "1e-4", "trainer.max_steps=2")
    assert toy.summary(tmp_path / "1e-4")["steps"] == 2


def test_a_path_set_after_loading_beats_the_one_typed():
    settings = load_config("data.folder=1e-4")
    settings.data.folder = "later"
    assert Rich(settings).config.data.folder.name == "later"
