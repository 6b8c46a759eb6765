"""One rank of `meshwright generate`."""

from __future__ import annotations

import json
import resource
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

from meshwright.distributed.init import current_job
from meshwright.errors import LoadError, MeshwrightError
from meshwright.hf.context_length import check_length, context_length
from meshwright.hf.pretrained import load
from meshwright.hf.repository import Repository
from meshwright.hf.request import Request
from meshwright.hf.streaming import streamer_for
from meshwright.sharding.mesh import Mesh


def generate(request: Request) -> None:
    world = current_job()
    if world.rank != 0:
        transformers.logging.disable_progress_bar()
    repository = Repository(request.model, request.hub_options(), request.trust_remote_code)
    config, tokenizer = world.run_on_all(lambda: (repository.config(), repository.tokenizer()))
    prompt = _prompt_ids(request, config, tokenizer)
    new_tokens = _new_tokens(request, config, len(prompt))
    options: dict[str, Any] = {
        "strategy": request.strategy,
        "memory": request.memory,
        "compile": request.compile,
        "adapter": request.adapter,
        "shown": not request.quiet,
    }
    mesh = Mesh(**request.mesh) if request.mesh else None
    model = load(world, repository, mesh, request.dtype, seq=len(prompt) + new_tokens, **options)

    torch.manual_seed(torch.seed() if request.seed is None else request.seed)
    settings = request.generation_options() | _stop_options(request, model, tokenizer)
    stream = streamer_for(tokenizer) if world.rank == 0 and not request.as_json else None
    ids = torch.tensor([prompt])
    settings |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": new_tokens, "streamer": stream}
    try:
        output = model.generate(ids, **settings)
    except ValueError as error:  # how transformers refuses a setting
        reason = " ".join(str(error).split())
        raise MeshwrightError(f"{reason} Check the flags and the model's generation_config.json.") from None
    if request.as_json:
        param_bytes = sum(parameter.nbytes for parameter in model.parameters())
        own = {"device": str(world.device), "param_bytes": param_bytes, "peak_rss_bytes": _peak_rss_bytes()}
        ranks = [json.loads(each) for each in world.exchange(json.dumps(own).encode())]
        token_ids = output[0, len(prompt) :].tolist()
        text = tokenizer.decode(token_ids, skip_special_tokens=True)
        if world.rank == 0:
            print(json.dumps({"text": text, "token_ids": token_ids, "ranks": ranks}))


def _prompt_ids(request: Request, config: Any, tokenizer: Any) -> list[int]:
    if tokenizer.chat_template and not request.raw:
        roles = {"system": request.system, "user": request.prompt}
        chat = [{"role": role, "content": text} for role, text in roles.items() if text is not None]
        try:
            ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)[
                "input_ids"
            ]
        except Exception as error:
            raise LoadError(f"The chat template of {request.model} failed: {error}. Try --raw.") from None
    elif request.system is not None:
        raise MeshwrightError("--system needs a chat template, and none is in use. Put the text in --prompt.")
    else:
        ids = tokenizer(request.prompt)["input_ids"]
    if not ids and request.prompt:
        raise LoadError(
            f"The tokenizer of {request.model} knows no token of the prompt. Are its files missing?"
        )
    if not ids:
        raise MeshwrightError("The prompt is empty. Give some text with --prompt.")
    vocabulary = getattr(config.get_text_config(decoder=True), "vocab_size", None)
    if vocabulary and max(ids) >= vocabulary:
        raise LoadError(
            f"The tokenizer of {request.model} gives the token {max(ids)}, and the model has only "
            f"{vocabulary}. Use the files of one model."
        )
    return list(ids)


def _new_tokens(request: Request, config: Any, prompt_tokens: int) -> int:
    """The last new token is never fed back, so it needs no place in the context."""
    check_length(config, prompt_tokens)
    limit = context_length(config)
    if limit is None or prompt_tokens + request.max_new_tokens <= limit + 1:
        return request.max_new_tokens
    room = limit + 1 - prompt_tokens
    if not request.quiet:
        print(f"The model's context of {limit} tokens leaves room for {room} new ones.", file=sys.stderr)
    return room


def _stop_options(request: Request, model: Any, tokenizer: Any) -> dict[str, Any]:
    options = {"stop_strings": request.stop, "tokenizer": tokenizer} if request.stop else {}
    if model.generation_config.eos_token_id is None and tokenizer.eos_token_id is not None:
        options["eos_token_id"] = tokenizer.eos_token_id
    return options


def _peak_rss_bytes() -> int:
    """On Linux `getrusage` would report the parent's peak, if that was higher."""
    status = Path("/proc/self/status")
    if status.exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
