"""Each way of installing gives a package that runs away from the checkout."""

import os
import shutil
import subprocess
import sys
import tarfile

import pytest

pytestmark = pytest.mark.slow

PROGRAM = """
import os, torch, crl.systems, sparse_attn
assert sparse_attn.__file__.startswith(os.environ["EXPECTED"]), sparse_attn.__file__
x = torch.ones(1, 1, 3, 2)
out = sparse_attn.sparse_attention(x, x, x, gates="open").out
print(sparse_attn.available_backends()[:2], out.sum().item())
"""
# The other tests cover the optimised code. These are about packaging, so they compile quickly.
QUICK = {**os.environ, "CXXFLAGS": "-O0", "NVCC": ""}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **{"env": QUICK, **options})
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def install(requirement, target, **variables):
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        target,
        requirement,
        env=QUICK | variables,
    )


def use(target, cwd, expected=None):
    environment = {**os.environ, "PYTHONPATH": str(target), "EXPECTED": str(expected or target)}
    return run(sys.executable, "-c", PROGRAM, cwd=cwd, env=environment)


@pytest.fixture
def checkout(root, tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "__pycache__", "venv")
    return shutil.copytree(root, tmp_path / "checkout", ignore=ignored)


def test_the_sdist_holds_every_source(checkout, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--sdist", "--outdir", tmp_path, checkout)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    sources = (path for folder in ("csrc", "crl", "sparse_attn") for path in (checkout / folder).rglob("*.*"))
    assert {
        "setup.py",
        *(path.relative_to(checkout).as_posix() for path in sources if path.suffix != ".pyc"),
    } <= packed


def test_a_git_url_then_from_inside_the_checkout_and_then_damaged(checkout, tmp_path, lacking):
    git = shutil.which("git") or lacking("git is not installed")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        run(git, *identity, *command, cwd=checkout)
    install(
        f"git+{checkout.as_uri()}", site := tmp_path / "site", NVCC="false"
    )  # A broken nvcc is no obstacle.
    assert use(site, tmp_path).stdout == "['reference', 'cpu'] 6.0\n"
    assert use(site, checkout, expected=checkout).stdout == "['reference', 'cpu'] 6.0\n"

    (extension,) = site.glob("sparse_attn/_cpu*.so")
    extension.write_text("not a library")
    damaged = use(site, tmp_path)
    assert "'cpu'" not in damaged.stdout
    assert "did not load" in damaged.stderr
    assert "pip install ." in damaged.stderr
