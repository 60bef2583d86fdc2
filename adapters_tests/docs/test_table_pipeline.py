"""The example that takes a CSV file to a saved pipeline, and the files that spreadsheets write."""

import re
import runpy
import sys

import joblib
import pandas as pd
import pytest

from adapters_tests.docs.test_examples import run
from adapters_tests.tools import ROOT

EXAMPLES = ROOT / "examples"
PENGUINS = pd.read_csv(EXAMPLES / "penguins.csv")
ACCENTED = PENGUINS.replace("Adelie", "Adélie")
TEXT = ACCENTED.to_csv(index=False)
GERMAN = ACCENTED.to_csv(index=False, sep=";", decimal=",")
GROUPED = re.sub(r";(\d)(\d{3}),0;", r";\1.\2;", GERMAN)


@pytest.fixture
def read(tmp_path, monkeypatch):
    example = runpy.run_path(str(EXAMPLES / "table_pipeline.py"))

    def read(content, options=""):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        monkeypatch.setattr(sys, "argv", ["table_pipeline.py", str(path), *options.split()])
        x, y = example["read_table"](example["parse_options"]())
        return x.join(y)

    return read


@pytest.mark.costly
def test_the_saved_pipeline_names_penguins_without_the_examples_code(tmp_path):
    printed = run("table_pipeline.py", "--out", tmp_path / "pipeline.joblib")
    assert float(re.search(r"accuracy (\S+)", printed)[1]) > 0.95
    pipeline = joblib.load(tmp_path / "pipeline.joblib")
    assert (pipeline.predict(PENGUINS) == PENGUINS["species"]).mean() > 0.95
    assert list(pipeline.predict(PENGUINS[:1].assign(island="Elsewhere", sex=None))) == ["Adelie"]


@pytest.mark.costly
def test_a_number_is_predicted_in_its_own_unit_from_codes_and_flags(tmp_path):
    table = PENGUINS.assign(sex=PENGUINS["sex"] == "male").dropna(subset="body_mass_g")
    table.to_csv(tmp_path / "own.csv", index=False)
    options = ("--target", "body_mass_g", "--categories", "year", "--out", tmp_path / "mass")
    run("table_pipeline.py", tmp_path / "own.csv", *options)
    errors = joblib.load(tmp_path / "mass").predict(table) - table["body_mass_g"]
    assert errors.abs().mean() < 260


def case(name, *values):
    return pytest.param(*values, id=name)


@pytest.mark.parametrize(
    ("content", "complaint", "options"),
    [
        case("BOM and CRLF", TEXT.replace("\n", "\r\n").encode("utf-8-sig"), None, ""),
        case("semicolons", TEXT.replace(",", ";"), None, ""),
        case("spaces", TEXT.replace(",", " , "), None, "--sep ,"),
        case("empty rows and columns", TEXT.replace("\n", ",\n") + ",,,,,,,,\n", None, ""),
        case("an accent apart", TEXT.replace("é", "e\u0301", 1), None, ""),
        case("decimal commas", GERMAN, "row 1 .* '18,7'.*--decimal ,", "--decimal ,"),
        case("title", "Penguins;;;;;;;\n\n" + TEXT.replace(",", ";"), "title.*--skip", "--skip 2"),
        case("bare title", "Penguins of 2009\n" + TEXT, "title.*--skip", "--skip 1"),
        case("cp1252", TEXT.encode("cp1252"), "--encoding.*cp1252", "--encoding cp1252"),
        case("UTF-16", TEXT.encode("utf-16"), "--encoding.*utf-16", "--encoding utf-16"),
        case("own gaps", ACCENTED.to_csv(index=False, na_rep="?"), r"row 4 .*'\?'", "--missing ?"),
        case(
            "all at once",
            ("Pinguine;;;;;;;\n" + GROUPED).encode("cp1252"),
            "--encoding",
            "--encoding cp1252 --skip 1 --decimal , --thousands .",
        ),
    ],
)
def test_a_spreadsheets_file_gives_the_same_table_or_names_the_option_that_does(
    read, content, complaint, options
):
    if complaint:
        with pytest.raises(SystemExit, match=complaint):
            read(content)
    pd.testing.assert_frame_equal(read(content, options), ACCENTED, check_like=True)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        case("grouped digits", GROUPED, "--decimal ,", "'body_mass_g'.*'3.750'.*--thousands"),
        case("formula", TEXT.replace("40.3", "#DIV/0!"), "", "'bill_length_mm'.*row 3 .*#DIV/0!"),
        case("infinity", TEXT.replace("40.3", "inf"), "", "'bill_length_mm'.*row 3 .*'inf'"),
        case("spelling", TEXT.replace("Biscoe", "BISCOE.", 1), "", r"\['BISCOE.', 'Biscoe'\]"),
        case("a name short", TEXT.replace(",year", ""), "", "more cells than .* column names"),
        case("no rows", TEXT.splitlines()[0], "", "0 rows have a 'species'"),
        case("nothing", "", "", "is empty"),
        case("wrong target", TEXT, "--target mass", "no column 'mass', only .*'body_mass_g'"),
    ],
)
def test_what_would_be_misread_is_named(read, content, options, message):
    with pytest.raises(SystemExit, match=message):
        read(content, options)


def sleep_table(name, gap=""):
    rows = [f"{one},{one},{gap if i == 4 else i}" for i, one in enumerate([name, "Apnea"] * 5)]
    return "\n".join(["species,earlier,score", *rows, "Apnea,,10", ",Apnea,11"])


@pytest.mark.parametrize("name", ["None", "NA", "N/A", "n/a", "null", "NULL", "nan", "NaN", "<NA>"])
def test_a_name_that_pandas_takes_for_a_gap_is_kept(read, name):
    table = read(sleep_table(name))
    assert list(table["species"]) == [name, "Apnea"] * 5 + ["Apnea"]
    assert list(table["earlier"].fillna("gap")) == [name, "Apnea"] * 5 + ["gap"]


@pytest.mark.parametrize("mark", ["NA", "#N/A", "NULL", "nan"])
def test_the_mark_for_a_missing_number_is_a_gap_in_text_too(read, mark):
    table = read(ACCENTED.to_csv(index=False, na_rep=mark))
    pd.testing.assert_frame_equal(table, ACCENTED, check_like=True)


def test_the_mark_for_a_missing_number_stays_apart_from_empty_text(read):
    table = read("species,region,x\n" + "a,NA,1\nb,EU,NA\nc,,3\n" * 2)
    assert list(table["region"].fillna("gap")) == ["NA", "EU", "gap"] * 2


def test_a_target_that_holds_the_mark_for_a_missing_number_is_asked_about(read):
    content = sleep_table("NA", gap="NA")
    with pytest.raises(SystemExit, match=r"--missing 'NA'.*--categories 'species'"):
        read(content)
    assert list(read(content, "--missing NA")["species"]) == ["Apnea"] * 6
    assert list(read(content, "--categories species")["species"]).count("NA") == 5


@pytest.mark.parametrize("count", [1, 20])
def test_none_among_numbers_is_asked_about(read, count):
    content = "\n".join(
        ["species,x", *(f"{c},{i}" for i, c in enumerate(["None"] * count + [1, 2] * 3))]
    )
    with pytest.raises(SystemExit, match=r"'species' looks like numbers.*'None'"):
        read(content)
    assert list(read(content, "--missing None")["species"]) == [1, 2] * 3
    assert set(read(content, "--categories species")["species"]) == {"None", "1", "2"}
