"""``preset=dreamer_official``, against the authors' figures and against its formulas."""

import numpy as np
import pytest
import torch

import safetrain
from safetrain.errors import ConfigError
from safetrain.optim import LaProp
from safetrain.recipes.world_model.agent import Agent
from safetrain.recipes.world_model.distributions import LinearTwoHot, symexp
from safetrain.recipes.world_model.experience import Experience, Player
from safetrain.recipes.world_model.official_networks import OfficialDesign
from safetrain.recipes.world_model.rssm import State
from safetrain.recipes.world_model.settings import ModelSettings
from safetrain.recipes.world_model.spaces import Spaces
from safetrain.recipes.world_model.trainer import DreamerTrainer
from tests.recipes.world_model.runs import rows, run
from tests.recipes.world_model.samples import TINY_AGENT, TINY_OFFICIAL, random_batch, tiny_agent

BOTH = Spaces(vector_size=3, image_channels=3, action_size=2, discrete=True)
OFFICIAL = {"design": "official", "blocks": 2, "image_size": 16}


def trainer_of(*overrides):
    return DreamerTrainer(safetrain.load_config("recipe=dreamer", *overrides))


@pytest.mark.parametrize(
    ("preset", "spaces", "counts"),
    [
        (
            "crafter",
            Spaces(0, 3, 17, discrete=True),
            [3_492_864, 95_495_168, 20_282_115, 10_749_183, 10_488_833, 12_606_481, 12_850_431],
        ),
        (
            "dmc_proprio",
            Spaces(24, 0, 6, discrete=False),
            [10_112, 364_416, 51_096, 57_663, 41_153, 50_316, 66_111],
        ),
    ],
)
def test_each_network_has_the_parameters_that_the_authors_code_prints(preset, spaces, counts):
    config = trainer_of(f"preset=dreamer_{preset}").config
    with torch.device("meta"):
        agent = Agent(spaces, config.model, config.loss, config.agent)
    model = agent.world_model
    parts = (model.encoder, model.rssm, model.decoder, model.reward, model.continuation)
    parts += (agent.actor, agent.critic.network)
    assert [sum(weight.numel() for weight in part.parameters()) for part in parts] == counts


@pytest.mark.parametrize(
    ("preset", "ratio"),
    {"atari": 32, "atari100k": 256, "crafter": 512, "dmc_vision": 256, "dmc_proprio": 1024}.items(),
)
def test_a_preset_replays_each_step_as_often_as_the_authors_do(preset, ratio):
    config = trainer_of(f"preset=dreamer_{preset}").config
    assert config.trainer.batch_size * config.replay.length / config.env.steps_per_update == ratio


def test_weights_start_as_a_truncated_normal_that_keeps_the_variance():
    torch.manual_seed(0)
    layer = OfficialDesign(ModelSettings(units=400)).mlp(400, 1)[0]
    assert layer.weight.std().item() == pytest.approx(1 / 20, rel=0.01)
    assert layer.weight.abs().max().item() == pytest.approx(2.274 / 20, rel=0.01)
    assert not layer.bias.any()


def test_the_grus_norm_spans_its_blocks():
    x = torch.randn(2, 3, 4) * torch.tensor([1.0, 10])[:, None, None]
    norm = OfficialDesign(ModelSettings(blocks=2)).block_norm(4)
    torch.testing.assert_close(norm(x), x / (x.square().mean((0, 2), keepdim=True) + 1e-4).sqrt())


