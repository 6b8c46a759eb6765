"""Serves each of transformers' architectures that generates text, at a tiny size: `make sweep-serving`."""

import random

import pytest
import transformers
from transformers.models.auto import modeling_auto as auto

from meshwright.errors import LoadError
from tests.serving.engines import answer_in_turn, assert_as_unsplit, serve_on
from tests.serving.models import byte_tokenizer, greedy
from tests.sweep.transformers_models import subject

TABLES = (auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
LENGTHS = (21, 2, 9)


@pytest.mark.timeout(240)
@pytest.mark.parametrize("name", sorted(set().union(*TABLES)))
def test_requests_get_the_unsplit_models_answers(tmp_path, monkeypatch, record_property, name):
    generator = random.Random(0)
    texts = [generator.choices(range(20, 50), k=length) for length in LENGTHS]
    try:
        built = subject(name).model
        start = getattr(built.generation_config, "decoder_start_token_id", None)
        built.generation_config = transformers.GenerationConfig(decoder_start_token_id=start, bos_token_id=1)
        built.save_pretrained(tmp_path)
        plain = type(built).from_pretrained(tmp_path)
        greedy(plain, texts[0], 2)
    except Exception as error:
        pytest.skip(f"transformers does not generate from text alone with it: {type(error).__name__}")
    monkeypatch.setattr("meshwright.hf.repository.Repository.tokenizer", lambda _: byte_tokenizer())

    def work(service):
        record_property("path", service.loaded.why_unpaged or "paged")
        return answer_in_turn(service, texts, 4, ignore_eos=True)

    try:
        generations = serve_on(2, tmp_path, work, max_num_batched_tokens=12)
    except LoadError as refusal:
        pytest.xfail(str(refusal))
    assert_as_unsplit(plain, generations, 1e-3)
