import csv
import gzip
import math

import openpyxl
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from cogformers.common import files
from cogformers.common.options import InputOptions
from cogformers.errors import InputError
from cogformers.tabular.cells import numbers
from cogformers.tabular.reader import open_table
from cogformers.tabular.writer import write_table

WORDS = ['"Why', 'not?"', "NA", "null", "1e3", "007", "café", "=1+1", "a, b; c", '"so"']
ROWS = [[word, str(index)] for index, word in enumerate(WORDS)]
FRAME = pd.DataFrame(ROWS, columns=["word", "time"])
BARE = "word\ttime\n" + "".join(f"{word}\t{time}\n" for word, time in ROWS)


def read(path, content=None, **options):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    table = open_table(path, ["word"], InputOptions.parse(options))
    return table.frame()[[table.column(name) for name in ("word", "time")]].to_numpy().tolist()


@pytest.mark.parametrize(
    ("name", "content"),
    {
        "bare.tsv": BARE,
        "pandas.tsv": FRAME.to_csv(sep="\t", index=False),
        "all quoted.tsv": FRAME.to_csv(sep="\t", quoting=csv.QUOTE_ALL),
        "r.tsv": '"word"\t"time"\n'
        + "".join(f'"{t}"\t"{w.replace(chr(34), chr(92) + chr(34))}"\t{t}\n' for w, t in ROWS),
        "données é.csv": FRAME.to_csv(),
        "semicolons.csv": FRAME.to_csv(sep=";", index=False).encode("utf-8-sig"),
        "crlf.tsv": BARE.replace("\n", "\r\n"),
        "cr.tsv": BARE.replace("\n", "\r"),
        "title.csv": 'The "word" list, 2024\n\n' + FRAME.to_csv(index=False) + ",\n\n",
        "header.tsv": BARE.replace("word\ttime", " Word \tTIME\t", 1).replace("\nNA", "\n\n\t\nNA"),
        "one word title.csv": "Word\n" + FRAME.to_csv(index=False),
        "wrapped header.csv": FRAME.assign(**{"Rating\n(1-5)": 1})[["word", "Rating\n(1-5)", "time"]].to_csv(),
        "unicode.txt": BARE.encode("utf-16"),
        "row names.tsv": "word\ttime\n" + "".join(f"{t}\t{w}\t{t}\n" for w, t in ROWS),
        "write.table.txt": '"word" "time"\n'
        + "".join(f'"{t}" "{w.replace(chr(34), chr(92) + chr(34))}" {t}\n' for w, t in ROWS),
        "array.json": FRAME.to_json(orient="records", indent=1),
        "a.TSV.gz": gzip.compress(BARE.encode()),
        "a.jsonl": FRAME.to_json(orient="records", lines=True) + "\n",
    }.items(),
    ids=lambda value: value if len(value) < 20 else "",
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path / name, content) == ROWS