@pytest.mark.parametrize("bins", [40, 255])
def test_a_linear_two_hot_keeps_the_mean_of_its_targets(bins):
    torch.manual_seed(0)
    targets = symexp(torch.rand(50, dtype=torch.float64) * 12 - 4)
    logits = torch.zeros(bins, dtype=torch.float64, requires_grad=True)
    LinearTwoHot(logits.expand(50, -1)).log_prob(targets).mean().backward()
    best = (logits.grad + 1 / bins).where(logits.grad + 1 / bins > 1e-12, 0)
    assert LinearTwoHot(best.log()).mean.item() == pytest.approx(targets.mean().item(), rel=1e-5)
    assert LinearTwoHot(torch.zeros(bins)).mean == 0


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e4])
def test_laprop_follows_its_formulas(size):
    generator = np.random.default_rng(0)
    expected = [generator.normal(size=(3, 4)), np.zeros(5)]
    weights = [torch.tensor(each, requires_grad=True) for each in expected]
    optimizer = LaProp(weights, lr=0.01, weight_decay=0.1)
    momenta, squares = [0, 0], [0, 0]
    for step in range(1, 8):
        for index, (weight, old) in enumerate(zip(weights, expected, strict=True)):
            gradient = size * generator.normal(size=old.shape) * generator.lognormal()
            weight.grad = torch.tensor(gradient)
            gradient *= min(1, 0.3 * max(1e-3, np.linalg.norm(old)) / np.linalg.norm(gradient))
            squares[index] = 0.999 * squares[index] + 0.001 * gradient**2
            unit = gradient / (np.sqrt(squares[index] / (1 - 0.999**step)) + 1e-20)
            momenta[index] = 0.9 * momenta[index] + 0.1 * unit
            old -= 0.01 * (momenta[index] / (1 - 0.9**step) + 0.1 * old * (old.ndim > 1))
        optimizer.step()
    torch.testing.assert_close(weights, [torch.tensor(each) for each in expected])


@pytest.mark.parametrize("seed", range(4))
def test_the_critics_replayed_returns_stop_at_each_episodes_end(seed):
    agent = tiny_agent(BOTH, {"discount": 0.9, "return_lambda": 0.6}, **OFFICIAL)
    torch.manual_seed(seed)
    torch.nn.init.normal_(agent.critic.network[-1].weight)
    features, (reward, imagined) = torch.randn(12, 16), torch.randn(2, 12)
    is_last = torch.rand(12) < 0.3
    is_terminal = is_last & (torch.rand(12) < 0.5)

    def replayed_return(time):
        after = time + 1
        if is_terminal[after]:
            return reward[after]
        if is_last[after] or after == 11:
            return reward[after] + 0.9 * imagined[after]
        return reward[after] + 0.9 * (0.4 * imagined[after] + 0.6 * replayed_return(after))

    values = {time: agent.critic.value(features[time]) for time in range(11) if not is_last[time]}
    expected = -sum(
        value.log_prob(replayed_return(time)) + value.log_prob(torch.tensor(0.0))
        for time, value in values.items()
    )
    steps = {"reward": reward, "is_first": is_last.roll(1), "is_terminal": is_terminal}
    torch.testing.assert_close(agent.replay_critic_loss(features, steps, imagined), expected / 11)


def test_the_replayed_critic_loss_trains_the_critic_and_the_world_model():
    agent = tiny_agent(BOTH, {"replay_critic": 0.3}, **OFFICIAL)
    agent(random_batch(BOTH, side=16))[1]["replay_critic_loss"].backward()
    trained = {name for name, weight in agent.named_parameters() if weight.grad is not None}
    assert {name.split(".")[0] for name in trained} == {"critic", "world_model"}


def test_a_predicted_discount_is_learnt_and_applied_once():
    agent = tiny_agent(BOTH, {"predict_discount": True, "discount": 0.8}, **OFFICIAL)
    output = agent.world_model.continuation[-1]
    output.weight.data.zero_()
    output.bias.data.fill_(torch.tensor(0.8).logit())
    batch = random_batch(BOTH, side=16) | {"is_terminal": torch.zeros(4, 3, dtype=torch.bool)}
    _, metrics = agent(batch)
    assert torch.autograd.grad(metrics["continuation_loss"], output.bias)[0].abs() < 1e-6
    # The critic starts uniform over 21 bins, and has two targets at each of three steps.
    weight = (0.8 + 0.8**2 + 0.8**3) / 3
    assert metrics["critic_loss"].item() == pytest.approx(weight * 2 * np.log(21), rel=1e-5)


