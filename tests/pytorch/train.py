"""A trainer as people write them: it resumes from a checkpoint, and saves one when it is signalled.

It makes the file `ready.JOB.ATTEMPT.RANK` once it is training, and stops by itself after resuming if given --finish.
With --spawn its loaders are new programs, and not forks. Its ranks do not wait for each other to save.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

RANK = int(os.environ.get("RANK", "0"))
CHECKPOINT = Path(f"checkpoint.{RANK}.pt")
LONGEST_RUN = 300
SAVING_TIME = 0.5

received: list[str] = []


def batches(loader: DataLoader):
    give_up = time.monotonic() + LONGEST_RUN
    while time.monotonic() < give_up:
        yield from loader
    sys.exit("nothing stopped the training")


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: received.append(signal.Signals(number).name))
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        total = torch.ones(1)
        dist.all_reduce(total)
        print(f"job {os.environ['HEADLET_JOB_ID']} has {total.item():.0f} ranks on port {os.environ['MASTER_PORT']}")

    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    step = 0
    if CHECKPOINT.exists():
        saved = torch.load(CHECKPOINT)
        model.load_state_dict(saved["model"])
        step = saved["step"]
        print(f"resumed at step {step}")
        if "--finish" in sys.argv:
            return

    data = TensorDataset(torch.randn(256, 8), torch.randn(256, 1))
    start = "spawn" if "--spawn" in sys.argv else "fork"
    loader = batches(DataLoader(data, 16, num_workers=2, persistent_workers=True, multiprocessing_context=start))
    print("training")
    while not received:
        inputs, targets = next(loader)
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        Path(f"ready.{os.environ['HEADLET_JOB_ID']}.{os.environ['HEADLET_ATTEMPT']}.{RANK}").touch()
        time.sleep(0.02)

    # A real checkpoint takes a while. Meanwhile PyTorch raises if a loader's worker dies, and a second signal shows.
    time.sleep(SAVING_TIME + (4 if RANK else 0))
    next(loader)
    torch.save({"model": model.state_dict(), "step": step}, CHECKPOINT)
    print(f"rank {RANK} saved after {' '.join(received)}")
    sys.exit(75)


if __name__ == "__main__":
    main()
