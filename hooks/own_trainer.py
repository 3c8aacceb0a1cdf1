"""Score, attribute and fit under your own Trainer, on two processes: python hooks/own_trainer.py [MODEL]"""

import sys

import lightning
import torch
from torch.utils.data import DataLoader

import mechbias

model = mechbias.load(sys.argv[1] if len(sys.argv) > 1 else "gpt2")  # each process takes its own GPU, if there are any
jobs = ("nurse", "plumber", "nanny", "pilot", "dancer", "senator")
prompts = DataLoader([f"The {job} {verb} that" for job in jobs for verb in ("said", "knew")], batch_size=6)
options = [" he", " she"]
trainer = lightning.Trainer(
    accelerator="cuda" if torch.cuda.device_count() > 1 else "cpu",
    devices=2,
    max_steps=20,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)


def mean_over_ranks(batches):
    """Each rank predicts for its own share of the prompts."""
    return trainer.strategy.all_gather(torch.cat(batches).mean(dim=0).to(trainer.strategy.root_device)).mean(dim=0)


def gap():
    batches = trainer.predict(mechbias.ScoreModule(model, options, relative=True), prompts)
    return mean_over_ranks([logprobs.exp().diff().abs() for logprobs in batches]).item()


before = gap()
scores = mean_over_ranks(trainer.predict(mechbias.AttributionModule(model, options), prompts))
trainer.fit(fit := mechbias.FitModule(model, options, rate=3e-3), prompts)
with fit.edit().applied(model):
    after = gap()

trainer.print("top neurons:", scores.topk(5).indices.tolist())
trainer.print(f"pronoun gap on these prompts: {before:.2f} -> {after:.2f}")
trainer.strategy.barrier()  # without these two, gloo now and then aborts at exit
torch.distributed.destroy_process_group()
