"""The options of the analysis commands."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from msgspec import Meta

from ..common.options import Count, LoadingOptions, NotNegative, Seed, Whole, doc, keyword_of
from ..errors import InputError, option

MAX_SAMPLES = 100_000
MAX_LAGS = 20
MAX_NEXT_WORDS = 100
PAPER_CONVENTION = {"start_token": False, "boundary_correction": False, "stride": 1, "word_separator": " "}
PAPER_WINDOW = 511
LANGUAGE_MODEL_OPTIONS = (
    *("samples", "window", "past_training_context", "stride", "context_words", "start_token", "start_with"),
    *("boundary_correction", "batch_size", "precision"),
)
METHOD_COLUMNS = (  # what results record of how a model was scored
    *("source", "memory", "temperature"),
    *("revision", "window", "stride", "context_words", "start_token", "samples", "target_error", "seed"),
    *("boundary_correction", "convention", "dtype"),
)
WORD_TABLE_OPTIONS = ("text_id_column", "position_column", "participant_column", "trust_row_order", "word_separator")


class ScoringOptions(LoadingOptions, kw_only=True, frozen=True):
    """How a language model scores texts."""

    convention: Annotated[
        Literal["ours", "paper"], doc("paper scores, and excludes rows, as the working-memory paper's code does.")
    ] = "ours"
    samples: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_SAMPLES)] | None,
        doc("Noise samples to average over. An even number is best. By default 20 to 100, as a text needs."),
    ] = None
    seed: Annotated[Seed, doc("Seed of the noise, and of any folds.")] = 0
    window: Annotated[Count | None, doc("Tokens seen at once. By default, the most that all models learned.")] = None
    past_training_context: Annotated[bool, doc("Allow a noisy model a window longer than it was trained on.")] = False
    stride: Annotated[Count | None, doc("Tokens that a window moves by. The default is half of it.")] = None
    context_words: Annotated[Whole | None, doc("Let each word see only this many words before it.")] = None
    start_token: Annotated[bool, doc("Put a start token first, so that the first word is scored.")] = True
    start_with: Annotated[str | None, doc("That token. The default is what the model's documents start with.")] = None
    boundary_correction: Annotated[bool, doc("Charge the space after a word to that word.")] = True
    batch_size: Annotated[Count | None, doc("Most windows in a batch, for a model without noise.")] = None
    precision: Annotated[
        Literal["auto", "fp32"], doc("Of the arithmetic: auto takes bf16 for a model whose noise hides the rounding.")
    ] = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.start_with is not None and not self.start_token:
            raise InputError(
                f"{option('start_with')} needs a start token. Pass {option('start_token', True)} too, or leave it out."
            )

    def refuse(self, keywords: Iterable[str], reason: str) -> None:
        implied = PAPER_CONVENTION if self.convention == "paper" else {}
        super().refuse(
            [name for name in keywords if name not in implied or getattr(self, name) != implied[name]], reason
        )

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        """A convention changes the defaults of other options, and the user's own values still hold."""
        if values.get("convention") != "paper":
            return super().parse(values)
        defaults = {name: value for name, value in PAPER_CONVENTION.items() if name in cls.__struct_fields__}
        given = {keyword_of(name): value for name, value in values.items() if value is not None}
        return super().parse(defaults | given)


class WordTableOptions(ScoringOptions, kw_only=True, frozen=True):
    """How a table with a word a row makes up texts."""

    word_column: Annotated[str | None, doc("Column of the words. The default is word.")] = None
    text_id_column: Annotated[list[str], doc("Columns that together identify a text. The default is text_id.")] = []
    position_column: Annotated[str | None, doc("Column of a word's place in its text. The default is position.")] = None
    participant_column: Annotated[str | None, doc("Column of the participant, if words repeat for each.")] = None
    trust_row_order: Annotated[bool, doc("Skip the checks that the rows are whole texts in order.")] = False
    word_separator: Annotated[
        str | None, doc("What stands between all rows. By default a space, except at punctuation and unspaced scripts.")
    ] = None


class SurprisalOptions(WordTableOptions, kw_only=True, frozen=True):
    text_column: Annotated[str | None, doc("Column of the texts, in a table with a text a row.")] = None
    level: Annotated[
        Literal["word", "token", "sentence", "text"], doc("What gets a row. Sentences and texts get their totals.")
    ] = "word"
    region_column: Annotated[str | None, doc("Sum the words of each text over the regions in this column.")] = None
    unit: Annotated[Literal["bits", "nats"], doc("Unit of surprisal and entropy.")] = "bits"
    entropy: Annotated[bool, doc("Add the entropy of the prediction before and after each row.")] = False
    next_words: Annotated[
        int, Meta(ge=0, le=MAX_NEXT_WORDS), doc("Add this many of the likeliest words after each row.")
    ] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.text_column and self.word_column:
            raise InputError(
                f"A table has a text or a word a row, "
                f"so pass either {option('text_column')} or {option('word_column')}."
            )


