"""The model, data and faults that all the frameworks' scripts share. None of them imports Laggard."""

import argparse
import os
import signal
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

VOCABULARY, LENGTH, BATCH = 16, 6, 2
EVALUATE_AT, SAVE_AT = 4, 8

parser = argparse.ArgumentParser()
parser.add_argument("--fault", choices=["slow", "loader", "logs", "hang", "kill"])
parser.add_argument("--from-step", type=int, default=0)
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--work-ms", type=float, default=0)
parser.add_argument("--save", help=f"evaluates after {EVALUATE_AT} steps, and saves here after {SAVE_AT}")
parser.add_argument("--resume")
parser.add_argument("--local_rank")
args = parser.parse_args()


class Progress:
    """Each script points `step` at its framework's own counter."""

    step = staticmethod(lambda: 0)


def join():
    """Through a file, where the test gives one. A framework's own launcher is left to do it."""
    if address := os.environ.get("INIT_METHOD"):
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group("gloo", address, timedelta(seconds=120), size, rank)
    torch.manual_seed(0)


def is_due(fault, rank=1):
    return args.fault == fault and dist.get_rank() == rank and Progress.step() >= args.from_step


def wait_for_lock():
    threading.Event().wait()


def log_metrics():
    time.sleep(args.work_ms / 1000)


def after_step():
    if is_due("logs", rank=0):
        log_metrics()


class Tokens(torch.utils.data.Dataset):
    def __init__(self, size=2000):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if is_due("loader"):
            time.sleep(args.work_ms / 1000 / BATCH)
        generator = torch.Generator().manual_seed(index)
        return {"input_ids": torch.randint(VOCABULARY, (LENGTH,), generator=generator)}


def loader(size=2000):
    return torch.utils.data.DataLoader(Tokens(size), BATCH)


class Model(nn.Module):
    """It sleeps as a host does while its GPU computes. Dropout shows any use of the random generator."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(VOCABULARY, 8), nn.Dropout(0.1), nn.Linear(8, VOCABULARY))

    def forward(self, input_ids):
        if is_due("hang"):
            wait_for_lock()
        if is_due("kill"):
            # Long enough for the steps so far to be written.
            time.sleep(1.5)
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(args.work_ms / 1000 * (2 if is_due("slow") else 1))
        logits = self.layers(input_ids)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), input_ids.flatten())
        if self.training and dist.get_rank() == 0:
            print(f"\nstep {Progress.step()} loss {loss.item()!r}", flush=True)
        return {"loss": loss, "logits": logits}


def optimizer_of(model):
    """With two groups, which ZeRO steps one at a time."""
    first, *others = model.parameters()
    return torch.optim.AdamW([{"params": [first]}, {"params": others}], lr=0.01)
