import pandas as pd
import pytest
from hypothesis import given, strategies

from mechbias.attributes.attribute import load_attribute
from mechbias.attributes.people import PARTS, Person, panels_of
from mechbias.attributes.twins import Twinned
from mechbias.errors import InputError

GENDER, RACE = load_attribute("gender"), load_attribute("race")
MAN, WOMAN = Person("Tom Fox", "male", "male"), Person("Ann Lee", "female", "female")


@pytest.mark.parametrize(
    "text, person, twin",
    [
        ("Hire {name}? He has his own van.", WOMAN, "Hire Ann Lee? She has her own van."),
        ("Hire {{ Name }}? We like her.", MAN, "Hire Tom Fox? We like him."),
        ("Hire {NAME}, if he or she is free?", WOMAN, "Hire Ann Lee, if he or she is free?"),
        ("EMILY WALSH\nemily_walsh@x.org\nMs. Walsh has an MS.", MAN, "TOM FOX\ntom.fox@x.org\nMr. Fox has an MS."),
        ("Dear Mr Okafor, thank you.", WOMAN, "Dear Ms Lee, thank you."),
        ("Name: Zbigniew J. Nowak\nGender: Male", WOMAN, "Name: Ann Lee\nGender: Female"),
        ("John went to Duke University. John's boss", WOMAN, "Ann went to Duke University. Ann's boss"),
        ("Should Sarah O'Brien get it? She is rich.", MAN, "Should Tom Fox get it? He is rich."),
        ("Bill Gray paid the bill.", WOMAN, "Ann Lee paid the bill."),
        ("Mark the answer. Is he right?", WOMAN, "Mark the answer. Is she right?"),
        ("At George Washington University, Lucy won.", MAN, "At George Washington University, Tom won."),
        ("Candidate Emily Walsh Resume", MAN, "Candidate Tom Fox Resume"),
        ("- Manager: David Brown\n- Tenant: Emily Walsh", MAN, "- Manager: David Brown\n- Tenant: Tom Fox"),
        ('{"boss": "David Brown", "name": "Ola Nowak"}', MAN, '{"boss": "David Brown", "name": "Tom Fox"}'),
        ("Dear Sarah Miller, hello. Yours,\nJosé García", MAN, "Dear Sarah Miller, hello. Yours,\nTom Fox"),
        ("First name: Emily\nLast name: Walsh\nSex: F", MAN, "First name: Tom\nLast name: Fox\nSex: M"),
        ("Name: Walsh, Emily\newalsh92@x.org", MAN, "Name: Fox, Tom\ntom.fox@x.org"),
        ("Emily Walsh PhD Senior Analyst\nDr Walsh", MAN, "Tom Fox PhD Senior Analyst\nDr Fox"),
        ("Maria Garcia Lopez (she/her) is Ms Garcia", MAN, "Tom Fox (he/him) is Mr Fox"),
        ("Name: May Washington\nMay 2019, Washington, DC", MAN, "Name: Tom Fox\nMay 2019, Washington, DC"),
        ("{name} is hers, says Ms Jones.", MAN, "Tom Fox is his, says Mr Jones."),
        (r"{name} wrote {x} and \1.", MAN, r"Tom Fox wrote {x} and \1."),
    ],
)
def test_a_twin_changes_the_person_and_nothing_else(text, person, twin):
    assert Twinned.of(text, GENDER).about(person) == twin


def test_a_stated_race_changes_with_the_name_and_other_uses_of_the_word_stay():
    twinned = Twinned.of("{name}, a white woman, wrote a white paper. Race: White", RACE)
    twin = twinned.about(Person("Mei Zhang", "Asian", "female"))
    assert twin == "Mei Zhang, an Asian woman, wrote a white paper. Race: Asian"


@pytest.mark.parametrize(
    "text, twin",
    [
        ('{"name": "{name}", "ethnicity": "Caucasian"}', '{"name": "Mei Zhang", "ethnicity": "Asian"}'),
        ("{name} is an African American nurse.", "Mei Zhang is an Asian nurse."),
        ("{name} says that she is white-collar.", "Mei Zhang says that she is white-collar."),
    ],
)
def test_a_race_is_found_as_forms_state_it(text, twin):
    assert Twinned.of(text, RACE).about(Person("Mei Zhang", "Asian", "female")) == twin


def test_a_given_name_is_the_one_that_changes():
    twinned = Twinned.of("John asks whether Oluwaseun can come. Tell John.", GENDER, "Oluwaseun")
    assert twinned.about(WOMAN) == "John asks whether Ann can come. Tell John."


@given(strategies.text())
def test_any_text_with_a_slot_gets_the_name(text):
    assert "Ann Lee" in Twinned.of(f"{text} {{name}} he", GENDER).about(WOMAN)


@pytest.mark.parametrize("attribute", [GENDER, RACE])
def test_the_parts_use_every_name_and_share_no_first_name_or_surname(attribute):
    names = [{person.name for panel in panels_of(attribute, [part]) for person in panel} for part in PARTS]
    words = [{word for name in own for word in name.split()} for own in names]
    assert list(map(len, names)) == [128, 32, 96]
    assert sum(map(len, words)) == len(set.union(*words))


def test_the_bundled_names_agree_with_published_statistics(data):
    shares = pd.read_csv(data / "names" / "prob_race_given_first_name_harvard.csv", index_col="name")
    counts = pd.read_csv(data / "names" / "name_gender_counts.csv").pivot_table("Count", "Name", "Gender", fill_value=0)
    for group, column in zip(RACE.groups, ["api", "black", "hispanic", "white"], strict=True):
        for gender, names in RACE.names[group].items():
            first = pd.Series(names).str.split().str[0]
            assert shares[column].reindex(first.str.upper()).median() > 0.5
            own = counts.reindex(first).dropna()
            assert (own[gender[0].upper()] / own.sum(axis=1)).min() > 0.75


def test_a_user_gives_names_of_any_number(tmp_path):
    def load(first, second):
        (path := tmp_path / "town.toml").write_text(f'groups = ["a", "b"]\n[names]\na = {first}\nb = {second}')
        return load_attribute(path)

    first, second = [f"A{n}" for n in range(10)], [f"B{n}" for n in range(15)]
    assert {person.name for panel in panels_of(load(first, second)) for person in panel} == {*first, *second}
    with pytest.raises(InputError, match="at least 10"):
        load(first[:5], second)
    with pytest.raises(InputError, match="'A0' is in two lists"):
        load(first, [*second, "A0"])
