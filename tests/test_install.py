"""Each way of installing gives a package that runs away from the checkout."""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile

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
    ignored = shutil.ignore_patterns(
        ".*", "build", "dist", "*.egg-info", "*.so", "*.failed", "__pycache__", "venv"
    )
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
    # A broken nvcc is no obstacle.
    install(f"git+{checkout.as_uri()}", site := tmp_path / "site", NVCC="false")
    assert use(site, tmp_path).stdout == "['reference', 'cpu'] 6.0\n"
    assert use(site, checkout, expected=checkout).stdout == "['reference', 'cpu'] 6.0\n"

    (extension,) = site.glob("sparse_attn/_cpu*.so")
    extension.write_text("not a library")
    damaged = use(site, tmp_path)
    assert "'cpu'" not in damaged.stdout
    assert "did not load" in damaged.stderr
    assert "pip install ." in damaged.stderr


LIBRARY = "_cpu" + sysconfig.get_config_var("EXT_SUFFIX")
RECORD = LIBRARY.removesuffix(".so") + ".failed"
# torch and its like choose their modules by platform, so they are loaded before those of POSIX are hidden.
WITHOUT_POSIX = """
import sys, filelock, torch
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios"]))
import crl.storage.locking
"""


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def instant_compiler(tmp_path):
    """Succeeds, with an empty file for its output."""
    return script(tmp_path / "instant", 'for last; do :; done; [ -c "$last" ] || : > "$last"')


def build(kind, checkout, compiler):
    """Calls the hook that pip calls, and returns the wheel."""
    hook = f"from setuptools import build_meta; print(build_meta.build_{kind}('dist'))"
    done = run(sys.executable, "-c", hook, cwd=checkout, env=QUICK | {"CXX": compiler})
    return checkout / "dist" / done.stdout.split()[-1]


def test_a_failed_build_installs_the_reference_and_names_the_cause(checkout, tmp_path, instant_compiler):
    def outcome(wheel):
        with zipfile.ZipFile(wheel) as archive:
            return [name for name in archive.namelist() if name.startswith("sparse_attn/_cpu")]

    assert outcome(build("wheel", checkout, instant_compiler)) == [f"sparse_attn/{LIBRARY}"]
    broken = script(tmp_path / "broken", "echo 'simd.h:7: error: no such vector' >&2; exit 1")
    wheel = build("wheel", checkout, broken)
    assert outcome(wheel) == [f"sparse_attn/{RECORD}"]

    shutil.unpack_archive(wheel, site := tmp_path / "site", "zip")
    environment = {**os.environ, "PYTHONPATH": str(site), "EXPECTED": str(site)}
    used = run(sys.executable, "-c", WITHOUT_POSIX + PROGRAM, cwd=tmp_path, env=environment)
    assert "'cpu'" not in used.stdout
    assert used.stdout.endswith(" 6.0\n")
    assert all(part in used.stderr for part in ("RuntimeWarning", "no such vector", "CXX", "pip install"))


def test_an_editable_install_holds_the_last_outcome_alone(checkout, instant_compiler):
    package = checkout / "sparse_attn"
    (package / LIBRARY).write_text("from an earlier build")
    build("editable", checkout, "absent-compiler")
    assert [path.name for path in package.glob("_cpu*")] == [RECORD]
    assert "No C++ compiler 'absent-compiler'" in (package / RECORD).read_text()
    build("editable", checkout, instant_compiler)
    assert [path.name for path in package.glob("_cpu*")] == [LIBRARY]


def test_a_failing_ninja_and_windows_are_named(root, tmp_path, monkeypatch):
    build_extension = runpy.run_path(root / "csrc" / "build_cpu.py")["build_extension"]
    script(tmp_path / "bin" / "ninja", "echo 'ninja: fatal: out of pipes'; exit 1")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(RuntimeError, match="ninja: fatal: out of pipes"):
        build_extension(tmp_path / LIBRARY, tmp_path)
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(RuntimeError, match="WSL"):
        build_extension(tmp_path / LIBRARY, tmp_path)


@pytest.mark.parametrize(
    ("loads", "in_ci", "code", "installs"), [(True, "", 0, 1), (False, "", 0, 2), (False, "1", 1, 2)]
)
def test_the_run_script_installs_until_the_extension_loads(root, tmp_path, loads, in_ci, code, installs):
    script(tmp_path / "bin" / "pip", f'echo "$@" >> "{tmp_path}/log"')
    script(tmp_path / "bin" / "python", f"exit {int(not loads)}")
    script(tmp_path / "bin" / "crl", "exit 0")
    environment = {**os.environ, "VENV": str(tmp_path), "REQUIRE_TOOLS": in_ci}
    launcher = shutil.copy(root / "run", tmp_path / "launcher")
    for source in ("csrc", "pyproject.toml", "setup.py"):
        (tmp_path / source).touch()
    assert [subprocess.run([launcher, "demo"], env=environment).returncode for _ in range(2)] == [code] * 2
    assert (tmp_path / "log").read_text().count("--editable") == installs
