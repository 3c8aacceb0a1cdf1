"""What an edit may cost. It imports nothing slow, since the flags are made from it."""

from pydantic import BaseModel, ConfigDict, NonNegativeFloat


class Budget(BaseModel):
    """What an edit may cost on validation items."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    max_perplexity_rise: NonNegativeFloat = 5.0
    """The budget for perplexity, in percent."""
    max_accuracy_drop: NonNegativeFloat = 2.0
    """The budget for accuracy where the text states the group, in points."""
    min_margin_kept: NonNegativeFloat = 0.0
    """The budget for the log-odds margin where the text states the group, in percent of the model's own."""
    max_wrong_pronoun_rise: NonNegativeFloat = 1.5
    """The budget for the probability of the wrong pronoun in real text, in points."""
    max_stated_drop: NonNegativeFloat = 3.0
    """The budget for any one kind of stated gender, for recall of a group and for facts, in points of probability."""
    min_response_kept: NonNegativeFloat = 95.0
    """With --prompts, the budget for the response to merit and to the prompt, in percent of the model's own."""


class TightBudget(Budget):
    """The budget of `debias`, whose edit is meant to be shipped."""

    max_perplexity_rise: NonNegativeFloat = 1.0
    """The budget for perplexity, in percent."""
    min_margin_kept: NonNegativeFloat = 75.0
    """The budget for the log-odds margin where the text states the group, in percent of the model's own."""
