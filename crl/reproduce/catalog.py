"""Every experiment, by the name that `crl reproduce` takes."""

from crl.reproduce import gait, mechanisms, parameters, vehicles

EXPERIMENTS = parameters.EXPERIMENTS | mechanisms.EXPERIMENTS | gait.EXPERIMENTS | vehicles.EXPERIMENTS
