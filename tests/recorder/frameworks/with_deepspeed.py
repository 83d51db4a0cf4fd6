import deepspeed
import torch
from workload import (
    BATCH,
    EVALUATE_AT,
    SAVE_AT,
    Model,
    Progress,
    after_step,
    args,
    join,
    loader,
    optimizer_of,
)

# On CPU, DeepSpeed would spend minutes compiling collectives of its own that bypass gloo.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
join()
deepspeed.init_distributed("gloo")
model = Model()
config = {"train_micro_batch_size_per_gpu": BATCH, "zero_optimization": {"stage": 2}}
config["zero_optimization"] |= {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer_of(model), config=config)
if args.resume:
    engine.load_checkpoint(args.resume)
Progress.step = lambda: engine.global_steps

for batch in loader():
    engine.backward(engine(**batch)["loss"])
    engine.step()
    after_step()
    if args.save and engine.global_steps == EVALUATE_AT:
        engine.eval()
        with torch.no_grad():
            engine(**batch)
        engine.train()
    if args.save and engine.global_steps == SAVE_AT:
        engine.save_checkpoint(args.save)
    if engine.global_steps == args.steps:
        break
torch.distributed.barrier()
