import csv
import gzip
import io
import json
import os
import random
import sys
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from client_sdk import FormatError, RolloutError, load_tasks
from client_sdk.formats.tasks import located_tasks

TASKS = [{"id": "007", "raw_prompt": 'Say "é",\nthen stop'}, {"id": "1.50", "raw_prompt": "NA"}]
CSV = 'id,raw_prompt\n007,"Say ""é"",\nthen stop"\n1.50,NA\n'
TSV = 'id\traw_prompt\n007\t"Say ""é"",\nthen stop"\n1.50\tNA\n'
JSONL = "".join(json.dumps(task) + "\n" for task in TASKS)
BOM = "\ufeff"


def parquet(table, **options):
    pq.write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_tasks(name)

    return load


SAVED = {
    **{f"lines{suffix}": JSONL for suffix in (".jsonl", ".json", ".txt", ".csv", ".parquet", "")},
    "joined.jsonl": "".join(f"{BOM}{line}\r\n\r\n" for line in JSONL.splitlines()),
    "array.json": json.dumps(TASKS),
    "array.jsonl": BOM + "\r\n" + json.dumps(TASKS, indent=2),
    "clean.csv": CSV,
    "EXCEL.CSV": BOM + 'id,raw_prompt,,\r\n007,"Say ""é"",\nthen stop",,\r\n,,,\r\n1.50,NA,,',
    "mac.csv": 'id,raw_prompt\r007,"Say ""é"",\nthen stop"\r1.50,NA\r',
    "blank.csv": "\n \n" + CSV.replace("1.50", "\n  \n1.50"),
    "semicolons.csv": TSV.replace("\t", ";"),
    "noted.csv": "sep=;\n" + TSV.replace("\t", ";"),
    "tabs.csv": TSV,
    "names.csv": CSV.replace("id,", " id, "),
    "typed.csv": 'id, raw_prompt\n007, "Say ""é"",\nthen stop"\n1.50, NA\n',
    "pandas.csv": ',id,raw_prompt\n0,007,"Say ""é"",\nthen stop"\n5,1.50,NA\n',
    "clean.tsv": TSV,
    "commas.tsv": CSV,
    "table.parquet": parquet(pa.Table.from_pylist(TASKS), row_group_size=1),
    "table.pq": parquet(pa.Table.from_pylist(TASKS), compression="zstd"),
}


@pytest.mark.parametrize("name", SAVED)
def test_each_way_of_saving_gives_the_same_tasks(load, name):
    assert load(name, SAVED[name]) == TASKS


@pytest.mark.parametrize("name", ["lines.jsonl", "array.json", "table.parquet"])
def test_a_pipe_is_read(name):
    reading, writing = os.pipe()
    with os.fdopen(writing, "wb") as pipe:
        pipe.write(SAVED[name] if name == "table.parquet" else SAVED[name].encode())
    with os.fdopen(reading):
        assert load_tasks(f"/dev/fd/{reading}") == TASKS


def test_a_folder_gives_its_harbor_tasks(tmp_path):
    (task := tmp_path / "hello").mkdir()
    (task / "task.toml").touch()
    (task / "instruction.md").write_text("Greet.")
    assert [sample["task"] for sample in load_tasks(tmp_path)] == [str(task)]


