"""The decoders' graphs, the plain encoders and the warp, each against an answer known another way."""

import dataclasses

import pytest
import torch

from crl.parameters.architecture import ENCODERS, Architecture
from crl.parameters.contacts import ContactSpartan, has_rare_events
from crl.parameters.decoders import FORBIDDEN, REQUIRED
from crl.parameters.encoder import Posterior
from crl.parameters.scaling import Scaling
from crl.parameters.warp import Warp
from crl.systems import SYSTEMS, simulate

from .test_parts import SIZES, as_lists, random_steps


def scrambled(module, std=0.15):
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=std)
    return module.eval()


def graph_and_jacobian(decoder):
    steps, params = random_steps(40), torch.randn(40, 2, 1)
    sources = [x.requires_grad_() for x in (steps.states, params, steps.inputs[:, : decoder.sizes.inputs])]
    prediction = decoder(sources[0], sources[2], params[..., 0], graph=True)
    rows = [
        torch.autograd.grad(token.sum(), sources, retain_graph=True, materialize_grads=True)
        for token in prediction.mean.unbind(1)
    ]
    return prediction.graph, torch.stack([torch.cat([g.any(2) for g in row], 1) for row in rows], 1)


@pytest.mark.parametrize(
    ("kind", "bias"), [("additive", 0), ("spartan", -0.05), ("vcd", -0.3), ("mlp", 0), ("contacts", 0)]
)
def test_a_decoders_graph_is_the_pattern_of_its_jacobian(kind, bias):
    sizes = SIZES._replace(inputs=int(kind != "contacts"))
    decoder = scrambled(Architecture("mlp", kind, "kept").build(sizes).decoder)
    decoder.gate_bias.fill_(bias)
    if kind == "contacts":
        decoder.ownership.data = torch.tensor([1.0, -1, -1, 1, -1, -1])
        for network in (decoder.pair, decoder.alone):
            network[-1].bias.data[0] = 1.5  # So that about half of the objects touch.
    graph, jacobian = graph_and_jacobian(decoder)
    assert graph.all() == (kind == "mlp")
    assert graph[..., 3:5].any()
    assert torch.equal(graph, jacobian)


@pytest.mark.parametrize("kind", ["additive", "vcd"])
@pytest.mark.parametrize("bias", [-50, 0, torch.inf])
def test_rules_hold_whatever_the_gates_say(kind, bias):
    decoder = scrambled(Architecture("mlp", kind).build(SIZES).decoder)
    decoder.gate_bias.fill_(bias)
    decoder.rules = rules = torch.randint(-1, 2, (3, 6), dtype=torch.int8).fill_diagonal_(0)
    graph, jacobian = graph_and_jacobian(decoder)
    assert graph[:, rules == REQUIRED].all()
    assert not graph[:, rules == FORBIDDEN].any()
    assert torch.equal(graph, jacobian)


def test_contacts_are_mutual_and_follow_the_parameters():
    decoder = ContactSpartan(SIZES._replace(inputs=0)).eval()
    scrambled(decoder.properties, 1), decoder.gate_bias.fill_(3)
    states, inputs = torch.randn(500, 3, 4), torch.zeros(500, 0, 2)
    small, large = (
        decoder(states, inputs, torch.full((500, 2), x), True).graph[..., :3] for x in (-3.0, 3.0)
    )
    assert torch.equal(small, small.mT)
    assert not torch.equal(small, large)


@pytest.mark.parametrize("system", SYSTEMS)
def test_only_bounce_has_rare_events(system):
    run = simulate(system, 30, n_steps=20)
    lists = as_lists(run.states, run.inputs)
    steps = Scaling.fit(*lists, run.lag).transitions(*lists, torch.arange(30).numpy())
    assert has_rare_events(steps) == (system == "bounce")


@pytest.mark.parametrize("kind", ["mlp", "cnn"])
def test_a_plain_encoder_reads_each_recording_alone_and_ignores_padding(kind):
    encoder, steps = scrambled(ENCODERS[kind](SIZES)), random_steps(2, 7, 4)
    whole = encoder.infer(steps).mean
    torch.testing.assert_close(encoder.infer(steps.select(torch.tensor([1]))).mean, whole[1:2])
    padded = steps.rows(torch.tensor([0, 1, 0, 1, 0]), torch.tensor([5]))
    padded = dataclasses.replace(padded, present=torch.arange(5) < 2)
    torch.testing.assert_close(encoder.posterior(padded).mean, whole[:1])


@pytest.mark.parametrize("kind", ["mlp", "cnn"])
def test_standardising_leaves_the_decoder_its_values(kind):
    encoder, steps = scrambled(ENCODERS[kind](SIZES), 0.5), random_steps(*[3] * 20)
    raw = encoder.infer(steps).mean
    encoder.standardise(steps)
    found = encoder.infer(steps).mean
    torch.testing.assert_close(
        torch.std_mean(found, 0, correction=0), (torch.ones(2), torch.zeros(2)), atol=1e-3, rtol=0
    )
    torch.testing.assert_close(encoder.for_decoder(found), raw)


def test_a_linear_warp_carries_a_covariance_exactly():
    warp, root, used = Warp(3), torch.randn(5, 3, 3), torch.ones(3, dtype=torch.bool)
    matrix = torch.nn.init.normal_(warp.linear.weight)
    before = Posterior(torch.randn(5, 3), root @ root.mT + torch.eye(3))
    expected = Posterior(before.mean @ matrix.T, matrix @ before.covariance @ matrix.T)
    torch.testing.assert_close(warp.posterior(before, used), expected, atol=1e-4, rtol=1e-4)


def test_a_warp_keeps_unused_parameters_at_their_prior():
    warp, used, params = scrambled(Warp(3)), torch.tensor([True, True, False]), torch.randn(50, 3)
    warp.standardise(params, used)
    mean, covariance = warp.posterior(Posterior(params, torch.eye(3).expand(50, 3, 3)), used)
    assert mean.std(0, correction=0).tolist() == pytest.approx([1, 1, 0], abs=1e-4)
    assert (covariance[:, 2] == torch.tensor([0, 0, 1])).all()
