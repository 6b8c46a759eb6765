"""What the server refuses, and that it goes on afterwards."""

import contextlib
import copy
import json
import random

import pytest

from tests.launch.helpers import eventually
from tests.serving.servers import KEY

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
TEXT, TURN = {"prompt": "a"}, {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
LONG = TEXT | {"max_tokens": 16_000, "ignore_eos": True}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


def with_schema(schema):
    return TURN | {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


def with_part(part):
    return {"messages": [{"role": "user", "content": [part]}]}


REFUSED = [
    (COMPLETE, b"{", 400, "not JSON"),
    (COMPLETE, b"[]", 400, "must be a JSON object"),
    (COMPLETE, b'{"prompt": "\xff"}', 400, "UTF-8"),
    (COMPLETE, rb'{"prompt": "\ud800"}', 400, "half of a surrogate pair"),
    (COMPLETE, b'{"prompt": "a", "temperature": NaN}', 400, "not JSON"),
    (COMPLETE, b'{"metadata": %s}' % (b"[" * 65 + b"]" * 65), 400, "nested more than 64"),
    (COMPLETE, b"[" * 1_000_000, 400, "nested more than 64"),
    (COMPLETE, b" " * (16 << 20) + b"{}", 413, "more than 16,777,216 bytes"),
    (COMPLETE, [b" " * (1 << 20)] * 17, 413, "more than 16,777,216 bytes"),
    (COMPLETE, {}, 400, "prompt"),
    (COMPLETE, {"prompt": ""}, 400, "empty"),
    (COMPLETE, {"prompt": [[]]}, 400, "empty"),
    (COMPLETE, {"prompt": [1, "a"]}, 400, "mixes"),
    (COMPLETE, {"prompt": [-1]}, 400, "prompt[0]"),
    (COMPLETE, {"prompt": [258]}, 400, "only 258 tokens"),
    (COMPLETE, {"prompt": "a" * 16_384}, 400, "maximum context length is 16384"),
    (COMPLETE, {"prompt": "a" * 10**7}, 400, "10,000,000 characters"),
    (COMPLETE, {"prompt": ["a"] * 33}, 400, "larger than the whole queue"),
    (COMPLETE, TEXT | {"max_tokens": 16_384}, 400, "lower max_tokens"),
    (COMPLETE, TEXT | {"max_tokens": 0}, 400, "max_tokens"),
    (COMPLETE, TEXT | {"n": 129}, 400, "<= 128"),
    (COMPLETE, TEXT | {"temperature": -1}, 400, "temperature"),
    (COMPLETE, TEXT | {"seed": 2**70}, 400, "seed"),
    (COMPLETE, TEXT | {"logit_bias": {"258": 1}}, 400, "below 258"),
    (COMPLETE, TEXT | {"stop": ["a"] * 257}, 400, "stop"),
    (COMPLETE, TEXT | {"best_of": 3}, 400, "'best_of' is not supported"),
    (COMPLETE, TEXT | {"suffix": "b"}, 400, "'suffix' is not supported"),
    (COMPLETE, LONG | {"logprobs": 20, "n": 20}, 400, "logprobs"),
    (COMPLETE, TEXT | {"min_tokens": 3, "max_tokens": 2}, 400, "min_tokens"),
    (COMPLETE, {"prompt": ["a", "b" * 16_384]}, 400, "prompt[1] has 16384"),
    (CHAT, {"messages": [{"role": "human", "content": "a"}]}, 400, "The roles are system,"),
    (CHAT, {"messages": [{"role": "assistant", "content": "a", "prefix": True}]}, 400, "not supported"),
    (CHAT, TURN | {"chat_template_kwargs": {"role": 1}}, 400, "no setting 'role'"),
    (CHAT, with_schema({"oneOf": [{"type": "string"}, {"minLength": 1}]}), 400, "use anyOf"),
    (CHAT, {"messages": []}, 400, "messages"),
    (CHAT, {"messages": [{"role": "user"}]}, 400, "no content"),
    (CHAT, TURN | {"top_logprobs": 2}, 400, "needs logprobs"),
    (CHAT, TURN | {"reasoning_effort": "high"}, 400, "no setting 'reasoning_effort'"),
    (CHAT, TURN | {"chat_template_kwargs": {"add_generation_prompt": False}}, 400, "no setting"),
    (CHAT, TURN | {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "no setting"),
    (CHAT, TURN | {"web_search_options": {}}, 400, "not supported"),
    (CHAT, TURN | {"tool_choice": "required"}, 400, "Give tools"),
    (CHAT, TURN | {"tools": [TOOL, TOOL]}, 400, "same name"),
    (CHAT, with_part({"type": "input_audio"}), 400, "input_audio"),
    (CHAT, with_part({"type": "image_url", "image_url": {"url": "data:,"}}), 400, "takes no images"),
    (CHAT, with_schema({"type": "nothing"}), 400, "schema cannot be followed"),
    (
        CHAT,
        with_schema({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}),
        400,
        "uniqueItems",
    ),
    (CHAT, with_schema({"$ref": "other.json"}), 400, "schema cannot be followed"),
    (CHAT, with_schema({"enum": list(range(10**5))}), 400, "more than 262,144 bytes"),
    ("/v1/embeddings", {"input": "a"}, 400, "gives no embeddings"),
    ("/v1/responses", {}, 404, "no route"),
    (COMPLETE, None, 405, "no route GET"),
]


def test_a_bad_request_gets_openais_error(served):
    for path, body, status, message in REFUSED:
        found, reply = served.ask(path, iter(body) if isinstance(body, list) else body)
        assert found == status and message in reply["error"]["message"], (message, reply)
        assert set(reply["error"]) == {"message", "type", "param", "code"}
    assert (
        served.ask(COMPLETE, TEXT | {"best_of": 2, "n": 2.0, "suffix": None, "stop_token_ids": []})[0] == 200
    )


def test_schemas_that_are_hard_to_compile_end_nothing(served):
    chain = {f"a{i}": {"$ref": f"#/$defs/a{i + 1}"} for i in range(6000)} | {"a6000": {"type": "null"}}
    for schema in (
        {"$defs": chain, "$ref": "#/$defs/a0"},
        {"$ref": "#"},
        {"type": "string", "pattern": "(" * 20_000 + "a" + ")" * 20_000},
        {"type": "string", "pattern": "^((a{1,900}){1,900}){1,900}$", "minLength": 10**6},
        {"type": "array", "minItems": 10**9},
        {"allOf": [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(60)]},
    ):
        assert served.ask(CHAT, with_schema(schema))[0] in (200, 400)


def test_no_change_to_a_request_gets_a_server_error(served):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    turns = [
        *with_part({"type": "text", "text": "a"})["messages"],
        {"role": "assistant", "tool_calls": [call]},
    ]
    common = {"n": 2, "temperature": 0.5, "top_p": 0.5, "top_k": 3, "min_p": 0.1, "seed": 1, "stop": ["b"]}
    common |= {"logit_bias": {"3": 1}, "frequency_penalty": 1, "repetition_penalty": 2, "min_tokens": 1}
    bodies = {
        CHAT: common | {"messages": turns, "tools": [TOOL], "tool_choice": "auto", "logprobs": True},
        COMPLETE: common
        | {"prompt": [[1, 2], "a"], "echo": True, "logprobs": 2, "response_format": {"type": "text"}},
    }
    values = [
        None,
        True,
        False,
        0,
        -1,
        1,
        2**31,
        2**64,
        1e-300,
        1e300,
        "",
        "\0",
        "required",
        [],
        [[]],
        {},
        {"": []},
    ]
    generator = random.Random(0)
    for _ in range(500):
        path = generator.choice(list(bodies))
        holder = body = copy.deepcopy(bodies[path])
        while True:
            key = generator.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not isinstance(holder[key], list | dict) or generator.random() < 0.2:
                break
            holder = holder[key]
        holder[key] = generator.choice(values)
        assert served.ask(path, body | {"max_tokens": 2})[0] in (200, 400), json.dumps(body)


def test_the_key_guards_all_but_health_and_no_secret_is_logged(served):
    for key in (None, "wrong", KEY[:-1], KEY + "x", "é"):
        for path, body in ((COMPLETE, TEXT), ("/v1/models", None), ("/metrics", None), ("/tokenize", TEXT)):
            status, reply = served.ask(path, body, key=key)
            assert (status, reply["error"]["code"]) == (401, "invalid_api_key")
    assert served.ask("/health", key=None)[0] == 200
    served.ask(f"{COMPLETE}?key={KEY}", {"prompt": "my private words"})
    assert KEY not in served.log and "private" not in served.log
    assert not any(KEY in " ".join(each.cmdline()) for each in served.ranks())


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_clients_that_leave_make_room(served, stream):
    before = served.metrics()["requests_total cancelled"]
    with contextlib.ExitStack() as held:
        for _ in range(4):
            held.callback(served.send(COMPLETE, LONG | {"n": 8, "stream": stream}).close)
        eventually(lambda: served.metrics()["requests_waiting"] == 24, "the queue to fill")
        status, reply = served.ask(COMPLETE, TEXT)
        assert (status, reply["error"]["type"]) == (429, "rate_limit_error")
        assert served.ask("/v1/models")[0] == 200
    served.await_idle()
    assert (
        served.metrics()["requests_total cancelled"] == before + 32 and served.ask(COMPLETE, TEXT)[0] == 200
    )
