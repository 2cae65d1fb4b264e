"""Times whole fits by the clock, on all cores, and prints Markdown: python -m bench.fits"""

import re
import subprocess
import sys
import tempfile
import time

from crl import MechanismMoE, metrics
from crl.systems import WindowProcess

from .markdown import machine, table


def mixture() -> tuple[float, float]:
    """Seconds, and the latents' MCC on new windows, in the poster's setting."""
    process = WindowProcess(seed=0)
    train, test = process.pure(40_000, seed=0), process.pure(1000, seed=1000)
    start = time.perf_counter()
    model = MechanismMoE(8).fit(train.observations, train.regimes)
    seconds = time.perf_counter() - start
    true, found = (z.reshape(-1, 8) for z in (test.latents, model.transform(test.observations)))
    return seconds, metrics.pearson_mcc(true, found)


def demo() -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        said = subprocess.check_output([sys.executable, "-m", "crl", "demo", "-o", folder], text=True)
        return time.perf_counter() - start, float(re.findall(r"MCC ([\d.]+),", said)[-1])


def main() -> None:
    cases = {"`MechanismMoE`, 40,000 windows a regime": mixture(), "`crl demo`": demo()}
    rows = [[name, f"{seconds:.0f}", f"{mcc:.3f}"] for name, (seconds, mcc) in cases.items()]
    print(machine(), "", *table(["fit", "seconds", "MCC"], rows), sep="\n")


if __name__ == "__main__":
    main()
