"""Runs both commands on the usual amount of data and on ten times as much: python -m bench.scale

Training is cut short, since its steps do not depend on the amount. All that does is left to be seen.
"""

import os
import subprocess
import sys
import tempfile

from .markdown import table

_CASES = {
    "params": ("local_particle -o x.npy", 5000, "params x.npy"),
    "mixing": ("regimes -o x.h5", 100, "mixing --regime a=x_regime_0.h5 --regime b=x_regime_1.h5 --on x.h5"),
}


def run(words: str, folder: str) -> tuple[float, float]:
    """Processor seconds, and peak memory in MiB."""
    command = [sys.executable, "-m", "crl", *words.split()]
    process = subprocess.Popen(
        command, cwd=folder, stdout=subprocess.DEVNULL, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"crl {words} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    rows = []
    for name, (system, count, command) in _CASES.items():
        for factor in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                run(
                    f"simulate {system} -n {factor * count}"
                    + f" --steps {300 * factor}" * (name == "mixing"),
                    folder,
                )
                seconds, memory = run(f"{command} -o run --restarts 1 --max-steps 30", folder)
            rows.append([name, f"{factor * count:,}", f"{seconds:.0f}", f"{memory:.0f}"])
    print(*table(["command", "recordings", "seconds", "peak MiB"], rows), sep="\n")


if __name__ == "__main__":
    main()
