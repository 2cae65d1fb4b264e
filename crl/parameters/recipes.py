"""The default recipe: the encoder first, and then a sparse decoder. untangling.py has its last phases."""

import torch
from torch import Tensor

from crl.parameters.contacts import ContactSpartan, has_rare_events
from crl.parameters.decoders import AdditiveSpartan
from crl.parameters.decoding import prune, train_at_price
from crl.parameters.encoder import Encoder, expected_error
from crl.parameters.network import Network
from crl.parameters.outcome import (
    DECODER_BATCH,
    Outcome,
    Settings,
    held_out_figures,
)
from crl.parameters.transitions import Transitions
from crl.parameters.warm_up import warm_up
from crl.training import Trainer

_LEAST_DECODER_STEPS = 1500  # However easy the encoder's task was, the gates need time to close.
# An edge may cost a fiftieth of what the parameters tell about a step, so weak effects keep their edges.
_EDGES_PER_INFORMATION = 50
_LOWEST_PRICE, _HIGHEST_PRICE = 1e-3, 0.03  # In nats a step. Idle edges must still go, and true ones stay.
_NATS_BY_CHANCE = 20  # What an idle edge can gain over all training steps together, by fitting their noise.


def default_recipe(
    network: Network, train: Transitions, held: Transitions, trainer: Trainer, settings: Settings
) -> Outcome:
    """Fits and aligns the encoder. The decoder then learns from its parameters, and is pruned."""
    encoder, decoder = network.encoder, network.decoder
    assert isinstance(encoder, Encoder)
    encoder_steps = warm_up(encoder, train, held, trainer, settings.max_steps)
    steps = max(encoder_steps // 2, min(_LEAST_DECODER_STEPS, settings.max_steps))

    with torch.no_grad():
        evidence = encoder(held)
        dense_error = expected_error(evidence, encoder.infer(held), held).mean().item()
    # The mutual information of the parameters and one step, in nats.
    information = torch.log1p(evidence.slopes.square().sum(1) / evidence.variance).sum(1).mean().item() / 2
    price = max(_LOWEST_PRICE, information / _EDGES_PER_INFORMATION, _NATS_BY_CHANCE / len(train))
    price = min(_HIGHEST_PRICE, price) / decoder.sizes.outputs

    if isinstance(decoder, AdditiveSpartan) and decoder.rules is None and has_rare_events(train):
        outcome = _learn_contacts(network, train, held, trainer, min(steps, settings.max_steps), price)
        if held_out_figures(network.predict(held), held)["error"] < dense_error:
            return outcome
        network.decoder = decoder
    return prune(network, train, held, trainer, settings, steps, price)


def _learn_contacts(
    network: Network, train: Transitions, held: Transitions, trainer: Trainer, steps: int, price: float
) -> Outcome:
    """Gives the network a decoder for contacts, and trains it on fixed parameters."""
    network.decoder = decoder = ContactSpartan(network.decoder.sizes)
    params = network.infer(train).mean

    def loss() -> tuple[Tensor, Tensor]:
        rows = train.random_rows(trainer.job.ranks.share(DECODER_BATCH))
        return decoder.marginal(train.states[rows], params[train.recording[rows]], train.targets[rows])

    return train_at_price("contacts", network, loss, held, trainer, steps, price)
