"""What the commands print, and how they end."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

BAD_INPUT, DIVERGED, INTERRUPTED = 2, 3, 130


def say(text: str, err: bool = False) -> None:
    """Names from files must not steer the terminal."""
    typer.echo(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text), err=err)


@contextmanager
def plain_errors(after_interruption: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        from crl.validation.memory import out_of_memory  # It brings NumPy, for which --help does not wait.

        if out_of_memory(error):
            message = _out_of_memory(error, fits="--resume" in after_interruption)
        elif isinstance(error, OSError | ValueError):
            message = re.sub(r"\bn_(params|latents|regimes)\b", r"--n-\1", str(error))
            message = re.sub(r'\bencoder="(\w+)"', r"--encoder \1", message)
        else:
            raise
        say(f"Error: {message}", err=True)
        raise typer.Exit(BAD_INPUT) from None
    except KeyboardInterrupt:
        say(f"Interrupted. {after_interruption}", err=True)
        raise typer.Exit(INTERRUPTED) from None


def _out_of_memory(error: Exception, fits: bool) -> str:
    if re.search("CUDA|CUBLAS|CUDNN|MPS", str(error)) and isinstance(error, RuntimeError):
        advice = "Out of memory on the GPU. Stop other programs that use it, or add --device cpu."
    else:
        advice = "Out of memory. Close other programs, or use a machine with more."
    if not fits:
        return f"{advice} Fewer or shorter recordings need less."
    return (
        f"{advice} Fewer recordings, fewer --columns or a lower --rate need less. Repeat the same command "
        "with --resume, or a changed one with --overwrite."
    )


def spell_out(context: Any) -> str:
    """The command with every setting that has a value, quoted for a shell."""
    options, arguments = [], []
    for parameter in context.command.params:
        value = context.params[parameter.name]
        for each in value if isinstance(value, list | tuple) else [] if value is None else [value]:
            if parameter.param_type_name == "argument":
                arguments.append(("./" if str(each).startswith("-") else "") + str(each))
            elif not isinstance(each, bool):
                options += [max(parameter.opts, key=len), str(each)]
            elif each and parameter.name not in ("resume", "overwrite"):
                options.append(max(parameter.opts, key=len))
    return shlex.join(["crl", context.info_name, *arguments, *options])
