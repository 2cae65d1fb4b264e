"""A stock transformer learns how four discs move, and its local graphs show when they collide.

They move in a bowl, and one is pushed by an action. The model never hears which discs touch.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from torch import Tensor, nn

from sparse_attn import convert, record_paths, set_gate_bias

DISCS, RADIUS, STIFFNESS, DT = 4, 0.35, 100.0, 0.05
WIDTH, BATCH = 32, 192
PATH_PRICE, LOGIT_PRICE = 0.0007, 1e-4


def simulate(count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """States [step, disc, (x, y, vx, vy)], actions [step, 2], accelerations, and which discs touch."""
    place, speed, steps = torch.randn(count, DISCS, 2) / 1.5, torch.randn(count, DISCS, 2) / 2, []
    for _ in range(40):
        apart = place[:, :, None] - place[:, None]
        distance = apart.norm(dim=-1, keepdim=True).clamp(min=1e-6)
        overlap = (2 * RADIUS - distance).relu() * (1 - torch.eye(DISCS)[..., None])
        force = STIFFNESS * (overlap * apart / distance).sum(2) - 5 * place - speed
        action = 2 * torch.randn(count, 2)
        force[:, 0] += action
        steps.append((torch.cat([place, speed], 2), action, force / 4, overlap[..., 0] > 0))
        speed = speed + DT * force
        place = place + DT * speed
    states, actions, changes, touching = (torch.cat(part[10:]) for part in zip(*steps, strict=True))
    return states, actions, changes, touching


class WorldModel(nn.Module):
    """A token for each disc, and a last one for the action. Nothing in it knows of sparse attention."""

    def __init__(self) -> None:
        super().__init__()
        self.disc = nn.Sequential(nn.Linear(4, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))
        self.action = nn.Linear(2, WIDTH)
        self.driven = nn.Parameter(0.3 * torch.randn(WIDTH))
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, 0.0, "gelu", batch_first=True)
        self.head = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.SiLU(), nn.Linear(2 * WIDTH, 2))

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        discs = self.disc(states)
        tokens = torch.cat([discs[:, :1] + self.driven, discs[:, 1:], self.action(actions)[:, None]], 1)
        return self.head(self.layer(tokens)[:, :DISCS])


def train(model: WorldModel, steps: int) -> None:
    states, actions, changes, _ = simulate(3000)
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, steps, cycle_momentum=False)
    for step in range(steps):
        closing = min(1.0, max(0.0, 3 * step / steps - 1))  # Open, closing, closed: a third each.
        set_gate_bias(model, 6 * (1 - closing))
        rows = torch.randint(len(states), (BATCH,))
        with record_paths(model) as record:
            error = nn.functional.smooth_l1_loss(model(states[rows], actions[rows]), changes[rows], beta=0.5)
        optimizer.zero_grad()
        (error + closing * PATH_PRICE * record.path_loss + LOGIT_PRICE * record.logit_loss.log()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()


def draw(states: Tensor, graphs: Tensor, path: Path) -> None:
    figure = Figure(figsize=(12, 6.4), layout="constrained")
    figure.suptitle(
        "With collisions above, and without below. Arrows are learnt edges. Orange reads the action."
    )
    for ax, state, graph in zip(figure.subplots(2, 4).flat, states, graphs, strict=False):
        places = state[:, :2].tolist()
        for place, reads_action in zip(places, graph[:, DISCS], strict=True):
            ax.add_patch(Circle(place, RADIUS, color="C1" if reads_action else "C0", alpha=0.4))
        for row, column in graph[:, :DISCS].nonzero().tolist():
            if row != column:
                ax.annotate("", places[row], places[column], arrowprops={"arrowstyle": "->"})
        ax.set(xlim=(-1.7, 1.7), ylim=(-1.7, 1.7), xticks=[], yticks=[], aspect=1)
    figure.savefig(path)


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", "-o", type=Path, default=Path("world_model.png"))
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if options.steps < 10 or not options.output.parent.is_dir():
        parser.error("--steps must be at least 10, and the folder of --output must exist")
    torch.manual_seed(options.seed)
    model = convert(WorldModel(), gate_scale=1.0)
    train(model, options.steps)

    states, actions, changes, touching = simulate(100)
    with torch.no_grad(), record_paths(model.eval(), matrix=True) as record:
        error = (model(states, actions) - changes).square().mean() / changes.var()
    assert record.path_matrix is not None
    graphs = record.path_matrix[:, :DISCS] > 0
    between = graphs[..., :DISCS] & ~torch.eye(DISCS, dtype=torch.bool)
    figures = {
        "variance explained": 1 - error.item(),
        "collisions with an edge": between[touching].float().mean().item(),
        "edges that are collisions": touching[between].float().mean().item(),
        "the pushed disc reads the action": graphs[:, 0, DISCS].float().mean().item(),
        "another disc reads the action": graphs[:, 1:, DISCS].float().mean().item(),
    }
    for name, value in figures.items():
        print(f"{value:6.1%}  {name}")
    collides = touching.any((1, 2))
    shown = torch.cat([collides.nonzero()[:4, 0], (~collides).nonzero()[:4, 0]])
    draw(states[shown], graphs[shown], options.output)
    print(f"Wrote {options.output}")
    return figures


if __name__ == "__main__":
    main()
