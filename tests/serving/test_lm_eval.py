"""The real lm-eval scores the server as it scores the unsplit model."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from tests.helpers import ROOT
from tests.serving import servers

LM_EVAL, SMOL = ROOT / ".venv-lm-eval", "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = [
    ("The capital of France is", ["Paris", "Rome", "a cheese"]),
    ("Two plus two equals", ["four", "nineteen", "blue"]),
    ("The opposite of hot is", ["cold", "warm", "tall"]),
    ("A week has", ["seven days", "five days", "no end"]),
    ("The largest moon of Neptune is", ["Triton", "Titan", "the Moon"]),
    ("Water is made of hydrogen and", ["oxygen", "carbon", "sand"]),
]
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": " {{choices[0]}}",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 12, "do_sample": False},
    },
    "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_target": "{{start}} {{choices[0]}}."},
}
METRICS = {"choice": ["acc", "acc_norm"], "writing": ["exact_match"], "perplexity": ["bits_per_byte"]}
SCRIPT = """
import json, sys, lm_eval, lm_eval.tasks
manager, found = lm_eval.tasks.TaskManager(include_path=".", include_defaults=False), []
for backend, arguments in json.loads(sys.argv[1]):
    tasks = ["choice", "writing", "perplexity"]
    options = {"device": "cpu", "task_manager": manager, "bootstrap_iters": 0}
    run = lm_eval.simple_evaluate(backend, arguments, tasks, **options)
    answers = {name: [each["filtered_resps"] for each in run["samples"][name]] for name in tasks}
    found.append({"scores": run["results"], "answers": answers})
print(json.dumps(found))
"""


def flat(value):
    if isinstance(value, dict | list):
        return [
            leaf for each in (value.values() if isinstance(value, dict) else value) for leaf in flat(each)
        ]
    return [value]


@pytest.mark.skipif(not LM_EVAL.exists(), reason="`make test` installs lm-eval")
@pytest.mark.timeout(600)
def test_its_scores_equal_those_of_its_own_backend(tmp_path):
    pytest.importorskip("datasets")
    (tmp_path / "facts.jsonl").write_text("\n".join(json.dumps({"start": a, "choices": b}) for a, b in FACTS))
    for name, task in TASKS.items():
        task = task | {"task": name, "dataset_path": "json", "test_split": "train", "doc_to_text": "start"}
        task["dataset_kwargs"] = {"data_files": "facts.jsonl", "cache_dir": "cache"}
        task["metric_list"] = [{"metric": each} for each in METRICS[name]]
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(task))
    with servers.command(SMOL, "-n", 2, "--dtype", "float32", "--kv-cache-memory", "100MB") as server:
        ours = {"model": servers.MODEL, "base_url": f"http://127.0.0.1:{server.port}/v1/completions"}
        ours |= {"tokenizer": SMOL, "tokenizer_backend": "huggingface", "num_concurrent": 3, "batch_size": 4}
        backends = [("local-completions", ours), ("hf", {"pretrained": SMOL, "dtype": "float32"})]
        env = os.environ | {"PYTHONPATH": str(LM_EVAL), "OPENAI_API_KEY": servers.KEY}
        env |= {"HF_DATASETS_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        command = [sys.executable, "-c", SCRIPT, json.dumps(backends)]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found, expected = json.loads(done.stdout.splitlines()[-1])
    print(found["scores"], expected["scores"])
    assert flat(found) == pytest.approx(flat(expected), abs=1e-3)
    assert (
        expected["scores"]["choice"]["acc,none"] > 0.5 and expected["scores"]["writing"]["exact_match,none"]
    )
