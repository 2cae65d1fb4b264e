"""Learns which recorded channel depends on which, by predicting each frame from the ones before it.

    python examples/learn_graph.py                  a simulated system, whose graph is known
    python examples/learn_graph.py recording.csv    one row a frame, one column a channel

The file is read as by `crl inspect`, which also chooses its rate.
"""

import argparse
import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure
from recordings import Recordings, read_file, simulate
from rich.progress import Progress, TextColumn
from torch import Tensor, nn
from torch.nn import functional as F

from sparse_attn import LossConstraint, SparseTransformer, TransformerResult

WIDTH, BATCH, LOGIT_WEIGHT, OPEN_BIAS = 32, 128, 1e-4, 4.0


class Predictor(nn.Module):
    """Each channel is a token that holds its own recent values."""

    def __init__(self, channels: int, history: int) -> None:
        super().__init__()
        self.read = nn.Parameter(torch.randn(channels, history, WIDTH) * 0.5)
        self.identity = nn.Parameter(torch.randn(channels, WIDTH))
        self.stack = SparseTransformer(WIDTH, 1, 1, gate_scale=0.5, add_zero_attn=True)
        self.write = nn.Parameter(torch.zeros(channels, WIDTH))

    def forward(self, past: Tensor, matrix: bool = False) -> tuple[Tensor, TransformerResult]:
        """Maps [batch, channel, history] to each channel's next change."""
        result = self.stack(torch.einsum("bch,chw->bcw", past, self.read) + self.identity, matrix=matrix)
        return (result.tokens * self.write).sum(-1), result


def cut_windows(trials: list[Tensor], history: int) -> tuple[Tensor, Tensor]:
    """Returns the past [window, channel, history], as last frame and differences, and the next change."""
    frames = torch.cat([trial.unfold(0, history + 1, 1) for trial in trials])
    changes = frames.diff(dim=-1)
    return torch.cat([frames[..., -2:-1], changes[..., :-1]], -1), changes[..., -1]


