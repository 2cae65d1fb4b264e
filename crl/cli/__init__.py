"""The `crl` command. Each subcommand imports what it needs, so that `--help` is quick."""

import typer

from crl.cli import experiments, recordings

app = typer.Typer(
    help="Finds a system's hidden parameters, and its drift between regimes, from its trajectories.",
    epilog="Exit codes: 0 done, 2 bad input or out of memory, 3 training diverged, 130 interrupted.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (
    experiments.demo,
    experiments.simulate,
    recordings.inspect,
    recordings.params,
    recordings.mixing,
    recordings.apply,
    experiments.reproduce,
):
    app.command()(_command)