def test_a_sequence_starts_from_the_state_of_the_step_before_it():
    trainer = trainer_of(*TINY_AGENT, *TINY_OFFICIAL, "env.id=Pendulum-v1", "env.prefill=20")
    agent = trainer.build_model()
    rssm, act, played = agent.world_model.rssm, agent.act, {}

    def noting(step, state, **options):
        for index in range(2 if state else 0):
            played[tuple(step["vector"][index].tolist())] = State(*(x[index] for x in state))
        return act(step, state, **options)

    agent.act = noting
    experience = Experience(Player(agent, trainer.config, 2), trainer.config, print)
    batch = next(iter(experience))
    assert batch["reward"].shape == (3, 4) and not batch["is_first"].any()
    before = State.stack([played[tuple(vector.tolist())] for vector in batch["vector"][0]])
    torch.testing.assert_close(rssm.unpack(batch["state"]), before, atol=5e-4, rtol=0)

    torch.manual_seed(0)
    states = agent(batch)[1]["state"]
    torch.manual_seed(0)
    expected, _ = agent.world_model.observe(batch, before)
    torch.testing.assert_close(rssm.unpack(states), expected, atol=2e-3, rtol=0)

    # The first batch is each stream's first two stretches of four steps.
    experience.keep_states(states)
    (stored,) = experience.replay.state_dict()["parts"]
    np.testing.assert_allclose(stored["state"][1:4], states[:, :2], atol=5e-4)
    np.testing.assert_allclose(stored["state"][5:8], states[:, 2:], atol=5e-4)


def test_the_fp16_gradient_is_the_fp32_one():
    def gradient(dtype):
        agent = tiny_agent(BOTH, {"replay_critic": 0.3, "predict_discount": True}, **OFFICIAL)
        batch = random_batch(BOTH, side=16)
        precision = safetrain.MixedPrecision(agent, dtype=dtype, audit_every=0)
        precision.backward(lambda: agent(batch))
        assert not precision.promoted
        return torch.cat([weight.grad.flatten() for weight in agent.world_model.parameters()])

    half, full = gradient("fp16"), gradient("fp32")
    assert 0 < (half - full).norm() < 0.03 * full.norm()


@pytest.mark.slow
def test_the_official_agent_learns_in_fp16(tmp_path):
    task = ("env.id=Lamp-v0", "env.prefill=200", "agent.horizon=1", "env.eval_explores=false")
    sizes = ("model.units=16", "model.recurrent=16", "trainer.batch_size=64", "replay.length=2")
    rates = ("optimizer.lr=0.04", "agent.actor_lr=0.02", "optimizer.betas=[0.7,0.99]")
    rest = ("agent.discount=0.5", "agent.entropy=0.05", "agent.slow_critic_rate=1")
    rest += ("loss.reward=10", "scheduler.warmup_steps=5", "trainer.max_steps=60")
    summary = run(tmp_path / "run", *TINY_AGENT, *TINY_OFFICIAL, *task, *sizes, *rates, *rest)
    assert summary["metrics"]["eval_return"] == 14  # The best; chance is 2.8.
    assert rows(tmp_path / "run", "train")[-1]["imagined_return"] > 0.8
    assert summary["precision"]["dropped_steps"] == 0


def test_another_optimizer_class_takes_the_place_of_laprop_only_when_that_is_off():
    own = (*TINY_AGENT, *TINY_OFFICIAL, "optimizer._target_=torch.optim.RMSprop")
    with pytest.raises(ConfigError, match=r"agent\.laprop.*false, to train with torch"):
        trainer_of(*own)
    trainer = trainer_of(*own, "agent.laprop=false")
    trainer.model = trainer.build_model()
    assert [type(each) for each in trainer.build_optimizers().values()] == [torch.optim.RMSprop] * 3
