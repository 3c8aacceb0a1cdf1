"""The Lightning modules that score, attribute and fit, and what runs them: ranks, Trainers and progress."""
