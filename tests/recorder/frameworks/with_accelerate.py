import torch
from accelerate import Accelerator
from workload import EVALUATE_AT, SAVE_AT, Model, Progress, after_step, args, join, loader, optimizer_of

join()
accelerator = Accelerator(cpu=True)
model = Model()
model, optimizer, batches, held_out = accelerator.prepare(model, optimizer_of(model), loader(), loader(8))
step = 0
if args.resume:
    accelerator.load_state(args.resume)
    step = SAVE_AT
Progress.step = lambda: step

for batch in batches:
    accelerator.backward(model(**batch)["loss"])
    optimizer.step()
    optimizer.zero_grad()
    step += 1
    after_step()
    if args.save and step == EVALUATE_AT:
        model.eval()
        with torch.no_grad():
            for sample in held_out:
                accelerator.gather_for_metrics(model(**sample)["logits"])
        model.train()
    if args.save and step == SAVE_AT:
        accelerator.save_state(args.save)
    if step == args.steps:
        break
accelerator.wait_for_everyone()
