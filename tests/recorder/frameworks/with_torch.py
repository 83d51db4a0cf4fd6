"""Plain DDP, for versions of torch that the frameworks have left behind."""

import torch
from workload import Model, Progress, after_step, args, join, loader, optimizer_of

join()
model = torch.nn.parallel.DistributedDataParallel(Model())
optimizer = optimizer_of(model)
step = 0
Progress.step = lambda: step

for batch in loader():
    model(**batch)["loss"].backward()
    optimizer.step()
    optimizer.zero_grad()
    step += 1
    after_step()
    if step == args.steps:
        break
torch.distributed.barrier()
