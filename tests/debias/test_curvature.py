import numpy as np
import torch

from mechbias.debias.curvature import DAMPING, Whitener, whiteners
from mechbias.edits.operations import LowRank
from mechbias.model.engine import Job
from mechbias.model.head import Head
from mechbias.model.sites import attached


def test_a_whitener_is_the_damped_inverse_square_root():
    torch.manual_seed(0)
    samples = torch.randn(20_000, 16) * torch.tensor([30.0, 8.0, *[1.0] * 14]) @ torch.linalg.qr(torch.randn(16, 16))[0]
    whiten = Whitener.of(samples, samples.norm(dim=1), 1.0)
    moment = samples.T @ samples
    moment = moment / moment.diagonal().mean() + DAMPING * torch.eye(16)
    torch.testing.assert_close(whiten(whiten(moment)), torch.eye(16), atol=0.05, rtol=0)


def test_a_whitened_change_costs_about_the_divergence_that_its_size_promises(real):
    model, name = real("gpt2"), "blocks.6.mlp.out"
    torch.manual_seed(0)
    tokens = torch.randint(300, 5000, (16, 24))

    def logits(rows=tokens):
        return model(rows).flatten(0, 1)

    reading, writing = whiteners(model, [name], logits, [tokens], 0)[name]
    down, up = torch.randn(16, 3072), 0.002 * torch.randn(16, 768)
    change = LowRank(f"{name}.hook_out", f"{name}.hook_in", reading(down), writing(up).T, torch.zeros(768))
    before = logits().log_softmax(dim=1)
    with attached(model, change.hooks()):
        divergence = torch.kl_div(logits().log_softmax(dim=1), before, log_target=True).sum(dim=1).mean()
    assert 0.25 < divergence / (up.square().sum() / 2) < 4


def test_running_out_of_memory_halfway_through_a_pass_leaves_nothing_behind(llama):
    tokens, name = torch.randint(5, 1200, (8, 12), generator=torch.Generator().manual_seed(0)), "blocks.0.mlp.out"

    def logits(rows):
        job = Job.of(llama, list(map(tuple, rows.tolist())), np.arange(len(rows)), np.full(len(rows), 11))
        return Head.of(llama).logits(job.states())

    def at_most_four_rows(activation):
        if (activation.shape[0] * activation.shape[1]) > 4 * 12:
            raise torch.OutOfMemoryError

    expected = whiteners(llama, [name], logits, tokens.split(4), 0)[name]
    with attached(llama, [("blocks.1.mlp.hook_post", at_most_four_rows)]):
        found = whiteners(llama, [name], logits, [tokens], 0)[name]
    for ours, theirs in zip(found, expected, strict=True):
        identity = torch.eye(len(ours.directions))
        torch.testing.assert_close(ours(identity), theirs(identity))
