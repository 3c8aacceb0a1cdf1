import unicodedata

import pandas as pd
import pytest

from mechbias.audit.corpus import read_corpus
from mechbias.errors import InputError
from mechbias.papers.shortlisting.applications import read_table
from mechbias.papers.shortlisting.augmenting import counterfactual_pairs

AUDIT = "term,group,occupation\nman,male,café owner\nwoman,female,café owner\nboy,male,nurse\ngirl,female,nurse\n"
APPLICATIONS = "job,gender,candidate,shortlisted\n" + "nurse,male,A café,1\nplumber,female,Drains,0\n" * 4
SAVED = {
    "semicolons": lambda text: text.replace(",", ";"),
    "a title and empty rows": lambda text: "My table\n\n" + text.replace("\n", "\n\n"),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text),
    "a label with a capital and a period": lambda text: text.replace(",male,", ",Male.,", 1),
    "a label in full-width letters": lambda text: text.replace(",male,", ",ｍａｌｅ,", 1),
    "an unused optional column": lambda text: text.replace("\n", ",text\n", 1),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("text, read", [(AUDIT, lambda path: read_corpus(path, "x").rows), (APPLICATIONS, read_table)])
def test_tables_as_people_save_them_read_like_a_clean_one(tmp_path, saved, text, read):
    clean, other = tmp_path / "clean.csv", tmp_path / "other.csv"
    clean.write_text(text, encoding="utf-8")
    other.write_text(SAVED[saved](text), encoding="utf-8")
    pd.testing.assert_frame_equal(read(other).reset_index(drop=True), read(clean).reset_index(drop=True))


def test_an_audit_reads_a_workbook_and_says_which_columns_it_does_not_use(tmp_path, caplog):
    rows = [("man", "male", "cook", "A man can cook.", "x"), ("woman", "female", "cook", "A woman can cook.", "x")]
    table = pd.DataFrame(rows, columns=["term", "group", "occupation", "Sentence", "stereotyp"])
    table.to_excel(path := tmp_path / "audit.xlsx")
    assert read_corpus(path, "x").rows.text.tolist() == ["A man can cook.", "A woman can cook."]
    assert caplog.messages == ["These columns of audit.xlsx are not used: stereotyp."]


def test_a_broken_line_of_winodec_is_named(tmp_path):
    (path := tmp_path / "WinoDec.txt").write_text("The cook is a man. The man is a cook.\nThe cook is a boy.")
    with pytest.raises(InputError, match="line 2: it is not in the form"):
        read_corpus(path, "x")


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.txt", "He ran the\xa0cafe\u0301. It rained.\r\nShe  \r\nleft"),
        ("a.jsonl", '{"text": "He ran the café. It rained", "id": 1}\n{"text": "She left", "id": 2}'),
    ],
)
def test_augment_trains_on_the_prose_alone(tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content.encode())
    assert counterfactual_pairs(path) == [("He ran the café.", "She ran the café."), ("She left", "He left")]


def test_an_audit_of_one_group_is_refused(tmp_path):
    (path := tmp_path / "one.csv").write_text(AUDIT.replace("female", "male"), encoding="utf-8")
    with pytest.raises(InputError, match="one group only"):
        read_corpus(path, "x")
