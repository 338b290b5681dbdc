import pytest
import torch
from torch.distributions import OneHotCategoricalStraightThrough, kl_divergence

import safetrain
from safetrain.recipes.world_model.actor_critic import ReturnRange, lambda_returns
from safetrain.recipes.world_model.agent import Agent
from safetrain.recipes.world_model.distributions import OneHot, TwoHot, one_hot, symexp, symlog
from safetrain.recipes.world_model.rssm import BlockLinear
from safetrain.recipes.world_model.scaling import ImageScale, VectorScale
from safetrain.recipes.world_model.settings import AgentSettings, LossSettings, ModelSettings
from safetrain.recipes.world_model.spaces import Spaces
from tests.recipes.world_model.samples import random_batch, tiny_agent

VECTOR = Spaces(vector_size=3, image_channels=0, action_size=2, discrete=True)
BOTH = Spaces(vector_size=3, image_channels=3, action_size=2, discrete=False)


def test_a_two_hot_target_is_a_distribution_whose_mean_is_the_target():
    torch.manual_seed(0)
    targets = torch.cat([symexp(torch.rand(200) * 39 - 19.5), torch.tensor([0.0, 4.85e8])])
    logits = torch.zeros(len(targets), 255, requires_grad=True)
    TwoHot(logits).log_prob(targets).sum().backward()
    two_hot = (logits.grad + 1 / 255).clamp(min=0)

    assert (two_hot > 1e-6).sum(-1).max() == 2
    recovered = TwoHot((two_hot + 1e-30).log()).mean
    torch.testing.assert_close(symlog(recovered), symlog(targets), atol=1e-3, rtol=0)


def test_a_target_beyond_the_bins_counts_as_the_last_bin():
    logits = torch.randn(2, 41)
    log_prob = TwoHot(logits).log_prob(torch.tensor([-1e30, 1e30]))
    torch.testing.assert_close(log_prob, logits.log_softmax(-1)[[0, 1], [0, -1]])


def test_latents_keep_a_uniform_floor_and_pass_gradients_straight_through():
    logits = torch.tensor([[100.0, 0, 0, 0], [0.5, 0, -1, 0]], requires_grad=True)
    latents, weights = one_hot(logits), torch.arange(4.0)
    assert latents.probs.min().item() == pytest.approx(0.01 / 4)
    (through_sample,) = torch.autograd.grad((latents.rsample() @ weights).sum(), logits)
    (through_mean,) = torch.autograd.grad(0.99 * (logits.softmax(-1) @ weights).sum(), logits)
    torch.testing.assert_close(through_sample, through_mean)


@pytest.mark.parametrize("shape", [(2,), (5, 3), (4, 6, 64)])
def test_latents_are_torchs_distribution_draw_for_draw(shape):
    torch.manual_seed(0)
    logits = torch.randn(2, *shape).mul(4).requires_grad_()
    results = []
    for build, divergence in (
        (OneHot, OneHot.divergence),
        (OneHotCategoricalStraightThrough, kl_divergence),
    ):
        first, second = (build(each.softmax(-1) * 0.99 + 0.01 / shape[-1]) for each in logits)
        torch.manual_seed(1)
        sample = first.rsample()
        terms = [first.log_prob(sample), first.entropy(), divergence(first, second), sample[..., 0]]
        gradient = torch.autograd.grad(sum(terms).sum(), logits)
        results.append([sample, second.sample(), first.mode, *terms, *gradient])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("explore", [True, False])
@pytest.mark.parametrize("spaces", [VECTOR, BOTH])
def test_a_nan_in_the_actor_comes_out_in_its_action_and_its_loss(spaces, explore):
    agent, batch = tiny_agent(spaces), random_batch(spaces)
    agent.actor.network[0].weight.data[0, 0] = torch.nan
    action, _ = agent.act({key: rows[0] for key, rows in batch.items()}, None, explore=explore)
    assert action.isnan().all()
    assert agent(batch)[0].isnan()


@pytest.mark.parametrize("mix", [0.0, 0.6, 1.0])
def test_lambda_returns_are_the_weighted_mean_of_n_step_returns(mix):
    torch.manual_seed(0)
    rewards, discounts, values = torch.rand(3, 5)

    def n_step(start, stop):
        total = values[stop - 1]
        for time in reversed(range(start, stop)):
            total = rewards[time] + discounts[time] * total
        return total

    expected = [
        sum(
            (1 - mix) * mix ** (stop - start - 1) * n_step(start, stop)
            for stop in range(start + 1, 5)
        )
        + mix ** (4 - start) * n_step(start, 5)
        for start in range(5)
    ]
    torch.testing.assert_close(
        lambda_returns(rewards, discounts, values, mix), torch.stack(expected)
    )


