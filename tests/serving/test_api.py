"""The real command on two ranks, through the real `openai` package."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import torch

from tests.serving.models import END, greedy
from tests.serving.servers import MODEL

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Héllo ☃"}]
NO_END = {"ignore_eos": True}


def complete(served, prompt="Once upon", **options):
    return served.client.completions.create(model=MODEL, prompt=prompt, **{"temperature": 0} | options)


def chat(served, messages=CHAT, **options):
    options = {"temperature": 0, "max_tokens": 20} | options
    return served.client.chat.completions.create(model=MODEL, messages=messages, **options)


def unsplit(tiny, prompt, tokens):
    _, plain, tokenizer = tiny
    ids, logprobs = greedy(plain, tokenizer.encode(prompt) if isinstance(prompt, str) else prompt, tokens)
    return tokenizer.decode(ids, skip_special_tokens=True), ids, logprobs


def test_the_model_is_listed(served):
    assert (
        [each.id for each in served.client.models.list()]
        == [MODEL]
        == [served.client.models.retrieve(MODEL).id]
    )
    with pytest.raises(openai.NotFoundError, match="Ask for 'tiny'"):
        served.client.completions.create(model="gpt-4", prompt="a")


def test_a_chat_is_the_unsplit_models_whole_or_streamed(served, tiny):
    prompt = tiny[2].apply_chat_template(CHAT, add_generation_prompt=True, return_dict=True)["input_ids"]
    text, ids, logprobs = unsplit(tiny, prompt, 20)
    parts = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, CHAT[1]]
    whole = chat(served, parts, logprobs=True, top_logprobs=3, user="someone", store=False)
    [choice] = whole.choices
    assert (choice.message.content, choice.finish_reason) == (text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), 20)
    found = torch.tensor([[top.logprob for top in each.top_logprobs] for each in choice.logprobs.content])
    torch.testing.assert_close(found, logprobs.topk(3).values, atol=3e-4, rtol=0)
    assert bytes(b for each in choice.logprobs.content for b in each.bytes).decode(errors="replace") == tiny[
        2
    ].decode(ids)

    *chunks, last = chat(served, stream=True, stream_options={"include_usage": True}, logprobs=True)
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == text
    assert sum(len(each.choices[0].logprobs.content) for each in chunks if each.choices[0].logprobs) == 20
    assert chunks[0].choices[0].delta.role == "assistant" and len({each.id for each in chunks}) == 1
    assert [each.choices[0].finish_reason for each in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert last.choices == [] and last.usage.total_tokens == len(prompt) + 20
    assert last.usage.prompt_tokens_details.cached_tokens == (len(prompt) - 1) // 32 * 32 > 0


def test_every_form_of_prompt(served, tiny):
    texts = ["Once upon", "A"]
    expected, ids = [unsplit(tiny, each, 16)[0] for each in texts], [tiny[2].encode(each) for each in texts]
    for prompt, wanted in (
        (texts[0], expected[:1]),
        (texts, expected),
        (ids[1], expected[1:]),
        (ids, expected),
    ):
        assert [each.text for each in complete(served, prompt).choices] == wanted
    reply = complete(served, texts, n=2, echo=True)
    assert [(each.index, each.text) for each in reply.choices] == [
        (i, texts[i // 2] + expected[i // 2]) for i in range(4)
    ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (10, 64)


@pytest.mark.parametrize("tokens", [0, 1])
def test_echo_gives_each_prompt_token_its_logprob(served, tiny, tokens):
    ids = tiny[2].encode("The quick brown fox. " * 5)
    options = {"echo": True, "logprobs": 1, "max_tokens": tokens, "logit_bias": {END: 100}}
    found = complete(served, ids, **options).choices[0].logprobs
    expected = tiny[1](torch.tensor([ids])).logits[0].log_softmax(1)
    assert found.token_logprobs[0] is found.top_logprobs[0] is None and found.text_offset[:3] == [0, 1, 2]
    wanted = expected.gather(1, torch.tensor([*ids[1:], END])[:, None])[: len(ids) - 1 + tokens, 0]
    assert found.token_logprobs[1:] == pytest.approx(wanted.tolist(), abs=3e-4)
    assert [max(each.values()) for each in found.top_logprobs[1:]] == pytest.approx(
        expected.amax(1)[: len(wanted)].tolist(), abs=3e-4
    )
    assert complete(served, ids, stream=True, **options).__next__().choices[0].logprobs.tokens == found.tokens


def test_offsets_count_characters_and_parts_of_one_are_named_by_their_bytes(served):
    found = complete(served, "é☃a", echo=True, logprobs=0, max_tokens=1).choices[0].logprobs
    assert found.text_offset == [0, 0, 1, 1, 1, 2, 3] and found.tokens[:2] == [r"bytes:\xc3", r"bytes:\xa9"]


def test_special_tokens_stay_hidden_beside_tools(served):
    assert chat(served, tools=TOOLS[1:], logit_bias={END + 1: 100}).choices[0].message.content == ""


def test_stop_strings_and_the_end_token(served):
    letters = {"logit_bias": dict.fromkeys(range(64, 90), 50), "temperature": 1, "seed": 3, "max_tokens": 40}
    text = complete(served, **letters).choices[0].text
    stops = [text[20:24], "never", text[30:32] + "?"]
    [whole], chunks = (
        complete(served, stop=stops, **letters).choices,
        list(complete(served, stop=stops, stream=True, **letters)),
    )
    assert whole.text == "".join(each.choices[0].text for each in chunks) == text[:20]
    assert whole.finish_reason == chunks[-1].choices[0].finish_reason == "stop"
    assert complete(served, stop=text[-2:] + "?", **letters).choices[0].text == text
    ended = chat(served, logit_bias={END: 100})
    assert (
        ended.choices[0].message.content,
        ended.choices[0].finish_reason,
        ended.usage.completion_tokens,
    ) == ("", "stop", 1)


def test_a_seeded_answer_does_not_depend_on_the_other_requests(served):
    def ask(seed):
        options = {"seed": seed, "temperature": 0.9, "top_p": 0.9, "presence_penalty": 0.5, "n": 2}
        return [
            each.text for each in complete(served, "x" * (seed + 1), extra_body=NO_END, **options).choices
        ]

    alone = list(map(ask, range(10)))
    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(ask, range(10))) == alone
    assert len({text for each in alone for text in each}) == 20
    assert len({complete(served, temperature=1).choices[0].text for _ in range(3)}) == 3


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Łódź"]


class Trip(pydantic.BaseModel):
    to: Place
    days: int = pydantic.Field(ge=1, le=9)
    note: str = pydantic.Field(max_length=4)


def test_an_answer_follows_its_schema(served):
    options = {"model": MODEL, "messages": CHAT, "max_tokens": 200, "n": 4, "seed": 0}
    reply = served.client.chat.completions.parse(response_format=Trip, **options)
    assert all(isinstance(each.message.parsed, Trip) for each in reply.choices)
    closing = {"logit_bias": {92: 20, 220: 40}, "max_tokens": 60}  # a brace, and even more a space
    assert (
        json.loads(
            chat(served, response_format={"type": "json_object"}, **closing).choices[0].message.content
        )
        == {}
    )


TOOLS = [openai.pydantic_function_tool(Trip, name="book"), {"type": "function", "function": {"name": "wait"}}]


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "book"}}], ids=str)
def test_a_forced_call_is_valid_whole_or_streamed(served, choice):
    options = {"tools": TOOLS, "tool_choice": choice, "max_tokens": 200, "temperature": 1, "seed": 1, "n": 6}
    options["stop"] = "city"
    whole, streamed = chat(served, **options).choices, [""] * 6
    for chunk in chat(served, stream=True, **options):
        for call in chunk.choices[0].delta.tool_calls or ():
            streamed[chunk.choices[0].index] += (call.function.name or "") + call.function.arguments
    for each, text in zip(whole, streamed, strict=True):
        [call] = each.message.tool_calls
        assert each.finish_reason == "tool_calls" and each.message.content is None
        assert text == call.function.name + call.function.arguments
        schema = Trip.model_json_schema() if call.function.name == "book" else {"maxProperties": 0}
        jsonschema.validate(json.loads(call.function.arguments), schema)
    assert choice == "required" or {each.message.tool_calls[0].function.name for each in whole} == {"book"}
    call.function.arguments = call.function.arguments[:-1]  # as if it had been cut off
    result = {"role": "tool", "tool_call_id": call.id, "content": "Done."}
    assert chat(served, [*CHAT, each.message, result], tools=TOOLS).usage.completion_tokens


def test_the_tokenizers_routes(served):
    tokens = served.ask("/tokenize", {"prompt": "Héllo", "add_special_tokens": False})[1]["tokens"]
    assert served.ask("/detokenize", {"tokens": tokens}) == (200, {"prompt": "Héllo"})
    assert served.ask("/tokenizer_info")[1]["eos_token"] == "<|end|>"


def test_metrics_count_tokens(served):
    before = served.metrics()
    complete(served, "abc", max_tokens=5, extra_body=NO_END)
    names = [
        "prompt_tokens_total",
        "generated_tokens_total",
        "requests_total length",
        "time_to_first_token_seconds_count",
    ]
    assert [served.metrics()[name] - before[name] for name in names] == [3, 5, 1, 1]
