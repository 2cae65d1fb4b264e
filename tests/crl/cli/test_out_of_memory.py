import errno
import zlib

import pandas as pd
import pytest
import torch
import typer

from crl.cli.terminal import plain_errors


def ending(action, capsys):
    with pytest.raises(typer.Exit) as stop, plain_errors("Add --resume."):
        action()
    assert stop.value.exit_code == 2
    return capsys.readouterr().err


def raising(error):
    def action():
        raise error

    return action


@pytest.mark.parametrize(
    "action",
    [
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: bytearray(2**60),
        raising(OSError(errno.ENOMEM, "")),
        raising(RuntimeError("std::bad_alloc")),
        raising(zlib.error("Error -4 while decompressing data")),
        raising(pd.errors.ParserError("Error tokenizing data. C error: out of memory")),
    ],
)
def test_it_is_called_that_with_what_to_do(action, capsys):
    message = ending(action, capsys)
    assert message.startswith("Error: Out of memory. ")
    assert "--rate" in message


def test_on_a_gpu(capsys):
    assert "--device cpu" in ending(raising(torch.OutOfMemoryError("CUDA out of memory.")), capsys)


def test_other_errors_stay_what_they_are(capsys):
    assert ending(raising(ValueError("'out of memory' is no number")), capsys).endswith("no number\n")
    with pytest.raises(RuntimeError, match="a bug"), plain_errors():
        raise RuntimeError("a bug")
