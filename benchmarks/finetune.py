"""The fine-tuning example on 2 ranks, stopped halfway and resumed, against plain transformers."""

import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import race
import torch
from transformers import AutoTokenizer

ROOT = Path(__file__).parents[1]
EXAMPLE, TEXT = ROOT / "examples" / "finetune.py", ROOT / "docs" / "reference" / "python.md"
MODEL, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 20


def split_losses(folder):
    flags = (TEXT, "--output", folder, "--steps")
    runs = [
        race.launch(EXAMPLE, 2, *flags, n, stdout=subprocess.PIPE, text=True) for n in (STEPS // 2, STEPS)
    ]
    return [float(loss) for run in runs for loss in re.findall(r"loss (\S+)", run.stdout)]


def plain_losses():
    example, model = runpy.run_path(str(EXAMPLE)), race.plain(MODEL).train()
    sequences = example["read_sequences"](TEXT, AutoTokenizer.from_pretrained(MODEL), 64)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.2, total_iters=4)
    for step in range(STEPS):
        ids = example["batch_at"](step, sequences, 4)
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        yield loss.item()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as output:
        ours = split_losses(output)
        generate = ["generate", output, "--prompt", "Every rank", "--raw", "--max-new-tokens", "12", "-q"]
        subprocess.run([sys.executable, "-m", "meshwright", *generate], check=True)
    worst = max(abs(a - b) for a, b in zip(ours, plain_losses(), strict=True))
    print(f"Loss from {ours[0]:.4f} to {ours[-1]:.4f}; it differs from one process's by at most {worst:.1e}")