def test_the_return_range_follows_percentiles_and_never_amplifies():
    scale = ReturnRange()
    assert scale(torch.linspace(0, 0.1, 101)) == 1
    for _ in range(600):
        value = scale(torch.linspace(0, 100, 101))
    assert value.item() == pytest.approx(90, rel=0.01)


def test_vector_scale_standardises_tiny_huge_and_constant_entries():
    torch.manual_seed(0)
    scale = VectorScale(3)
    batches = torch.randn(50, 16, 8, 3) * torch.tensor([0.05, 1e6, 0]) + torch.tensor([3, -1e7, 5])
    for batch in batches:
        scale.update(batch)
    standard = symexp(scale(batches)).flatten(0, -2)
    torch.testing.assert_close(standard.std(0), torch.tensor([1.0, 1, 0]), atol=0.03, rtol=0)
    torch.testing.assert_close(scale.inverse(scale(batches)), batches)


def test_image_scale_removes_the_mean_image():
    scale, batches = ImageScale(8, 8, 3), torch.randint(256, (5, 4, 2, 8, 8, 3)).byte()
    for batch in batches:
        scale.update(batch)
    pixels = batches / 255
    torch.testing.assert_close(scale(batches), pixels - pixels.mean((0, 1, 2)))
    assert torch.equal(scale.inverse(scale(batches)).round().byte(), batches)


def test_a_block_linear_is_a_block_diagonal_matrix():
    layer, x = BlockLinear(3, 4, 5), torch.randn(3, 2, 4)
    dense = x.transpose(0, 1).flatten(1) @ torch.block_diag(*layer.weight)
    torch.testing.assert_close(layer(x).transpose(0, 1).flatten(1), dense)


@pytest.mark.parametrize("blocks", [1, 2])
def test_is_first_makes_the_model_forget_all_before_it(blocks):
    model = tiny_agent(BOTH, blocks=blocks).world_model
    batch, other = random_batch(BOTH), random_batch(BOTH)
    other = {key: torch.cat([other[key][:2], value[2:]]) for key, value in batch.items()}

    def last_logits(steps, *, reset):
        steps["is_first"][2] = reset
        torch.manual_seed(0)
        return model.observe(steps)[1][-1]

    assert torch.equal(last_logits(batch, reset=True), last_logits(other, reset=True))
    assert not torch.equal(last_logits(batch, reset=False), last_logits(other, reset=False))


def test_an_open_loop_prediction_sees_later_actions_and_no_later_observation():
    model = tiny_agent(VECTOR).world_model
    batch, other = random_batch(VECTOR), random_batch(VECTOR)

    def predicted(changed=None):
        later = {changed: torch.cat([batch[changed][:2], other[changed][2:]])} if changed else {}
        torch.manual_seed(0)
        return model.open_loop(batch | later, context=2)["vector"]

    assert torch.equal(predicted(), predicted("vector"))
    assert not torch.equal(predicted(), predicted("action"))


@pytest.mark.parametrize(
    ("term", "part"),
    [("actor_loss", "actor"), ("critic_loss", "critic"), ("vector_loss", "world_model")],
)
def test_each_loss_trains_only_its_own_part(term, part):
    agent = tiny_agent(BOTH)
    agent(random_batch(BOTH))[1][term].backward()
    trained = {name for name, weight in agent.named_parameters() if weight.grad is not None}
    assert {name.split(".")[0] for name in trained} == {part}


@pytest.mark.parametrize(("spaces", "blocks"), [(VECTOR, 1), (BOTH, 2)])
def test_the_fp16_gradient_is_the_fp32_one(spaces, blocks):
    def gradients(dtype):
        agent = tiny_agent(spaces, blocks=blocks)
        for output in (agent.world_model.reward[-1], agent.critic.network[-1]):
            torch.nn.init.normal_(output.weight, std=0.1)  # Zero would leave the actor no signal.
        batch = random_batch(spaces)
        precision = safetrain.MixedPrecision(agent, dtype=dtype, audit_every=0)
        precision.backward(lambda: agent(batch))
        assert not precision.promoted
        return [
            torch.cat([weight.grad.flatten() for weight in part.parameters()])
            for part in (agent.world_model, agent.actor, agent.critic.network)
        ]

    for half, full in zip(gradients("fp16"), gradients("fp32"), strict=True):
        assert 0 < (half - full).norm() < 0.02 * full.norm()


@pytest.mark.parametrize(
    ("name", "millions"), [(f"size{n}m", n) for n in (1, 12, 25, 50, 100, 200)]
)
def test_published_sizes_have_about_the_parameters_of_their_names(name, millions):
    sizes = ModelSettings(**safetrain.load_config("recipe=dreamer", f"model={name}")["model"])
    with torch.device("meta"):
        agent = Agent(Spaces(24, 0, 6, False), sizes, LossSettings(), AgentSettings())
    count = sum(weight.numel() for weight in agent.parameters() if weight.requires_grad)
    assert 0.6 * millions < count / 1e6 <= millions
