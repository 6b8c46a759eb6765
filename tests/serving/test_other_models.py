"""Encoders and vision-language models, through the routes."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers as T
from PIL import Image

from meshwright.hf.pooling import Pooling
from meshwright.hf.repository import Repository
from tests.hf.kinds import save_llava
from tests.serving import servers
from tests.serving.models import TEMPLATE, byte_tokenizer
from tests.serving.servers import MODEL

MINI = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A cat sits.", "Stocks fell on Monday, after a long week of gains.", "Hi", "A dog sits down."]


def test_embeddings_are_the_unsplit_models_in_any_batch():
    tokenizer, plain = T.AutoTokenizer.from_pretrained(MINI), T.AutoModel.from_pretrained(MINI)
    inputs = [tokenizer(each, return_tensors="pt") for each in TEXTS]
    expected = torch.cat([F.normalize(plain(**each).last_hidden_state.mean(1)) for each in inputs])
    ids = [each["input_ids"][0].tolist() for each in inputs]
    with servers.in_process(MINI, ranks=2) as server:
        for given, options in (
            (TEXTS, {}),
            (TEXTS[0], {"encoding_format": "float"}),
            (ids, {"dimensions": 384}),
        ):
            reply = server.client.embeddings.create(model=MODEL, input=given, **options)
            found = torch.tensor([each.embedding for each in reply.data])
            torch.testing.assert_close(found, expected[: len(found)], atol=1e-5, rtol=0)
        assert reply.usage.prompt_tokens == sum(map(len, ids))
        for options, message in (
            ({"input": "word " * 255}, "is 256 tokens"),
            ({"input": ""}, "empty"),
            ({"input": "a", "dimensions": 3}, "384 dimensions"),
        ):
            with pytest.raises(openai.BadRequestError, match=message):
                server.client.embeddings.create(model=MODEL, **options)
        with pytest.raises(openai.BadRequestError, match="Use /v1/embeddings"):
            server.client.completions.create(model=MODEL, prompt="a")


@pytest.mark.parametrize(
    ("config", "pool"),
    [
        ({"pooling_mode_cls_token": True}, lambda states: states[0]),
        ({"pooling_mode_lasttoken": True}, lambda states: states[-1]),
        ({"pooling_mode": "max"}, lambda states: states.amax(0)),
        ({"pooling_mode_weightedmean_tokens": True}, lambda states: torch.tensor([1, 2, 3.0]) @ states / 6),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, lambda states: states.sum(0) / 3**0.5),
    ],
)
def test_the_pooling_and_the_layers_that_a_model_names(tmp_path, config, pool):
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "path": kind} for kind in ("Pooling", "Dense")
    ]
    files = {"modules.json": modules, "Pooling/config.json": config}
    files["Dense/config.json"] = {"activation_function": "torch.nn.modules.activation.Tanh"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))
    weight, states = torch.randn(2, 4), torch.randn(1, 5, 4)
    safetensors.torch.save_file({"linear.weight": weight}, tmp_path / "Dense/model.safetensors")
    pooling = Pooling.of(Repository(str(tmp_path), {}, False), torch.device("cpu"))
    torch.testing.assert_close(
        pooling(states, torch.tensor([[1, 1, 1, 0, 0]]))[0], (weight @ pool(states[0, :3])).tanh()
    )


def data_url(image, kind="PNG"):
    image.save(file := io.BytesIO(), kind)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def test_images_get_the_unsplit_models_answers_beside_plain_text(tmp_path):
    parts = "{% for part in each.content %}{{ part.text or '<image>' }}{% endfor %}"
    template = TEMPLATE.replace("{{ each.content }}", parts)
    plain, processor = save_llava(tmp_path, byte_tokenizer(None, ["<image>"]), template)
    red, blue = (Image.new("RGB", (20, 12), colour) for colour in ("red", "blue"))
    questions = [[red], [], [blue], [red, blue]]

    def unsplit(images):
        content = [*({"type": "image", "image": each} for each in images), {"type": "text", "text": "What?"}]
        options = {
            "add_generation_prompt": True,
            "tokenize": True,
            "return_dict": True,
            "return_tensors": "pt",
        }
        inputs = processor.apply_chat_template([{"role": "user", "content": content}], **options)
        output = plain.generate(**inputs, max_new_tokens=5, output_logits=True, return_dict_in_generate=True)
        return pytest.approx(torch.cat(output.logits).log_softmax(1).amax(1).tolist(), abs=2e-4)

    def ask(urls, text="What?"):
        content = [
            *({"type": "image_url", "image_url": {"url": each}} for each in urls),
            {"type": "text", "text": text},
        ]
        options = {"max_tokens": 5, "temperature": 0, "logprobs": True}
        reply = server.client.chat.completions.create(
            model=MODEL, messages=[{"role": "user", "content": content}], **options
        )
        return [each.logprob for each in reply.choices[0].logprobs.content]

    expected = list(map(unsplit, questions))
    with servers.in_process(tmp_path, ranks=2) as server, ThreadPoolExecutor(4) as pool:
        for urls, text, message in (
            ([f"http://127.0.0.1:{server.port}/health"], "a", "fetches nothing"),
            ([str(tmp_path / "config.json")], "a", "fetches nothing"),
            (["data:image/png;base64,a"], "a", "not valid base64"),
            (["data:image/png;base64,aGVsbG8="], "a", "not an image"),
            ([data_url(red, "EPS")], "a", "not an image"),
            ([data_url(Image.new("1", (6000, 6000)))], "a", "more than 25,000,000 pixels"),
            ([data_url(red)] * 9, "a", "may have 8 images"),
            ([data_url(red)], "<image>", "refuses these messages|cannot take this input"),
        ):
            with pytest.raises(openai.BadRequestError, match=message):
                ask(urls, text)
        assert list(pool.map(ask, [list(map(data_url, each)) for each in questions])) == expected
        assert server.metrics()["kv_pages"] > 0, "plain text is paged"
