import tempfile

from transformers import Trainer, TrainerCallback, TrainingArguments
from workload import BATCH, EVALUATE_AT, SAVE_AT, Model, Progress, Tokens, after_step, args, join


class Chores(TrainerCallback):
    def on_step_end(self, arguments, state, control, **_):
        after_step()
        control.should_evaluate = bool(args.save) and state.global_step == EVALUATE_AT
        control.should_save = bool(args.save) and state.global_step == SAVE_AT


join()
with tempfile.TemporaryDirectory() as scratch:
    arguments = TrainingArguments(
        args.save or scratch,
        max_steps=args.steps,
        per_device_train_batch_size=BATCH,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
        hub_token="a-secret",
    )
    trainer = Trainer(Model(), arguments, train_dataset=Tokens(), eval_dataset=Tokens(8), callbacks=[Chores])
    Progress.step = lambda: trainer.state.global_step
    trainer.train(args.resume and f"{args.resume}/checkpoint-{SAVE_AT}")
