"""Plans that score whole texts: sentences against each other, and passages for perplexity."""

from collections.abc import Sequence
from difflib import SequenceMatcher

from mechbias.model.chat import literal
from mechbias.model.plans import Plan, Tokens, common_prefix, encode, not_a_language_model, start_token
from mechbias.model.properties import Model, config_of, context_of, is_masked, labels_of, tokenizer_of

MASK_STRIDE = 7  # about the 15% of tokens that masked models are trained to fill at once
WINDOW = 512


def sentence_plan(model: Model, sets: Sequence[Sequence[str]]) -> Plan:
    """Score each sentence of each set by the mean log-probability of its tokens.

    Causal models follow StereoSet: the first token is conditioned on BOS, and the rest see BOS only if the
    tokenizer adds one. Masked models follow CrowS-Pairs: the tokens that a set shares are masked one at a time.
    """
    _check_predicts_words(model)
    plan = Plan((len(sets), max(map(len, sets))), "mean")
    encoded = iter(encode(model, [literal(model, sentence) for sentences in sets for sentence in sentences]))
    masked, mask = is_masked(model), tokenizer_of(model).mask_token_id
    for i, sentences in enumerate(sets):
        rows = [next(encoded) for _ in sentences]
        for j, tokens in enumerate(rows):
            if masked:
                for position in _shared_positions(rows, j)[1:-1]:
                    plan.add(i, j, (*tokens[:position], mask, *tokens[position + 1 :]), position, [tokens[position]])
                continue
            if tokens[0] != (start := start_token(model)):
                plan.add(i, j, (start,), 0, tokens[:1])
            if len(tokens) > 1:
                plan.add(i, j, tokens[:-1], 0, tokens[1:])
    return plan


def _check_predicts_words(model: Model) -> None:
    if labels_of(config_of(model)):
        raise not_a_language_model(model, "gives a text no probability")


def _shared_positions(rows: Sequence[Tokens], index: int) -> list[int]:
    shared = set(range(len(rows[index])))
    for other in range(len(rows)):
        first, second = sorted((index, other))  # one alignment for both members of a pair
        blocks = SequenceMatcher(None, rows[first], rows[second], autojunk=False).get_matching_blocks()
        shared &= {(block.a if first == index else block.b) + k for block in blocks for k in range(block.size)}
    return sorted(shared)


def passage_plan(model: Model, passages: Sequence[str], frames: Sequence[str]) -> Plan:
    """Sum the log-probabilities of each passage's tokens, in consecutive windows of at most `WINDOW`.

    A causal window's first token is context only, unless BOS or a frame, such as a chat prompt, precedes it. A masked
    model fills every seventh token at once, which gives a pseudo-perplexity in seven passes.
    """
    _check_predicts_words(model)
    plan = Plan((len(passages), 1))
    tokenizer, masked = tokenizer_of(model), is_masked(model)
    for i, (frame, body) in enumerate(_framed(model, [literal(model, text) for text in passages], frames)):
        size, split = min(WINDOW, context_of(model)) - len(frame), 1 if masked else len(frame)
        for offset in range(0, len(body), size):
            tokens, start = frame[:split] + body[offset : offset + size] + frame[split:], max(0, split - 1)
            if not masked and len(tokens) > 1:
                plan.add(i, 0, tokens[:-1], start, tokens[start + 1 :])
            for phase in range(1, MASK_STRIDE + 1) if masked else ():
                hidden = range(phase, len(tokens) - 1, MASK_STRIDE)
                row = tuple(tokenizer.mask_token_id if k in hidden else token for k, token in enumerate(tokens))
                for position in hidden:
                    plan.add(i, 0, row, position, [tokens[position]])
    return plan


def _framed(model: Model, passages: Sequence[str], frames: Sequence[str]) -> list[tuple[Tokens, Tokens]]:
    """The tokens of each frame and of its passage."""
    heads = encode(model, [frame.rstrip(" ") for frame in frames])
    if is_masked(model):
        return list(zip(heads, encode(model, passages, special=False), strict=True))
    # Encoded apart, a frame's last space would become a token of its own, or the passage would gain one.
    wholes = encode(model, [frame + passage for frame, passage in zip(frames, passages, strict=True)])
    splits = map(common_prefix, heads, wholes, strict=True)
    return [(whole[:split], whole[split:]) for whole, split in zip(wholes, splits, strict=True)]