class ReadingTimeOptions(WordTableOptions, kw_only=True, frozen=True):
    time_column: Annotated[list[str], doc("Columns of reading times. The default is time or rt.")] = []
    stimuli: Annotated[str | None, doc("Table with every word or sentence of the texts, if the data omits some.")] = (
        None
    )
    surprisal_column: Annotated[list[str], doc("Columns of ready surprisals, beside or instead of models.")] = []
    unit: Annotated[
        Literal["bits", "nats"] | None,
        doc("Unit of ready surprisals. The default is bits, unless the name has 'nats'."),
    ] = None
    frequency_column: Annotated[str | None, doc("Column of (log) frequencies, instead of wordfreq's.")] = None
    log_probabilities: Annotated[bool, doc("The ready columns hold log probabilities, not surprisals.")] = False
    language: Annotated[str | None, doc("Language of wordfreq's frequencies. English is recognised.")] = None
    covariate: Annotated[list[str], doc("Column to add to the baseline, of numbers or of categories.")] = []
    lagged_covariate: Annotated[list[str], doc("Column of numbers that belong to words, to add at every lag.")] = []
    where: Annotated[list[str], doc("Fit only the rows that meet a condition, such as 'correct=1' or 'trial>4'.")] = []
    reference: Annotated[str | None, doc("Model to test the others against, instead of each against each.")] = None
    lags: Annotated[
        Annotated[int, Meta(ge=0, le=MAX_LAGS)] | None,
        doc("Earlier words that predict a time. The default is 3; 2 with participants."),
    ] = None
    time_unit: Annotated[
        Literal["ms", "s", "other"] | None, doc("Unit of the times. Logarithms and residuals are other.")
    ] = None
    keep_zero_times: Annotated[bool, doc("Fit times of 0, as for words that are skipped.")] = False
    log_times: Annotated[bool | None, doc("Model log times. This is the default with participants.")] = None
    min_time: Annotated[NotNegative | None, doc("Exclude shorter times.")] = None
    max_time: Annotated[NotNegative | None, doc("Exclude longer times.")] = None
    exclude_sentence_edges: Annotated[bool, doc("Exclude the first and the last word of each sentence.")] = False
    exclude_punctuation: Annotated[bool, doc("Exclude words that begin or end with punctuation.")] = False
    first_fixation_column: Annotated[
        str | None, doc("Under the paper's convention: the first fixations, which must last 100 to 2,000 ms.")
    ] = None
    maze_correct_column: Annotated[
        str | None, doc("Under the paper's convention: whether a Maze answer was right. It must take 100 to 3,000 ms.")
    ] = None
    folds: Annotated[int, Meta(ge=2), doc("Folds of the cross-validation.")] = 10
    fold_by: Annotated[Literal["word", "text"], doc("The unit of the folds, intervals and tests.")] = "word"
    decimal: Annotated[Literal[".", ","] | None, doc("Decimal mark, where that is ambiguous.")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.convention != "paper" and (self.first_fixation_column or self.maze_correct_column):
            raise InputError(
                f"{option('first_fixation_column')} and {option('maze_correct_column')} "
                f"need {option('convention', 'paper')}."
            )


class ClassifiedTextOptions(LoadingOptions, kw_only=True, frozen=True):
    """Where a classifier finds its texts."""

    text_column: Annotated[str | None, doc("Column of the texts.")] = None
    pair_column: Annotated[str | None, doc("Column of the second text of a pair.")] = None


class PredictOptions(ClassifiedTextOptions, kw_only=True, frozen=True):
    all_scores: Annotated[bool, doc("Add a column with the probability of each label.")] = False


class EvaluateOptions(ClassifiedTextOptions, kw_only=True, frozen=True):
    label_column: Annotated[str | None, doc("Column of the labels.")] = None
    label_separator: Annotated[str | None, doc("What separates several labels in a cell.")] = None
    missing_label: Annotated[
        list[str], doc("A label whose rows are left out, instead of NA, NaN, NULL and the Hub's -1. Repeatable.")
    ] = []


class InspectOptions(ScoringOptions, kw_only=True, frozen=True):
    text: Annotated[str | None, doc("Plain text to colour and to measure attention on, instead of a built-in one.")] = (
        None
    )
    prompts: Annotated[str | None, doc("Table of labelled prompts, for the geometry of language models.")] = None
    data: Annotated[str | None, doc("Table of texts for classifiers. With labels it gives a reliability diagram.")] = (
        None
    )
    text_column: Annotated[str | None, doc("Column of the prompts or the texts.")] = None
    pair_column: Annotated[str | None, doc("Column of the second text of a pair.")] = None
    label_column: Annotated[str | None, doc("Column of the labels.")] = None
    label_value: Annotated[list[str], doc("Labels of prompts that form one class, against all others.")] = []
    label_separator: Annotated[str | None, doc("What separates several labels in a cell.")] = None
