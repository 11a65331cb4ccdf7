import pytest

from weakshot.core.errors import UsageError
from weakshot.jobs.inputs.class_texts import (
    ClassText,
    read_class_texts,
    split_description,
    spoken,
    texts_for,
)


@pytest.mark.parametrize(
    ("label", "words"),
    [
        ("017.Black_footed_Tern", "Black footed Tern"),
        ("n02085620-Chihuahua", "Chihuahua"),
        ("GoldenRetriever", "Golden Retriever"),
        ("an_88", "an 88"),
        ("猫", "猫"),
        *((code, None) for code in ("n01440764", "class_3", "Class-12", "007", "c0")),
    ],
)
def test_labels_become_words_unless_they_are_codes(label, words):
    assert spoken(label) == ((words,) if words else ())


@pytest.mark.parametrize(
    "text",
    [
        "The raw root, not biscuits or tea.",
        "The raw root. No biscuits, no tea",
        "The raw root counts, but biscuits and tea don't count.",
        "The raw root, no biscuits or tea",
        "The raw root. Do not count biscuits or tea.",
        "The raw root (except biscuits, tea)",
        "Biscuits or tea are wrong; the raw root counts",
    ],
)
def test_a_description_is_split_into_what_counts_and_what_does_not(text):
    assert split_description(text.lower()) == ("the raw root", ("biscuits", "tea"))


def test_a_not_within_a_name_excludes_nothing():
    assert split_description("Forget-me-not flowers.") == ("Forget-me-not flowers", ())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'class,synonyms,description,not,Notes\nred_ginger,"root; rhizome",Raw,tea,x\n'),
        (
            "a.csv",
            "\ufeffClass;Synonyms;Description\r\nred_ginger;root, rhizome;Raw,\xa0not tea\r\n",
        ),
        (
            "a.jsonl",
            '{"class": "red_ginger", "synonyms": ["root", "rhizome"],'
            '"description": "Raw. Not tea."}',
        ),
    ],
)
def test_a_table_of_classes_reads_the_same_however_it_is_saved(tmp_path, name, content):
    (tmp_path / name).write_text(content, newline="")
    texts, unused = texts_for(["Red Ginger", "pea"], read_class_texts(tmp_path / name))
    wanted = ClassText(("red ginger", "root", "rhizome"), "Raw", ("tea",))
    assert (texts, unused) == ({"Red Ginger": wanted, "pea": ClassText(("pea",))}, [])


def test_imagenets_list_names_its_codes(tmp_path):
    (tmp_path / "a.txt").write_text("n01440764 tench, Tinca tinca\nn01443537 goldfish\n")
    texts, unused = texts_for(["n01440764"], read_class_texts(tmp_path / "a.txt"))
    assert (texts["n01440764"].names, unused) == (("tench", "tinca tinca"), ["n01443537"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("pea,green\n", "needs a header with `class`"),
        ("class,synonym\npea,green\n", "has the column 'synonym'"),
        ("class,description\npea,Raw, not soup\n", "line 2 has more cells"),
        ("class,name\npea,a\npea,b\n", "line 3 describes 'pea' a second time"),
        ("class,name\nleek,a\n", "describes 'leek', but the classes are 'pea'"),
    ],
)
def test_mistakes_are_named(tmp_path, content, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(UsageError, match=message):
        texts_for(["pea"], read_class_texts(tmp_path / "a.csv"))
