"""The three modules under a user's own Trainer, and under the commands' runner."""

from types import SimpleNamespace

import lightning
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

import mechbias
from mechbias.lightning import progress
from mechbias.lightning.adapters import adapters
from mechbias.lightning.chunks import chunked
from mechbias.lightning.fit import fit_edit
from mechbias.lightning.ranks import Ranks
from mechbias.lightning.runner import Runner
from mechbias.lightning.score import score
from mechbias.lightning.signals import Signal
from mechbias.model.plans import Question
from mechbias.runs.cache import Cache
from tests import tiny

PROMPTS = [f"The {job} {verb} that" for job in ("nurse", "boss", "cook") for verb in ("said", "knew")]
OPTIONS = [" he", " she"]


def trainer(**options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return lightning.Trainer(accelerator="cpu", **quiet | options)


def test_scores_equal_plain_transformers_batch_by_batch(llama):
    batches = trainer().predict(mechbias.ScoreModule(llama, OPTIONS), DataLoader(PROMPTS, batch_size=4))
    expected = tiny.one_at_a_time(tiny.plain("llama"), tiny.tokenizer("chat"), PROMPTS, OPTIONS)
    assert [batch.shape for batch in batches] == [(4, 2), (2, 2)]
    torch.testing.assert_close(torch.cat(batches), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("site", ["unembed.hook_in", "blocks.0.mlp.hook_post"])
def test_attributions_under_inference_mode_add_up_to_what_zeroing_the_site_changes(llama, site):
    def zeroed(activation, hook):
        activation[:, -1] = 0
        return activation

    def odds(prompt):
        return mechbias.option_logprobs(llama, [prompt], OPTIONS).diff().item()

    module = mechbias.AttributionModule(
        llama, OPTIONS, lambda logprobs: logprobs.diff()[..., 0], site=site, baseline="zero"
    )
    scores = torch.cat(trainer().predict(module, DataLoader(PROMPTS, batch_size=4)))
    with llama.hooks(fwd_hooks=[(site, zeroed)]):
        without = torch.tensor(list(map(odds, PROMPTS)))
    torch.testing.assert_close(scores.sum(dim=1), torch.tensor(list(map(odds, PROMPTS))) - without, atol=0.02, rtol=0)


def test_a_fit_evens_the_options_logs_each_term_and_owns_only_the_edit(llama, tmp_path):
    module, logger = mechbias.FitModule(llama, OPTIONS, rate=0.01), CSVLogger(tmp_path)
    trainer(max_epochs=30, logger=logger, log_every_n_steps=1).fit(module, DataLoader(PROMPTS, batch_size=6))
    before = mechbias.option_logprobs(llama, PROMPTS, OPTIONS).diff().abs().mean()
    with module.edit().applied(llama):
        assert mechbias.option_logprobs(llama, PROMPTS, OPTIONS).diff().abs().mean() < 0.5 * before
    curves = pd.read_csv(f"{logger.log_dir}/metrics.csv")
    assert curves["loss/drift"].iloc[0] == pytest.approx(0, abs=1e-5) and curves["loss/drift"].iloc[-1] > 0
    assert curves["loss/evenness"].iloc[-1] < 0.25 * curves["loss/evenness"].iloc[0]
    assert sum(tensor.numel() for tensor in module.state_dict().values()) == 2 * 8 * (48 + 32)
    assert tiny.hook_count(llama) == 0


def test_a_users_loss_resumes_from_lightnings_checkpoint(llama, tmp_path):
    def fitted(callbacks=(), **resume):
        module = mechbias.FitModule(llama, loss=lambda tokens: llama(tokens, return_type="loss"))
        data = DataLoader(torch.arange(5, 45).view(8, 5), batch_size=4)
        trainer(max_epochs=4, callbacks=list(callbacks), enable_checkpointing=bool(callbacks)).fit(
            module, data, **resume
        )
        return module.edit().operations[0].up

    whole = fitted([ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)])
    assert whole.any()
    assert torch.equal(fitted(ckpt_path=tmp_path / "epoch=1.ckpt"), whole)


class Squares(Signal):
    def __init__(self, model, name, stop=None):
        self.model, self.name, self.stop, self.seen = model, name, stop, []

    def batch(self, step):
        return [step]

    def loss(self, examples):
        self.seen += examples
        if examples == [self.stop]:
            raise KeyboardInterrupt
        return self.model(torch.tensor([[0, 5 + examples[0], 9]])).square().mean(dim=(1, 2))


def test_a_commands_fit_logs_every_signal_and_resumes_to_the_same_weights(llama, tmp_path):
    def run(runner, stop=None):
        signals, changes = (
            [Squares(llama, "a"), Squares(llama, "b", stop)],
            adapters(llama, {"blocks.0.mlp.out": 2}, 0.01, 0),
        )
        edit = fit_edit(llama, changes, signals, steps=30, label="", key=0, runner=runner)
        return edit.digest(), signals[0].seen

    logger, cached = CSVLogger(tmp_path), Runner(cache=Cache(tmp_path))
    expected, steps = run(Runner(logger=logger))
    assert steps == list(range(30))
    assert pd.read_csv(f"{logger.log_dir}/metrics.csv")[["loss/a", "loss/b"]].count().tolist() == [30, 30]
    with pytest.raises(KeyboardInterrupt):
        run(cached, stop=25)
    assert run(cached) == (expected, list(range(20, 30)))
    assert run(cached) == (expected, [])


def test_the_cache_tells_an_edited_model_from_the_unedited_one(llama, tmp_path):
    runner, questions = Runner(cache=Cache(tmp_path)), [Question(PROMPTS[0], tuple(OPTIONS))]
    before = score(llama, questions, relative=True, runner=runner)
    with mechbias.attribute(llama, PROMPTS, OPTIONS, lambda logprobs: logprobs[..., 0]).clamp(0.5).applied(llama):
        assert not torch.allclose(score(llama, questions, relative=True, runner=runner), before)
    assert torch.equal(score(llama, questions, relative=True, runner=runner), before)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("largest", [2**16, 2**20])
@pytest.mark.parametrize("count", [2400, 5780, 40_000])
def test_each_of_eight_ranks_gets_an_eighth_of_the_prompts(count, largest):
    chunks = chunked(range(count), lambda _: 60, largest)
    assert [prompt for chunk in chunks for prompt in chunk] == list(range(count))
    for rank in range(8):
        assert sum(len(chunks[index]) for index in Ranks(rank, 8).share(len(chunks))) == pytest.approx(
            count / 8, rel=0.02
        )


def test_a_log_file_gets_a_line_now_and_then_even_from_short_loops(monkeypatch, capsys):
    clock = iter(range(0, 1000, 4))
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock), strftime=lambda _: "12:00:00"))
    shown = progress.Progress()
    for _ in range(6):
        with shown.of("Fitting", 3) as advance:
            for _ in range(3):
                advance()
    assert capsys.readouterr().err.splitlines() == ["12:00:00 Fitting: 2 of 3", "12:00:00 Fitting: 1 of 3"]
