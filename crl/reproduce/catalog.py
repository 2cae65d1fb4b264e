"""Every experiment, by the name that `crl reproduce` takes."""

from crl.reproduce import gait, mechanisms, paper, parameters, vehicles

EXPERIMENTS = (
    parameters.EXPERIMENTS
    | paper.EXPERIMENTS
    | mechanisms.EXPERIMENTS
    | gait.EXPERIMENTS
    | vehicles.EXPERIMENTS
)
