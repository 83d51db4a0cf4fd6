import os

import lightning
from workload import EVALUATE_AT, SAVE_AT, Model, Progress, after_step, args, join, loader, optimizer_of


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def validation_step(self, batch):
        self.model(**batch)

    def on_train_batch_end(self, *_):
        after_step()
        if args.save and self.global_step == SAVE_AT:
            self.trainer.save_checkpoint(f"{args.save}/last.ckpt")
        if self.global_step > EVALUATE_AT:
            self.trainer.limit_val_batches = 0

    def configure_optimizers(self):
        return optimizer_of(self)


join()
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=int(os.environ.get("WORLD_SIZE", 2)),
    strategy=os.environ.get("STRATEGY", "ddp"),
    max_steps=args.steps,
    val_check_interval=EVALUATE_AT,
    limit_val_batches=2 if args.save else 0,
    num_sanity_val_steps=0,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
Progress.step = lambda: trainer.global_step
if __name__ == "__main__":
    trainer.fit(Module(), loader(), loader(8), ckpt_path=args.resume and f"{args.resume}/last.ckpt")
