"""`meshwright chat`: talk to a split model in the terminal."""

import contextlib
import os
import termios
from typing import Annotated

import typer
from typer import Argument, Option

from meshwright.cli.model_flags import ModelFlags, SamplingFlags, utf8, with_flag_groups
from meshwright.errors import MeshwrightError


@with_flag_groups
def chat(
    model: Annotated[str, Argument(help="A model with a chat template: its hub name or its folder.")],
    system: Annotated[str | None, Option(help="A system message.")] = None,
    max_new_tokens: Annotated[int, Option(min=1, help="End each answer after this many tokens.")] = 1024,
    *,
    sampling: SamplingFlags,
    flags: ModelFlags,
) -> None:
    """Split a model over the devices here and talk to it."""
    from meshwright.serving.settings import Settings, Terminal, greedy_unless_asked

    if flags.ray is not None:
        raise MeshwrightError(
            "A worker on Ray cannot read this terminal. Start `meshwright serve --ray`, and talk to it with "
            "any OpenAI client."
        )
    defaults = greedy_unless_asked(sampling.as_body(max_new_tokens))
    terminal = Terminal(system=system and utf8(system, "--system"), defaults=defaults, is_shown=os.isatty(1))
    settings = Settings(front=terminal, max_num_seqs=1, **flags.fields(model))
    modes = termios.tcgetattr(0) if os.isatty(0) else None
    try:
        raise typer.Exit(flags.launch("meshwright.serving", settings))
    finally:
        if modes:  # rank 0 changes them, and may be ended at any moment
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, modes)
