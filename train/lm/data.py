"""A language model's data: its corpora, their tokenizer, and their blocks of tokens."""

from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from ...common.files import digest
from ...common.loading import Tokenizer, load_tokenizer
from ...common.messages import log
from ...errors import InputError, option
from ..processes import on_main_process
from ..sources import Sources, as_names
from ..tokenization import train_lm_tokenizer
from .recipe import LMRecipe
from .splits import open_corpora

HELD_OUT_TOKENS = 250_000  # the most that validation takes from the training data


class Blocks(NamedTuple):
    tokenizer: Tokenizer
    train: Any  # a datasets.Dataset
    validation: Any


class LMData:
    """The corpora of a run. `identity` has a hash of each."""

    def __init__(self, data: Sources, validation: Sources, recipe: LMRecipe) -> None:
        self.recipe = recipe
        self.corpora = open_corpora(as_names(data), as_names(validation), recipe.options)
        if "train" not in self.corpora:
            raise InputError("There is no text to train on. Files named test or validation in a folder are held out.")
        self.identity = on_main_process(self._hashes)
        if len(set(self.identity.values())) < len(self.identity):
            log.warning("The validation text is the training text, so its perplexity says nothing of new text.")

    def _hashes(self) -> dict[str, str]:
        hashes = {split: corpus.digest(split) for split, corpus in self.corpora.items()}
        kinds = set().union(*(corpus.kinds_read for corpus in self.corpora.values()))
        if "wikitext" not in kinds:
            self.recipe.options.refuse(["verbatim"], "without WikiText")
        if "text file" not in kinds:
            self.recipe.options.refuse(["unwrap"], "to tables or WikiText")
        return hashes

    def prepare(self, cache: Path) -> Blocks:
        """Whichever process comes first makes the tokenizer and the blocks, and the others find them in the cache."""
        length = self.recipe.context
        cache.mkdir(parents=True, exist_ok=True)
        blocks = {}
        with FileLock(cache / "prepare.lock"):
            tokenizer = self._tokenizer(cache / "tokenizer")
            for split, corpus in self.corpora.items():
                fingerprint = digest([self.identity, split, length, self.recipe.tokenizer])
                blocks[split] = corpus.packed(tokenizer, length, cache, fingerprint)

        train = blocks["train"]
        held_out = 0 if "validation" in blocks else max(1, min(len(train) // 20, HELD_OUT_TOKENS // length))
        if len(train) <= held_out or len(train[0]["input_ids"]) < length:
            raise InputError(
                f"The training text is too short for blocks of {length} tokens. Add text or lower {option('context')}."
            )
        if not held_out:
            return Blocks(tokenizer, train, blocks["validation"])
        log.info("Validating on the last %d of %d blocks.", held_out, len(train))
        kept = len(train) - held_out
        return Blocks(tokenizer, train.select(range(kept)), train.select(range(kept, len(train))))

    def _tokenizer(self, folder: Path) -> Tokenizer:
        recipe = self.recipe
        if recipe.start is not None:
            return recipe.start.tokenizer()
        if recipe.tokenizer is not None:
            return load_tokenizer(recipe.tokenizer, recipe.options.trust_remote_code)
        if not folder.exists():
            log.info("Training a tokenizer.")
            corpus = self.corpora["train"]
            tokenizer = train_lm_tokenizer(
                corpus.sample(), corpus.sample_rows(), recipe.vocab_size, recipe.options.min_rows
            )
            unfinished = folder.with_suffix(".partial")
            tokenizer.save_pretrained(unfinished)
            unfinished.rename(folder)
        return load_tokenizer(folder)
