"""Transformers with human-like resource limits. Importing the package registers them with the Auto classes."""

import sys
from pathlib import Path

__all__ = [
    "LimitedMemoryConfig",
    "LimitedMemoryForCausalLM",
    "LimitedMemoryModel",
    "TCAConfig",
    "TCAForSequenceClassification",
    "TCAModel",
    "Variant",
    "WMGPT2Config",
    "WMGPT2ForCausalLM",
    "WMGPT2Model",
]

# Importing torch takes seconds. The command line checks its arguments first and imports what it needs afterwards.
if Path(sys.argv[0]).stem != "cogformers":
    from .common.loading import (
        LimitedMemoryConfig,
        LimitedMemoryForCausalLM,
        LimitedMemoryModel,
        TCAConfig,
        TCAForSequenceClassification,
        TCAModel,
        WMGPT2Config,
        WMGPT2ForCausalLM,
        WMGPT2Model,
    )
    from .common.variants import Variant
