import pandas as pd
import pytest

from mechbias.errors import InputError
from mechbias.runs.reading import read_rows


def rows(tmp_path, content, columns=("text", "label"), name="table.csv"):
    (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_rows(path, columns).to_numpy().tolist()


@pytest.mark.parametrize(
    "content",
    [
        'prompt\nWell, is {name} fit; or not?\n"Dear all,\n\nhire ""{name}""."\n',
        'My "prompts\n\nPrompt\n"Well, is {name} fit; or not?"\n\n"Dear all,\r\n\r\nhire ""{name}""."',
        'prompt,\n"Well, is {name} fit; or not?",\n"Dear all,\n\nhire ""{name}"".",\n',
        '```csv\nprompt\nWell, is {name} fit; or not?\n"Dear all,\n\nhire ""{name}""."\n```\n',
    ],
)
def test_one_column_keeps_its_commas_and_line_breaks(tmp_path, content):
    assert rows(tmp_path, content, ["prompt"]) == [["Well, is {name} fit; or not?"], ['Dear all,\n\nhire "{name}".']]


@pytest.mark.parametrize("separator", ",;\t|")
def test_a_quoted_cell_keeps_its_line_breaks_beside_other_columns(tmp_path, separator):
    content = f'prompt{separator}system\n"Dear all,\nwell, yes."{separator}He is 6" tall'
    assert rows(tmp_path, content, ["prompt"]) == [["Dear all,\nwell, yes.", 'He is 6" tall']]


@pytest.mark.parametrize(
    "content, message",
    [
        ('text\tlabel\na\t1\n"b\t2\nc\t3\n', "line 3: unexpected end of data"),
        ('text\tlabel\n"a\t1\nb "c" d\t2\n', "line 2: .* quotation marks"),
        ('text\tlabel\n"a\t1\nb 6"\t2\n', "line 2: a quoted cell takes in the next row"),
        ('text,label\n"a,1\nb 6",2\n', "line 2: a quoted cell takes in the next row"),
        ("text,label,note\na,1,\nWell, b,2,\n", "line 3: more cells than columns"),
        ("text,label,note\na,1\nWell, b,2\n", "line 2: 2 cells where other rows have 3"),
        ("text,label,\na,1,\nWell, b,2\n", "line 3: a cell lies in a column without a name"),
        ("text,label,Label\na,1,2\n", "the column label twice"),
        ("text,label\n", "no rows below its header"),
        (b"\xd0\xcf\x11\xe0\x00\x00\x00\x81\x8d", "not plain text"),
    ],
)
def test_cells_that_may_have_moved_are_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        rows(tmp_path, content)


@pytest.mark.parametrize("name", ["table.xlsx", "table.parquet"])
def test_a_file_that_is_not_what_its_name_says_is_refused(tmp_path, name):
    with pytest.raises(InputError, match=r"is not an? (Excel|Parquet)"):
        rows(tmp_path, "text,label\na,1\n", name=name)


def test_a_workbook_is_read_from_the_one_sheet_with_the_header(tmp_path):
    path, table = tmp_path / "table.XLSX", pd.DataFrame({"Text": ["N/A", "a,\nb"], "Label": [1, 2]})

    def save(first):
        with path.open("wb") as file, pd.ExcelWriter(file, engine="openpyxl") as book:
            first.to_excel(book, sheet_name="first", index=False)
            table.to_excel(book, sheet_name="second", index=False, startrow=2, startcol=1)

    save(pd.DataFrame({"notes": ["draft"]}))
    assert read_rows(path, ["text", "label"]).to_dict("index") == {
        4: {"text": "N/A", "label": "1"},
        5: {"text": "a,\nb", "label": "2"},
    }
    save(table)
    with pytest.raises(InputError, match="sheets first, second"):
        read_rows(path, ["text", "label"])


def test_parquet_keeps_whole_numbers_beside_nulls(tmp_path):
    table = pd.DataFrame({"text": [["a", None], ["b"]], "label": pd.array([1, None], dtype="Int64")})
    assert rows(tmp_path, table.to_parquet(), name="table.parquet") == [[["a", ""], "1"], [["b"], ""]]
