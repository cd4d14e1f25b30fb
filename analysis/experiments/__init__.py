"""Designed experiments: predicted effects, minimal pairs and SyntaxGym suites."""
