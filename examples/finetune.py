"""Fine-tunes a language model on a text file. Started again with the same --output, it resumes.

meshwright launch -n 2 examples/finetune.py book.txt --output tuned
meshwright generate tuned --prompt "Once upon a time" --raw
"""

import argparse
import sys
import time
from pathlib import Path

import torch
from transformers import AutoTokenizer

import meshwright as mw


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", type=Path, default=Path("tuned"))
    parser.add_argument("--steps", type=positive, default=20)
    parser.add_argument("--batch", type=positive, default=4, help="sequences per step, on all ranks together")
    parser.add_argument("--seq", type=positive, default=64, help="tokens per sequence")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--strategy", default="auto", help="auto, tensor, data, fsdp or pipeline")
    parser.add_argument("--save-every", type=positive, default=10, help="steps between checkpoints")
    return parser.parse_args()


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def read_sequences(path, tokenizer, length):
    try:
        tokens = tokenizer(path.read_text(encoding="utf-8-sig"), verbose=False)["input_ids"]
    except (OSError, UnicodeError) as error:
        raise mw.MeshwrightError(f"{path} cannot be read as UTF-8 text: {error}") from None
    if len(tokens) < length:
        raise mw.MeshwrightError(f"{path} has {len(tokens)} tokens. Give more text, or a --seq below that.")
    return torch.tensor(tokens[: len(tokens) // length * length]).view(-1, length)


def batch_at(step, sequences, size):
    """It depends on the step alone, so a run resumes with the same data on any number of ranks."""
    epoch, position = divmod(step, -(-len(sequences) // size))
    order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(epoch))
    return sequences[order[position * size : (position + 1) * size]]


def say(text):
    if mw.rank() == 0:
        print(text, flush=True)


class Log:
    """Prints a step's numbers once the next is under way, so that an accelerator is never left idle."""

    def __init__(self):
        self.pending, self.start = None, time.perf_counter()

    def add(self, title, loss, norm):
        numbers, copied = torch.stack([loss, norm]).to("cpu", non_blocking=True), None
        if not loss.is_cpu:
            copied = torch.get_device_module(loss.device).Event()
            copied.record()
        self.flush()
        now = time.perf_counter()
        self.pending, self.start = (title, numbers, copied, now - self.start), now

    def flush(self):
        if self.pending:
            (title, numbers, copied, seconds), self.pending = self.pending, None
            if copied:
                copied.synchronize()
            loss, norm = numbers.tolist()
            say(f"{title}  loss {loss:.6f}  norm {norm:.4f}  {seconds:.1f} s")


def main():
    options = parse_arguments()
    mw.init()
    torch.manual_seed(0)
    sizes = {"batch": options.batch, "seq": options.seq}
    model = mw.from_pretrained(options.model, dtype="float32", train=True, strategy=options.strategy, **sizes)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    sequences = read_sequences(options.text, tokenizer, options.seq)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.2, total_iters=4)

    checkpoint, done = options.output / "checkpoint", 0
    if (checkpoint / "meshwright-checkpoint.json").exists():
        extra = mw.load(checkpoint, model, optimizer)
        scheduler.load_state_dict(extra["scheduler"])
        done = extra["step"]
        say(f"Resuming after step {done}")

    log = Log()
    for step in range(done + 1, options.steps + 1):
        ids = batch_at(step - 1, sequences, options.batch)
        loss = mw.forward_backward(model, input_ids=ids, labels=ids)
        norm = mw.clip_grad_norm_(model, 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        log.add(f"step {step}/{options.steps}", loss, norm)
        if step % options.save_every == 0 or step == options.steps:
            log.flush()
            mw.save(checkpoint, model, optimizer, {"step": step, "scheduler": scheduler.state_dict()})
            log = Log()

    model.save_pretrained(options.output)
    if mw.rank() == 0:
        tokenizer.save_pretrained(options.output)
    say(f"Saved the model in {options.output}")


if __name__ == "__main__":
    try:
        main()
    except mw.MeshwrightError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
