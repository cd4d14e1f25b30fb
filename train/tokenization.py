"""Training tokenizers. Both are byte-level BPE, which has no unknown token and trains the same way every time."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import islice

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from ..common.loading import END_OF_TEXT

LONGEST_ROW = 100_000  # characters that a classifier's tokenizer learns from


def _train(tokenizer: Tokenizer, texts: Iterable[str], vocab_size: int, special_tokens: list[str]) -> None:
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        max_token_length=64,
        special_tokens=special_tokens,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)


def _drop_rare_tokens(tokenizer: Tokenizer, rows: Iterable[str], min_rows: int) -> None:
    """Keep a merged token only if that many different rows form it, since a vocabulary is published."""
    if min_rows == 1:
        return
    model = json.loads(tokenizer.to_str())["model"]
    ids = model["vocab"]
    merges = model["merges"]
    parts: dict[int, list[int]] = defaultdict(list)  # of each merged token
    for left, right in merges:
        parts[ids[left + right]] += [ids[left], ids[right]]

    @cache
    def with_parts(token: int) -> frozenset[int]:
        return frozenset([token]).union(*map(with_parts, parts.get(token, ())))

    # A token is rare until enough rows have formed it. Bytes and special tokens never are.
    rows_of_rare: dict[int, set[int]] = {token: set() for token in parts}
    common = set(ids.values()) - set(parts)
    rows = iter(rows)
    while rows_of_rare and (batch := list(islice(rows, 256))):
        for row, encoding in zip(batch, tokenizer.encode_batch_fast(batch, add_special_tokens=False), strict=True):
            formed = set().union(*map(with_parts, set(encoding.ids) - common)) - common
            for token in formed:
                rows_of_rare[token].add(hash(row))
                if len(rows_of_rare[token]) >= min_rows:
                    common.add(token)
                    del rows_of_rare[token]
    kept = [token for token in sorted(ids, key=ids.get) if ids[token] in common]
    tokenizer.model = models.BPE(
        {token: index for index, token in enumerate(kept)},
        [(left, right) for left, right in merges if ids[left + right] in common],
    )


def train_lm_tokenizer(
    texts: Iterable[str], rows: Iterable[str], vocab_size: int, min_rows: int
) -> PreTrainedTokenizerFast:
    """A tokenizer of GPT-2's kind. `rows` are the same text, divided as `min_rows` counts it."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    _train(tokenizer, texts, vocab_size, [END_OF_TEXT])
    _drop_rare_tokens(tokenizer, rows, min_rows)
    special = dict.fromkeys(("bos_token", "eos_token", "pad_token"), END_OF_TEXT)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def train_classifier_tokenizer(rows: Sequence[str], vocab_size: int, min_rows: int) -> PreTrainedTokenizerFast:
    """A lower-casing tokenizer with BERT's special tokens and token types."""
    special = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    # A word is the same token whatever punctuation or space stands before it.
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.ByteLevel(add_prefix_space=True, use_regex=False)]
    )
    rows = [row[:LONGEST_ROW] for row in rows]
    _train(tokenizer, rows, vocab_size, list(special.values()))
    _drop_rare_tokens(tokenizer, rows, min_rows)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B:1 [SEP]:1", special_tokens=[("[CLS]", 1), ("[SEP]", 2)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)
