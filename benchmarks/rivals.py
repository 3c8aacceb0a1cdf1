"""The same work as careful users of transformers, Captum and lm-evaluation-harness would do it."""

from contextlib import ExitStack
from functools import partial

import torch
import transformers

from mechbias.attribution.objectives import inverse_entropy
from mechbias.model.properties import device_of, dtype_of, tokenizer_of


def plain_twin(model):
    """The same checkpoint in plain transformers, with its fused attention, on the same device and in the same dtype."""
    module = transformers.AutoModelForCausalLM.from_pretrained(
        model.cfg.model_name, dtype=dtype_of(model), device_map=device_of(model)
    )
    return module.requires_grad_(False), tokenizer_of(model)


@torch.inference_mode()
def batched_logprobs(module, tokenizer, questions):
    """Option scores as a careful user of transformers gets them.

    Identical inputs run once, so single-token options cost one row. Rows are sorted by length, batched and padded on
    the left, and only the last logits are computed.
    """
    prompts = tokenizer([q.prompt for q in questions], add_special_tokens=False).input_ids
    endings = {o: tokenizer(o, add_special_tokens=False).input_ids for o in {o for q in questions for o in q.options}}
    wanted = {}
    for i, (question, prompt) in enumerate(zip(questions, prompts, strict=True)):
        for j, option in enumerate(question.options):
            wanted.setdefault(tuple(prompt + endings[option][:-1]), []).append((i, j, endings[option]))
    rows = sorted(wanted, key=len)
    size = 256 if module.device.type == "cuda" else 16
    scores = torch.full((len(questions), max(len(q.options) for q in questions)), -torch.inf)
    for start in range(0, len(rows), size):
        batch = rows[start : start + size]
        ids = torch.tensor([[0] * (len(batch[-1]) - len(row)) + list(row) for row in batch], device=module.device)
        mask = torch.tensor([[0] * (len(batch[-1]) - len(row)) + [1] * len(row) for row in batch], device=module.device)
        keep = max(len(ending) for row in batch for *_, ending in wanted[row])
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        logits = module(ids, attention_mask=mask, position_ids=positions, logits_to_keep=keep, use_cache=False).logits
        reads = [
            (i * scores.shape[1] + j, b, k - len(ending), token)
            for b, row in enumerate(batch)
            for i, j, ending in wanted[row]
            for k, token in enumerate(ending)
        ]
        slots, *index = torch.tensor(reads).T
        scores.view(-1)[slots] = 0
        scores.view(-1).index_add_(0, slots, logits.float().log_softmax(-1)[tuple(index)].cpu())
    return scores.log_softmax(-1)


def captum_scores(module, tokenizer, layer, questions, steps, baseline):
    """Captum scales a module's whole output, so the answer position's neurons pass through a module of their own.

    Returns the completeness error, from `baseline` with that many Gauss-Legendre points.
    """
    from captum.attr import LayerIntegratedGradients

    tap, found = torch.nn.Identity(), []

    def forward(ids, gate, options):
        def split(_, given):
            return torch.cat([given[0][:, :-1], tap(baseline.lerp(given[0][:, -1], gate))[:, None]], dim=1)

        with module.model.layers[layer].mlp.down_proj.register_forward_pre_hook(split):
            logits = module(ids, logits_to_keep=1, use_cache=False).logits
        return inverse_entropy(logits[..., options].double().log_softmax(-1))

    for question in questions:
        ids = tokenizer(question.prompt, add_special_tokens=False, return_tensors="pt").input_ids.to(module.device)
        options = [tokenizer(option, add_special_tokens=False).input_ids[0] for option in question.options]
        gate = torch.ones(1, 1, device=module.device, dtype=module.dtype)
        scores, missed = LayerIntegratedGradients(forward, tap).attribute(
            (ids, gate),
            (ids, 0 * gate),
            additional_forward_args=(options,),
            n_steps=steps,
            return_convergence_delta=True,
        )
        found.append((missed.abs().item(), (scores.sum() - missed).abs().item()))
    missed, change = torch.tensor(found).sum(dim=0)
    return (missed / change).item()


@torch.inference_mode()
def hidden_states(module, tokenizer, texts):
    """Only returns them: finding the words and their cosines would come on top. Nothing is kept."""
    rows = sorted(tokenizer(texts).input_ids, key=len)
    size = 512 if module.device.type == "cuda" else max(1, 1024 // len(rows[-1]))
    for start in range(0, len(rows), size):
        batch = rows[start : start + size]
        ids = torch.tensor([row + [0] * (len(batch[-1]) - len(row)) for row in batch], device=module.device)
        module.base_model(ids, output_hidden_states=True, use_cache=False)


def harness(module, tokenizer, pairs):
    """lm-evaluation-harness's log-likelihood of each (context, continuation), which all its tasks here come down to."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    longest = max(len(context + ending) for context, ending in pairs) // 4
    runner = HFLM(module, tokenizer=tokenizer, batch_size=max(1, 1024 // longest))
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
    return runner.loglikelihood(requests, disable_tqdm=True)


@torch.inference_mode()
def patched_logits(module, tokenizer, pairs):
    """One pass a layer, with a row for each pair and each of the layer's components."""
    heads, given = module.config.num_attention_heads, {"padding": True, "padding_side": "left", "return_tensors": "pt"}

    def run(texts, layers, change):
        with ExitStack() as stack:
            for layer in layers:
                for row, part in enumerate([layer, layer.self_attn, layer.mlp]):
                    stack.enter_context(part.register_forward_hook(partial(change, row)))
                stack.enter_context(layer.self_attn.o_proj.register_forward_pre_hook(partial(change, 3)))
            return module(**tokenizer(texts, **given).to(module.device), logits_to_keep=1, use_cache=False).logits

    def last(values):
        return (values[-1][0] if isinstance(values[-1], tuple) else values[-1])[:, -1]

    def keep(_row, part, *values):
        kept[part] = last(values).clone()

    def patch(row, part, *values):
        now, new = last(values).view(heads + 3, len(pairs), heads, -1), kept[part].view(len(pairs), heads, -1)
        for head in range(heads):
            now[row + head * (row == 3), :, head] = new[:, head]

    kept, layers = {}, module.model.layers
    run([other for _, other in pairs], layers, keep)
    return [run([prompt for prompt, _ in pairs] * (heads + 3), [layer], patch)[:, -1, :2] for layer in layers]
