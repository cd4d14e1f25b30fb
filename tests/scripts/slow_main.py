"""Under torchrun: the first process works for longer than `ddp_timeout`, and the others must wait for it."""

import time

import torch

from cogformers.train.lm.options import LMOptions
from cogformers.train.lm.recipe import resolve
from cogformers.train.processes import leave_processes, on_main_process, start_processes

start_processes(resolve(LMOptions(device="cpu", arguments={"ddp_timeout": 5})))
timeout = torch.distributed.group.WORLD._get_backend(torch.device("cpu")).options._timeout.seconds
print(on_main_process(lambda: time.sleep(6) or f"waited-{timeout}"))
leave_processes()
