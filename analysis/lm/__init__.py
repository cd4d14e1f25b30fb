"""Scoring texts with a causal language model."""
