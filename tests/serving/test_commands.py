"""`generate --input` and `chat`."""

import codecs
import json
import os
import pty
import select
import subprocess
import termios
import threading

import pytest

from meshwright.errors import MeshwrightError
from meshwright.serving.batch_file import lines_of
from meshwright.serving.settings import Batch
from tests.helpers import COMMAND, meshwright
from tests.launch.helpers import eventually
from tests.serving.models import greedy

BATCH = Batch(path="", name="in.jsonl", system=None, raw=False, defaults={})
LINES = '{"prompt": "Héllo\u2028there", "id": 7}\n'
LINES += '{"messages": [{"role": "user", "content": "b"}], "max_tokens": 3}\n'


def answer(tiny, turns, tokens):
    _, plain, tokenizer = tiny
    ids = greedy(
        plain,
        tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True)["input_ids"],
        tokens,
    )[0]
    return ids, tokenizer.decode(ids, skip_special_tokens=True)


def user(text):
    return {"role": "user", "content": text}


def test_a_file_of_prompts_is_answered_in_order_and_a_bad_one_loses_no_other(tiny):
    lines = [
        {"prompt": "q" * (1 + index % 40), "id": index, "max_new_tokens": 9 - index % 8}
        for index in range(150)
    ]
    lines[1] = {"messages": [user("Hi")], "id": 1, "answer": "unused"}
    lines[2] = {"prompt": "a" * 20_000, "id": 2}
    flags = ("--input", "-", "-n", 2, "--device", "cpu", "--max-new-tokens", 4, "--system", "S")
    done = meshwright("generate", tiny[0], *flags, input="\n".join(map(json.dumps, lines)))
    results = [json.loads(each) for each in done.stdout.splitlines()]
    assert [each["id"] for each in results] == list(range(150)) and "context" in results[2]["error"]
    for index in (0, 1, 3, 77, 149):
        turns = [{"role": "system", "content": "S"}, user(lines[index].get("prompt", "Hi"))]
        expected = answer(tiny, turns, lines[index].get("max_new_tokens", 4))
        assert (results[index]["token_ids"], results[index]["text"]) == expected
    assert done.returncode == 2 and "line 3 of stdin" in done.stderr
    assert "Answering 150 prompts" in done.stderr and "not used: answer" in done.stderr


@pytest.mark.parametrize(
    "data",
    [
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.replace("\n", "\r\n").encode(),
        LINES.replace("\n", "\r").encode(),
        LINES.rstrip().encode(),
        LINES.replace("\n", " \n\n").encode(),
        LINES.encode().replace(b"\n", b"\n" + codecs.BOM_UTF8),
    ],
    ids=["mark", "UTF-16", "CRLF", "CR", "no end", "blank lines", "joined"],
)
def test_a_file_as_people_save_it(data):
    assert [each[1:] for each in lines_of(data, BATCH)] == [
        each[1:] for each in lines_of(LINES.encode(), BATCH)
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a"', "not JSON"),
        (b'{"prompt": "\xe9"}', "not UTF-8"),
        (b'[{"prompt": "a"}]', "one JSON document"),
        (b'{"prompt": "a", "temperature": Infinity}', "Infinity is not a number"),
        (b'{"text": "a"}', "either a prompt or messages"),
        (b'{"prompt": ["a", "b"]}', "one text"),
        (b'{"prompt": "a", "top_p": 2}', "top_p"),
    ],
)
def test_a_bad_line_is_named(line, message):
    with pytest.raises(MeshwrightError, match=rf"in.jsonl, line 3: .*{message}"):
        list(lines_of(LINES.encode() + line, BATCH))


def test_a_line_may_turn_sampling_on_and_leave_a_value_out_as_pandas_does():
    data = b'{"prompt": "a", "top_p": 0.9, "max_tokens": 5.0}\n{"prompt": "a", "top_p": NaN}'
    assert [(each.body.temperature, each.body.max_tokens) for each in lines_of(data, BATCH)] == [
        (None, 5),
        (0, None),
    ]


@pytest.mark.exhaustive
def test_answers_that_cannot_be_written_are_no_success(tiny):
    with open("/dev/full", "w") as full:
        command = [*COMMAND, "generate", tiny[0], "--input", "-", "--device", "cpu", "--max-new-tokens", "2"]
        done = subprocess.run(command, input=LINES, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1 and "the output is incomplete: No space left" in done.stderr


def test_a_chat_on_a_terminal_takes_long_lines_and_ctrl_c_stops_an_answer(tiny):
    ours, theirs = pty.openpty()
    modes, shown = termios.tcgetattr(theirs), bytearray()

    def after(typed, text):
        shown.clear()
        threading.Thread(target=os.write, args=(ours, typed)).start()
        while text not in shown:
            assert select.select([ours], [], [], 120)[0], shown
            shown.extend(os.read(ours, 1 << 16))

    command = [
        *COMMAND,
        "chat",
        tiny[0],
        "--device",
        "cpu",
        "--max-new-tokens",
        "16000",
        "--top-k",
        "2",
        "--seed",
        "0",
    ]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as job:
        try:
            after(b"", b"> ")
            after(b"x" * 17_000 + b"\n", b"The prompt has 17018")
            after(b"Hi\n", b"Hi")
            eventually(lambda: not termios.tcgetattr(theirs)[3] & termios.ISIG, "the answer to begin")
            after(b"\x03", b"\r\n> ")
            assert b"cut off" not in shown
        finally:
            job.terminate()
    assert termios.tcgetattr(theirs) == modes
    os.close(ours), os.close(theirs)


def test_a_bad_file_is_refused_before_the_model_loads(tmp_path):
    (path := tmp_path / "in.jsonl").write_text(LINES + "oops")
    done = meshwright("generate", "no/model", "--input", path)
    assert done.returncode == 2 and "line 3" in done.stderr and "Importing" not in done.stderr


def test_a_chat_remembers_its_turns_until_it_is_cleared(tiny):
    typed = f"Hi\n\n{'a' * 20_000}\nMore\n/clear\nMore\n/exit\nNever\n"
    done = meshwright("chat", tiny[0], "-n", 2, "--device", "cpu", "--max-new-tokens", 6, input=typed)
    first = answer(tiny, [user("Hi")], 6)[1]
    second = answer(tiny, [user("Hi"), {"role": "assistant", "content": first}, user("More")], 6)[1]
    expected = f"{first}\n{second}\n{answer(tiny, [user('More')], 6)[1]}\n".replace("\r", "\n")
    assert (done.returncode, done.stdout) == (2, expected) and "maximum context length" in done.stderr