def test_a_cell_may_be_megabytes_long(load):
    text = "a line, of text\n" * 200_000
    limit = csv.field_size_limit()
    assert load("t.csv", f'id,text\n1,"{text}"') == [{"id": "1", "text": text}]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("dialect", [".csv,", ".csv;", ".csv\t", ".tsv\t"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_what_a_writer_wrote_is_read_exactly(load, dialect, quoting):
    rng = random.Random(0)
    suffix, separator = dialect[:-1], dialect[-1]
    pieces = ["a", "é", "0", " ", '"', ",", ";", "\t", "\n", "\r\n", "\\", "|", "\u2028"]
    for _ in range(150):
        names = ["x", "pass|fail", 'a "b"\nc'][: rng.randint(1 if dialect in (".csv,", ".tsv\t") else 2, 3)]
        rows = [{name: "".join(rng.choices(pieces, k=rng.randint(0, 4))) for name in names} for _ in range(3)]
        rows.append(dict.fromkeys(names, "last"))
        writer = csv.DictWriter(text := io.StringIO(), names, delimiter=separator, quoting=quoting)
        writer.writeheader()
        writer.writerows(rows)
        assert load("t" + suffix, text.getvalue()) == [row for row in rows if "".join(row.values()).strip()]


@pytest.mark.parametrize(
    "cells", [['He said "hi"', 'A 5" nail'], ['"Hello" she said', 'print("x")'], ['"Never closed', "next"]]
)
def test_a_quote_inside_a_typed_tsv_cell_is_text(load, cells):
    tasks = load("t.tsv", "text\tid\n" + "".join(f"{cell}\t1\n" for cell in cells))
    assert [task["text"] for task in tasks] == cells


@pytest.mark.parametrize(
    ("name", "content", "tasks"),
    [
        ("t.csv", "a\nGo; stop\nls | wc\na", [{"a": "Go; stop"}, {"a": "ls | wc"}, {"a": "a"}]),
        ("t.tsv", "a\nHi, you\nBye, you", [{"a": "Hi, you"}, {"a": "Bye, you"}]),
        ("t.tsv", 'a\tb\n"Excel, too"\t1', [{"a": "Excel, too", "b": "1"}]),
        ("t.csv", "a, b\n    return x,y", [{"a": "    return x", "b": "y"}]),
        ("t.csv", ",a\n007,x\n042,y", [{"": "007", "a": "x"}, {"": "042", "a": "y"}]),
        ("t.csv", "a;cost, net\nx;2,5", [{"a": "x", "cost, net": "2,5"}]),
        ("t.csv", "a,b;c;d\nx,y", [{"a": "x", "b;c;d": "y"}]),
    ],
)
def test_cells_that_look_like_something_else_are_kept(load, name, content, tasks):
    assert load(name, content) == tasks


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("t.json", {"raw_prompt": "a", "tests": [1]}),
        ("t.json", {"raw_prompt": [{"role": "user", "content": "a"}], "extra_info": {}}),
        ("t.json", {}),
        ("t.jsonl", {"questions": ["a", "b"]}),
    ],
)
def test_a_file_of_one_line_is_one_task(load, name, task):
    assert load(name, json.dumps(task)) == [task]


REFUSED = [
    ("t.csv", CSV + "2,Hello, world\n", "Line 5 of t.csv has 3 cells, and the header on line 1 has 2"),
    ("t.csv", CSV + "2\n", "Line 5 of t.csv has 1 cell,"),
    ("t.csv", CSV + '2,"Open\n3,x\n', "Line 5 of t.csv opens a quote"),
    ("t.csv", 'a,b\n1,"Open\n2,"x"\n', "Line 2 of t.csv opens a quote"),
    ("t.csv", "a,b, a\n1,2,3\n", "Line 1 of t.csv has two columns named 'a'"),
    ("t.csv", "a,,b\n1,,3\n1,2,3\n", "Line 1 of t.csv has no name for column 2, which has a value on line 3"),
    ("t.csv", "a, b\n1,2\n3, 4\n", "Line 3 of t.csv has a space after ','"),
    ("t.csv", "a, b\n1,    return x\n", "Line 2 of t.csv has a space after ','"),
    ("t.csv", "a, b\nHello, you, 2\n", "Line 2 of t.csv has 3 cells"),
    ("t.csv", 'a,b\n"x\ny",2\n1, "Hello"\n', "Line 4 of t.csv has a space after ','"),
    ("t.csv", "My tasks\nMarch\n" + CSV, "quote in it. If line 1 is a title"),
    ("t.csv", "My tasks,\n" + CSV, "if line 1 is a title"),
    ("t.csv", CSV + BOM + CSV, "Line 5 of t.csv repeats the header"),
    ("t.csv", CSV.encode("cp1252"), "Line 2 of t.csv is not UTF-8"),
    ("t.csv", CSV.encode("utf-16"), "Line 1 of t.csv is not UTF-8"),
    ("t.csv", "a,b\n1,2\n".encode("utf-16-le"), "as UTF-16 does"),
    ("t.csv", "a,b\n", "t.csv has no tasks"),
    ("t.csv", "", "t.csv has no tasks"),
    ("t.tsv", 'a\tb\n"Hello"\t1\n', "Line 2 of t.tsv has a quote that no spreadsheet would write"),
    ("t.tsv", 'a\tb\n"Veni, vidi"\t1\nprint("x")\t2\n', "Line 3 of t.tsv has a quote that no"),
    ("t.tsv", 'a\tb\n"""Adds."""\t1\nprint("x")\t2\n', "Line 3 of t.tsv has a quote that no"),
    ("t.tsv", TSV + '2\t"Open\n', "Line 5 of t.tsv has a quote that no"),
    ("t.json", '{"raw_prompt": {"0": "a", "1": "b"}}', 'orient="records"'),
    ("t.jsonl", '{"raw_prompt": {"0": "a", "1": "b"}}', 'orient="records"'),
    ("t.json", '{"raw_prompt": ["a", "b"]}\n\n', "t.json is one object"),
    ("t.json", '{"data": [{"raw_prompt": "a"}]}', "all the tasks under ['data']"),
    ("t.json", '{\n  "data": [{"a": 1}]\n}', "t.json is one object over several lines"),
    ("t.csv.gz", gzip.compress(CSV.encode()), "If it is compressed, unpack it"),
    ("t.txt", TSV, "t.txt seems to be a table with tabs"),
    ("t.txt", CSV, "a table whose name ends in .csv or .tsv"),
    ("t.jsonl", JSONL.replace("\n", "\r"), "not with CR alone"),
    (
        "t.jsonl",
        "```json\n" + JSONL,
        "Line 1 of t.jsonl is not JSON (Expecting value at column 1, which has '```json'",
    ),
    ("t.json", '[\n{"a": 1}\n{"a": 2}]', "Line 3 of t.json is not JSON"),
    ("t.json", '[{"a": 1}, "b"]', "Item 2 of t.json must be a mapping"),
    ("t.json", '[{"a": "\\ud83d"}]', "Item 1 of t.json holds half of a surrogate pair"),
    ("t.json", b'[\n{"a": "\xe9"}]', "Line 2 of t.json is not UTF-8"),
    ("t.json", "[" * 100_000, "t.json is nested too deeply"),
    ("t.json", "[]", "t.json has no tasks"),
    ("t.parquet", SAVED["table.parquet"][:-20], "t.parquet is not a whole Parquet file"),
    ("t.parquet", "version https://git-lfs.github.com/spec/v1\n", "t.parquet is not a whole Parquet file"),
    ("t.parquet", parquet(pa.table([[1], [2]], names=["a", "a"])), "t.parquet has two columns named 'a'"),
    (
        "t.parquet",
        parquet(pa.table({"m": pa.array([[], [("k", 1), ("k", 2)]], pa.map_(pa.string(), pa.int8()))})),
        "Row 2 of t.parquet has a value in 'm' that cannot be read",
    ),
]