def split(trials: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Holds out every third trial, or the last quarter of each if there are fewer than three."""
    if len(trials) >= 3:
        return [trial for n, trial in enumerate(trials) if n % 3 != 2], trials[2::3]
    return [t[: len(t) * 3 // 4] for t in trials], [t[len(t) * 3 // 4 :] for t in trials]


def train(model: Predictor, past: Tensor, change: Tensor, steps: int, slack: float) -> None:
    """Fits with no edge, then with all, then prunes until `slack` of what the edges gained is lost."""
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps)
    opening, pruning = steps // 10, steps // 3
    constraint, average, alone = None, 1.0, 1.0
    model.stack.gate_bias = -torch.inf
    with Progress(*Progress.get_default_columns(), TextColumn("{task.fields[status]}")) as progress:
        task = progress.add_task("Fitting", total=steps, status="")
        for step in range(steps):
            if step == opening:
                alone, model.stack.gate_bias = average, OPEN_BIAS
            if step == pruning:
                target = average + slack * max(alone - average, 0.01 * average)
                constraint = LossConstraint(target, multiplier=300 / average, rate=0.1).to(past.device)
                progress.update(task, description="Pruning")
            rows = torch.randint(len(past), (BATCH,), device=past.device)
            prediction, result = model(past[rows])
            error = F.huber_loss(prediction, change[rows])  # A glitch in a recording must not set the target.
            loss = error + LOGIT_WEIGHT * result.logit_loss
            average += 0.01 * (loss.item() - average)
            if constraint is not None:
                model.stack.gate_bias = max(0, OPEN_BIAS * (2 - step / pruning))
                # Dividing by λ changes no gradient's direction, and keeps its size steady for Adam.
                loss = constraint(result.path_loss, loss) / constraint.multiplier
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            edges = result.path_loss.item() - past.shape[1]
            progress.update(task, advance=1, status=f"loss {average:.3f}, {edges:.0f} edges")


def draw(frequency: Tensor, data: Recordings, title: str, path: Path) -> None:
    names, size = [name.replace("$", r"\$") for name in data.channels], 3 + 0.3 * len(data.channels)
    figure = Figure((size + 1, size), layout="constrained")
    ax = figure.subplots()
    image = ax.imshow(
        frequency.masked_fill(torch.eye(len(names)).bool(), torch.nan), cmap="Blues", vmin=0, vmax=1
    )
    if data.graph is not None:
        rows, columns = data.graph.nonzero().T
        ax.scatter(columns, rows, color="darkorange", label="true edge")
        figure.legend(loc="outside lower left", frameon=False)
    ax.set_xticks(range(len(names)), names, rotation=60, ha="right", rotation_mode="anchor")
    ax.set_yticks(range(len(names)), names)
    ax.set(facecolor="0.8", xlabel="reads this channel", ylabel="the next value of this channel", title=title)
    figure.colorbar(image, label="share of held-out frames with the edge", shrink=0.8)
    figure.savefig(path, dpi=110)


def run(data: Recordings, history: int, steps: int, slack: float, output: Path, device: str) -> None:
    (past, change), (held_past, held_change) = (cut_windows(part, history) for part in split(data.trials))
    center, spread, unit = past.mean(0), past.std(0), change.square().mean(0).sqrt()
    spread, unit = spread.where(spread > 0, 1), unit.where(unit > 0, 1)
    model = Predictor(len(data.channels), history)
    past, change = (x.to(device, torch.float32) for x in ((past - center) / spread, change / unit))
    train(model.to(device), past, change, steps, slack)

    with torch.no_grad():
        prediction, result = model.cpu().eval()(((held_past - center) / spread).float(), matrix=True)
    ratio = (prediction - held_change / unit).square().sum() / (held_change / unit).square().sum()
    assert result.path_matrix is not None
    frequency = (result.path_matrix > 0).float().mean(0).fill_diagonal_(0)
    possible = frequency.numel() - len(frequency)
    summary = f"{frequency.sum():.1f} of {possible} possible edges in an average frame"
    print(f"Held-out squared error: {ratio:.3f} times that of repeating the last frame.\nGraph: {summary}.")
    if data.graph is not None:
        found = frequency > 0.1  # A gate closes wherever its source is too small to matter.
        true, false = int((found & data.graph).sum()), int((found & ~data.graph).sum())
        print(f"In over 10% of frames: {true} of the {int(data.graph.sum())} true edges, {false} false ones.")
    draw(frequency, data, summary, output)
    print(f"Wrote {output}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", nargs="?", type=Path, help="a table, such as a CSV file")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("graph.png"), help="the picture (graph.png)"
    )
    parser.add_argument("--history", type=int, default=1, help="frames that a token holds (1)")
    parser.add_argument("--steps", type=int, default=5000, help="training steps (5000)")
    parser.add_argument("--slack", type=float, default=0.05, help="share of the gain to give up (0.05)")
    parser.add_argument("--seed", type=int, default=0)
    # This loop launches its small kernels one by one, so a GPU pays only with many channels.
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="where to train (cpu)")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but torch sees no GPU")
    if arguments.history < 1 or arguments.steps < 10 or not 0 <= arguments.slack <= 1:
        parser.error("--history must be at least 1, --steps at least 10, and --slack between 0 and 1")
    if arguments.output.suffix not in (".png", ".pdf", ".svg") or not arguments.output.parent.is_dir():
        parser.error("--output must be a .png, .pdf or .svg file in a folder that exists")
    torch.manual_seed(arguments.seed)
    try:
        data = read_file(arguments.file, 4 * (arguments.history + 1)) if arguments.file else simulate()
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot use {arguments.file}: {error}")
    run(data, arguments.history, arguments.steps, arguments.slack, arguments.output, arguments.device)


if __name__ == "__main__":
    main()
