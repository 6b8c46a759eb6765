"""Tools in the formats of several families of models."""

import json

import pytest
import transformers

from meshwright.hf.served_model import ServedModel
from meshwright.serving import protocol
from meshwright.serving.chat_template import ChatTemplate
from meshwright.serving.grammar import Grammars
from meshwright.serving.tool_use import ToolFormat
from tests.serving.models import END, TEMPLATE, byte_tokenizer

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
ARGUMENTS = {"city": "12", "days": 3}
CALL = json.dumps({"name": "weather", "arguments": ARGUMENTS})
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
FORMATS = {
    "tagged": "<tool_call>\n{{ call | tojson }}\n</tool_call>",
    "listed": "[TOOL_CALLS][{{ call | tojson }}]",
    "bare": '{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}',
    "xml": "<tool_call>\n<function={{ call.name }}>\n{% for key, value in call.arguments.items() %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    "own": "<call {{ call.name }}>{{ call.arguments | tojson }}</call>",
}
RESPONSE = {
    "start_anchor": "<|turn|>assistant\n",
    "fields": {
        "content": {"close": "<|end|>", "content": "text"},
        "tool_calls": {
            "open_pattern": r"<call (?P<name>\w+)>",
            "close": "</call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}


class Model:
    def __init__(self, form=None, special=(), response_template=None):
        calls = "{% for one in each.tool_calls %}{% set call = one.function %}" + f"{FORMATS.get(form)}"
        native = "NATIVE {{ tools | tojson }}" + TEMPLATE.replace("<|end|>", calls + "{% endfor %}<|end|>")
        self.tokenizer = byte_tokenizer(native if form else TEMPLATE, special)
        self.tokenizer.response_template = response_template
        self.template = ChatTemplate(ServedModel(config=None, tokenizer=self.tokenizer))
        self.grammars = Grammars(self.tokenizer, len(self.tokenizer), [END])

    def use(self, *messages, strict=None, rule=None, **fields):
        tools = [
            {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS, "strict": strict}}
        ]
        fields |= {"messages": [{"role": "user", "content": "Rain?"}, *messages], "tools": tools}
        body = protocol.parse(fields, protocol.ChatBody)
        use = ToolFormat(self.template, self.grammars).use(body, self.template.messages(body.messages), rule)
        return use, self.template.text(use.messages, use.tools)

    def read(self, answer, size=1, **fields):
        use, prompt = self.use(**fields)
        reader = use.reader(self.tokenizer.encode(prompt))
        deltas = [each for at in range(0, len(answer), size) for each in reader.feed(answer[at : at + size])]
        deltas += reader.finish()
        calls = [call["function"] for each in deltas for call in each.get("tool_calls", ())]
        return "".join(each.get("content", "") for each in deltas), [
            json.loads(each["arguments"]) for each in calls
        ]

    def allows(self, answer, **fields):
        matcher = self.grammars.matcher(self.use(**fields)[0].grammar, "tools")
        for token in [*self.tokenizer.encode(answer), END]:
            if not matcher.allowed()[token]:
                return False
            if token != END and matcher.consume(token):
                break
        return True


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize("form", FORMATS)
def test_a_call_is_read_back_as_the_template_writes_it(form, size):
    if form == "own" and not hasattr(transformers.PreTrainedTokenizerBase, "get_response_parser"):
        pytest.skip("this release of transformers has no response templates")
    model = Model(form, response_template=RESPONSE if form == "own" else None)
    call = {"id": "1", "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)}}
    prompt = model.use({"role": "assistant", "content": None, "tool_calls": [call]})[1]
    assert prompt.startswith("NATIVE")
    assert model.read(prompt.split("assistant\n")[1].partition("<|end|>")[0], size) == ("", [ARGUMENTS])


@pytest.mark.parametrize("form", [None, "own"])
def test_a_template_without_tools_or_with_an_unknown_format_gets_them_as_text(form):
    call = {"id": "1", "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)}}
    history = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Dry."}]
    prompt = Model(form).use(*history)[1]
    assert json.dumps(PARAMETERS) in prompt and f"<tool_call>{CALL}</tool_call>" in prompt
    assert "user\n<tool_response>\nDry.\n</tool_response>" in prompt
    assert "weather" not in Model(form).use(tool_choice="none")[1]


def test_text_beside_calls_and_text_that_only_looks_like_one():
    model = Model("tagged")
    assert model.read(f"Let me see.\n{TAGGED}\n{TAGGED}") == ("Let me see.", [ARGUMENTS] * 2)
    assert model.read(TAGGED * 2, parallel_tool_calls=False) == ("", [ARGUMENTS])
    for text in (
        "a <tool b ",
        '{"name": "Ann"}',
        TAGGED[:30],
        TAGGED.replace("weather", "other"),
        "{" * 3000,
    ):
        assert model.read(text) == (text, [])


@pytest.mark.parametrize("special", [(), ("<tool_call>", "</tool_call>")], ids=["text", "special tokens"])
def test_strict_tools_may_be_called_but_only_rightly(special):
    model, wrong = Model("tagged", special), TAGGED.replace("3", '"3"')
    assert model.use()[0].grammar is None
    assert all(model.allows(each, strict=True) for each in ("No need.", f"Yes. {TAGGED}\n{TAGGED}"))
    assert not model.allows(wrong, strict=True) and not model.allows(f"Yes. {wrong}", strict=True)
    assert not model.allows(TAGGED.replace("3", '3, "other": 1'), strict=True)
    number = {"rule": '%json {"type": "integer"}'}
    assert (
        model.allows("12", **number) and model.allows(TAGGED, **number) and not model.allows("No.", **number)
    )
