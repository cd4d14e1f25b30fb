"""The names that columns usually have, in this field's corpora and programs."""

import re
from typing import NamedTuple

from .cells import as_text, visible


def column_key(name: object) -> str:
    """A column's name without its case and what separates its words, so that `Word.Nr` and `word_nr` are one."""
    return re.sub(r"[\s_.-]+", "", visible(as_text(name)).casefold())


def is_among(name: object, names: tuple[str, ...]) -> bool:
    return column_key(name) in map(column_key, names)


class Role(NamedTuple):
    """What a column is for."""

    keyword: str  # the option that names it
    names: tuple[str, ...]
    rarer_names: tuple[str, ...] = ()  # These count only if no column has one of `names`.

    def candidates(self, chosen: str | None = None) -> list[str]:
        """The names to look for: the user's, or else all the usual ones."""
        return [chosen] if chosen else [*self.names, *self.rarer_names]


# Tables with a word a row.
WORD = Role("word_column", ("word",), ("ia_label",))
TEXT_ID = Role(
    "text_id_column",
    ("text_id",),
    ("item", "item_id", "item_nr", "item_number", "story", "story_id", "passage", "passage_id", "text_nr", "doc_id"),
)
PARTICIPANT = Role(
    "participant_column",
    ("participant", "participant_id", "subject", "subject_id", "subj", "worker_id"),
    ("subject_nr", "subj_id", "participant_nr", "pp_nr", "subid", "reader", "reader_id", "recording_session_label"),
)
POSITION = Role("position_column", ("position",))
# These are the position only if the data shows that they count the words.
COUNTERS = (
    *("word_number", "word_nr", "word_num", "word_no", "word_index", "word_idx", "word_pos", "word_position"),
    *("zone", "wnum", "ianum", "ia_id"),
)
CONDITIONS = ("condition", "cond")
LAYOUT_PREFIXES = ("line", "page", "screen", "region")  # of columns that divide a text without ending it

# Reading times. Natural Stories has its means both alone and beside each reader's time.
TIME = Role("time_column", ("time", "rt", "reading_time"), ("meanItemRT",))
FIRST_FIXATION = Role(
    "first_fixation_column", ("ia_first_fixation_duration", "first_fixation_duration", "first_fixation", "ffd")
)

# Tables with a text a row.
SENTENCE = Role("text_column", ("text", "sentence"))
WHOLE_STIMULUS = (*SENTENCE.names, "stimulus")
PROMPT = Role("text_column", ("prompt", "text", "np_text", "sentence"))
DOCUMENT = Role("text_column", ("text", "content", "sentence", "document", "body"))

# The items of an experiment.
ITEM = Role("item_column", ("item", "item_id", "item_nr", "item_number"))
CONDITION = Role("condition_column", CONDITIONS)
STIMULUS = Role("text_column", WHOLE_STIMULUS)
REGION_TEXT = Role("text_column", ("text", "words", "word", "content"))
GOOD_SENTENCE = Role("good_column", ("sentence_good", "good_sentence", "good", "grammatical", "acceptable"))
BAD_SENTENCE = Role("bad_column", ("sentence_bad", "bad_sentence", "bad", "ungrammatical", "unacceptable"))
SUITE = Role("suite_column", ("UID", "suite", "paradigm"))
PAIR_ID = ("pair_id", *ITEM.names)

# A classifier's tables.
SECOND_OF_PAIR = {
    "text": "text_pair",
    "premise": "hypothesis",
    "sentence1": "sentence2",
    "question1": "question2",
    "text1": "text2",
    "text_a": "text_b",
}
QUESTION_AND_ANSWER = ("question", "sentence")  # QNLI's pair. Each is also a name for a single text.
CLASSIFIED_TEXT = Role(
    "text_column",
    (*SECOND_OF_PAIR, "sentence", "content", "review", "tweet", "comment", "message", "document", "question"),
)
LABEL = Role("label_column", ("label", "labels", "class", "category", "target", "sentiment", "gold_label", "intent"))