@given(
    cells=st.lists(st.text('ab "\t\n,;\\', min_size=1, max_size=5), min_size=1, max_size=5),
    delimiter=st.sampled_from("\t,;"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_pandas_writes_is_never_misread(tmp_path_factory, cells, delimiter, quoting):
    # A cell with both the delimiter and a line break can spell the same bytes as rows of a corpus with bare marks.
    assume(quoting == csv.QUOTE_ALL or not any({delimiter, "\n"} <= set(cell) for cell in cells))
    frame = pd.DataFrame({"word": cells, "time": "1"})
    content = frame.to_csv(sep=delimiter, quoting=quoting, index=False)
    assert read(tmp_path_factory.getbasetemp() / "property.csv", content) == frame.to_numpy().tolist()


@pytest.mark.parametrize("words", [['"Why', "so", 'late?"'], ['"Hello"', "he"], ['"', "a", '"'], ['"Why', "so"]])
def test_bare_marks_that_happen_to_pair_up_are_still_text(tmp_path, words):
    content = "time\tword\n" + "".join(f"1\t{word}\n" for word in words)
    assert read(tmp_path / "a.tsv", content) == [[word, "1"] for word in words]


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        ('word\ttime\n"Well,"\t1\n', "`quoting", {"quoting": "none"}),
        ('word,time\n"Why,1\nso,2\n', "`quoting='none'`", {"quoting": "none"}),
        ('word,time\n"Why,1\nso",2\n', "`quoting", {"quoting": "none"}),
        ("word,time\ncafé,1\n".encode("cp1252"), "`encoding", {"encoding": "cp1252"}),
    ],
)
def test_an_unclear_file_names_the_option_that_settles_it(tmp_path, content, message, options):
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.csv", content)
    assert read(tmp_path / "a.csv", **options)[0][1] == "1"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "word,time\nwell,then,1\n", "Row 1 .* has 3 cells"),
        ("a.csv", "word,time,time\n", "two columns named 'time'"),
        ("a.csv", "token,rt\n", "no column 'word'. It has 'token', 'rt'"),
        ("a.csv", "id,body,kind\n1,so,word\n", "It has 'id', 'body', 'kind'"),
        ("a.jsonl", '{"word": "cut \\ud83d"}', "Line 1"),
        ("a.csv", "", "It has nothing"),
        ("a.csv.gz", gzip.compress(BARE.encode())[:-9], "not a whole gzip"),
        ("a.jsonl", '{"word": "a"}\n[1]\n', "Line 2"),
        ("a.parquet", "word", "not a Parquet"),
        ("a.xlsx", "word", "not an xlsx"),
        ("a.csv", "word,time\n" + "x" * 2000, "Line 2 .* longer than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_broken_files_are_named(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(files, "MAX_LINE", 1000)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, content)


def test_workbooks_with_a_title_and_several_sheets(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as book:
        FRAME[:3].to_excel(book, sheet_name="one", startrow=2, startcol=1)
        FRAME[3:6].to_excel(book, sheet_name="two")
    with pytest.raises(InputError, match="`sheet"):
        read(path)
    assert read(path, sheet="one") == ROWS[:3]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.5", "NA", ".", "", " 2e2 ", 3], [1.5, math.nan, math.nan, math.nan, 200, 3]),
        (["312,5", "359,386", "1.204,25"], [312.5, 359.386, 1204.25]),
        (["1,204.5", "1,300"], [1204.5, 1300]),
        (["0,125", "1 204,5", "−2"], [0.125, 1204.5, -2]),
        (["359.386", "360", "-Inf"], [359.386, 360, math.nan]),
    ],
)
def test_numbers(cells, expected):
    assert numbers(pd.Series(cells)).tolist() == pytest.approx(expected, nan_ok=True)


def test_unclear_numbers():
    with pytest.raises(InputError, match="`decimal"):
        numbers(pd.Series(["1,204", "300"]))
    with pytest.raises(InputError, match="may mark thousands"):
        numbers(pd.Series(["1.204", "873", "640"]))
    assert numbers(pd.Series(["1.204", "873"]), ",").tolist() == [1204, 873]
    assert numbers(pd.Series(["1,204"]), ",")[0] == 1.204
    for cells in (["fast"], ["1.5", "2,5"]):
        with pytest.raises(InputError, match="not a number"):
            numbers(pd.Series(cells))


@pytest.mark.parametrize("suffix", ["csv", "tsv", "tsv.gz", "jsonl", "parquet", "xlsx"])
def test_output_keeps_words_exactly(tmp_path, suffix):
    write_table([FRAME[:4], FRAME[4:]], tmp_path / f"a.{suffix}")
    assert read(tmp_path / f"a.{suffix}") == ROWS


def test_spreadsheets_get_no_formulas(tmp_path):
    frame = pd.DataFrame({"word": ["=1+1", "@x", "-a", "-1.5", "'--"], "time": "1"})
    write_table(frame, tmp_path / "a.csv")
    write_table(frame, tmp_path / "a.xlsx")
    assert pd.read_csv(tmp_path / "a.csv").word.tolist() == ["'=1+1", "'@x", "'-a", "-1.5", "''--"]
    assert [word for word, _ in read(tmp_path / "a.csv")] == frame.word.tolist()
    assert openpyxl.load_workbook(tmp_path / "a.xlsx").active["A2"].data_type == "s"


def test_a_failed_write_leaves_the_old_file(tmp_path):
    def chunks():
        yield FRAME
        raise KeyboardInterrupt

    (tmp_path / "a.tsv").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_table(chunks(), tmp_path / "a.tsv")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("cells", [["two\nlines", "ok"], ["Good, really", "", "a\tb"], ['"so"', "x; y"]])
def test_a_csv_with_one_column(tmp_path, cells):
    pd.DataFrame({"text": cells}).to_csv(tmp_path / "a.csv", index=False)
    assert open_table(tmp_path / "a.csv", ["text"], InputOptions()).frame().text.tolist() == cells


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_output_keeps_long_numbers_and_carriage_returns(tmp_path, suffix):
    write_table(
        pd.DataFrame({"word": ["a\rb", "c"], "time": [2**62 + 1, None]}, dtype=object), tmp_path / f"a.{suffix}"
    )
    back = pd.read_csv(tmp_path / f"a.{suffix}", sep="," if suffix == "csv" else "\t", dtype=str, keep_default_na=False)
    assert back.to_numpy().tolist() == [["a\rb", str(2**62 + 1)], ["c", ""]]
