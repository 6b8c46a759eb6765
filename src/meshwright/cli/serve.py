"""`meshwright serve`: an OpenAI-compatible server for a split model."""

import os
from typing import Annotated

import typer
from typer import Argument, Option

from meshwright.cli.model_flags import ModelFlags, utf8, with_flag_groups
from meshwright.errors import MeshwrightError
from meshwright.serving.settings import FAILURE_SIGNAL, KEY_VARIABLE, USUAL_QUEUE, Server, Settings
from meshwright.support.units import parse_bytes

_LIMITS = "Limits"


@with_flag_groups
def serve(
    model: Annotated[
        str, Argument(help="A model that generates text, or an encoder: its hub name or its folder.")
    ],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None,
        Option(help=f"What clients must send. Other users can see a flag, so prefer {KEY_VARIABLE}."),
    ] = None,
    served_model_name: Annotated[
        str | None, Option(help="The model's name for clients. Default: MODEL.")
    ] = None,
    grace: Annotated[float, Option(min=0, help="Seconds for open requests to finish, after a signal.")] = 300,
    max_model_len: Annotated[
        int | None, Option(min=2, help="Tokens of a prompt and its answer.", rich_help_panel=_LIMITS)
    ] = None,
    max_num_seqs: Annotated[
        int | None, Option(min=1, max=4096, help="Sequences that run at once.", rich_help_panel=_LIMITS)
    ] = None,
    max_num_batched_tokens: Annotated[
        int | None, Option(min=2, max=1 << 17, help="Tokens in a step.", rich_help_panel=_LIMITS)
    ] = None,
    max_queue: Annotated[
        int, Option(min=0, max=1 << 20, help="Sequences that may wait.", rich_help_panel=_LIMITS)
    ] = USUAL_QUEUE,
    kv_cache_memory: Annotated[
        str | None, Option(help="Per rank, as in 4GiB. Default: from free memory.", rich_help_panel=_LIMITS)
    ] = None,
    *,
    flags: ModelFlags,
) -> None:
    """Split a model over the devices and serve it with OpenAI's API."""
    from_variable, fields = os.environ.pop(KEY_VARIABLE, None), flags.fields(model)
    key = from_variable if api_key is None else api_key
    if key is not None and not (key.strip() and key.isascii() and key.strip().isprintable()):
        raise MeshwrightError(
            f"The API key is empty, or is not printable ASCII. Correct --api-key or {KEY_VARIABLE}."
        )
    names = (
        [utf8(served_model_name, "--served-model-name")] if served_model_name else [model, fields["model"]]
    )
    settings = Settings(
        front=Server(host=utf8(host, "--host"), port=port, api_key=key and key.strip(), names=names),
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        max_queue=max_queue,
        kv_cache_memory=None if kv_cache_memory is None else parse_bytes(kv_cache_memory),
        **fields,
    )
    raise typer.Exit(
        flags.launch("meshwright.serving", settings, grace_seconds=grace, failure_signal=FAILURE_SIGNAL)
    )
