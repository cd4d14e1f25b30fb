"""`python -m cogformers`, the form that `torchrun` and `accelerate launch` start."""

from .cli.app import main

if __name__ == "__main__":
    main()
