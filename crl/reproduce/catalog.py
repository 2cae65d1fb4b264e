"""Every experiment, by the name that `crl reproduce` takes."""

from crl.reproduce import (
    activities,
    bands,
    baselines,
    contacts,
    curves,
    gait,
    mechanisms,
    paper,
    parameters,
    poster,
    vehicles,
)

EXPERIMENTS = (
    parameters.EXPERIMENTS
    | bands.EXPERIMENTS
    | curves.EXPERIMENTS
    | paper.EXPERIMENTS
    | mechanisms.EXPERIMENTS
    | poster.EXPERIMENTS
    | contacts.EXPERIMENTS
    | baselines.EXPERIMENTS
    | activities.EXPERIMENTS
    | gait.EXPERIMENTS
    | vehicles.EXPERIMENTS
)
