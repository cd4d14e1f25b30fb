"""The error for faults that a user can mend."""


class InputError(ValueError):
    """Bad input or settings. The message names the cause and, where there is one, the remedy."""
