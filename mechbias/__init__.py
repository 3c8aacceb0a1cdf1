"""Find where a language model's social bias lives, remove it, and measure the gain and the cost.

The names in __init__.pyi are imported on first use, since TransformerLens takes seconds and `--help` should not.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