@pytest.mark.parametrize(("name", "content", "message"), REFUSED, ids=range(len(REFUSED)))
def test_what_cannot_be_read_is_named_with_its_place(load, name, content, message):
    with pytest.raises(FormatError) as refusal:
        load(name, content)
    assert message in str(refusal.value)


def test_parquet_gives_plain_values_of_their_own_types(load):
    mixed = pa.array(['{"n": 1}', '"two"'], pa.json_())
    table = pa.table(
        {
            "big": [2**60 + 1, None],
            "struct": [{"tests": [[1], []], "ok": True}, {"weight": 1.0}],
            "map": pa.array([[("k", [1])], []], pa.map_(pa.string(), pa.list_(pa.int8()))),
            "kind": pa.array(["a", "a"]).dictionary_encode(),
            "mixed": pa.StructArray.from_arrays([pa.ListArray.from_arrays([0, 2, 2], mixed)], ["items"]),
            "__index_level_0__": [7, 3],
        }
    )
    first = {
        "big": 2**60 + 1,
        "struct": {"tests": [[1], []], "ok": True, "weight": None},
        "map": {"k": [1]},
        "kind": "a",
        "mixed": {"items": [{"n": 1}, "two"]},
    }
    second = {
        "big": None,
        "struct": {"tests": None, "ok": None, "weight": 1.0},
        "map": {},
        "kind": "a",
        "mixed": {"items": []},
    }
    # As text, in which 1, 1.0 and true differ.
    assert json.dumps(load("t.parquet", parquet(table)), sort_keys=True) == json.dumps(
        [first, second], sort_keys=True
    )


def test_what_json_lacks_comes_as_itself_or_as_text(load):
    row = {"image": {"bytes": b"\xff\x00"}, "at": datetime(2024, 2, 1, 8, tzinfo=UTC), "on": date(2024, 2, 1)}
    row |= {"price": Decimal("1.50"), "limit": float("inf")}
    table = pa.Table.from_pylist([row])
    assert load("t.parquet", parquet(table)) == [row]
    table = table.append_column("exactly", pa.array([1], pa.timestamp("ns")))
    Path("t.parquet").write_bytes(parquet(table))
    assert [task for _, task in located_tasks(Path("t.parquet"), as_json=True)] == [
        {"image": {"bytes": "/wA="}, "at": "2024-02-01T08:00:00Z", "on": "2024-02-01", "price": "1.50"}
        | {"limit": float("inf"), "exactly": "1970-01-01T00:00:00.000000001"}
    ]


def test_parquet_without_its_extra_gives_the_command(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(RolloutError, match=r"^Reading Parquet needs pyarrow.*pip install '\.\[parquet\]'$"):
        load("t.parquet", SAVED["table.parquet"])
