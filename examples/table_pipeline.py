"""From a CSV file with categories and gaps to a tuned, saved scikit-learn pipeline.

Run: pip install pandas && python examples/table_pipeline.py
     python examples/table_pipeline.py houses.csv --target price --decimal , --skip 1

The default table is the Palmer penguins (CC0), collected by Kristen Gorman and the Palmer Station
LTER, and published by Allison Horst, Alison Hill and Kristen Gorman. See Gorman, Williams and
Fraser (2014), https://doi.org/10.1371/journal.pone.0090081.
"""

import argparse
import csv
import sys
from pathlib import Path

import jax
import joblib
import pandas as pd
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from adapters import nn
from adapters.sklearn import Classifier, Regressor

LEAST_ROWS = 5  # Of each class, so that every fold and the test rows have one.
# Among numbers these are gaps. Among text they may be names, and "None" may be a name or a 0.
GAPS = ["na", "n/a", "#n/a", "<na>", "nan", "null"]
LAYOUT = "If a title stands above the column names, pass --skip LINES; or name the --sep."


def network(n_outputs: int, width: int = 32) -> nn.Module:
    return nn.Sequential(nn.Linear(width), jax.nn.relu, nn.Linear(n_outputs))


def read_table(options: argparse.Namespace) -> tuple[pd.DataFrame, pd.Series]:
    """The features and the target. What looks misread ends the program, with the option to pass."""
    path, target = options.file, options.target
    layout = {"sep": options.sep, "skiprows": options.skip, "encoding": options.encoding}
    # pandas would take 3.750 for 3.75 even among decimal commas, and a class "None" for a gap.
    as_text = {"dtype": str, "keep_default_na": False, "skipinitialspace": True}
    try:
        table = pd.read_csv(path, engine="python", **as_text, **layout)
    except UnicodeError as error:
        sys.exit(f"{path}: {error}. Pass its --encoding: spreadsheets write cp1252 or utf-16.")
    except (pd.errors.ParserError, pd.errors.EmptyDataError, csv.Error) as error:
        sys.exit(f"{path} is empty or no table: {error}. {LAYOUT}")
    except (OSError, LookupError) as error:
        sys.exit(f"{path}: {error}")

    table = table.rename(columns=str.strip)
    for name in (target, *options.categories, *options.drop):
        if name not in table:
            sys.exit(f"{path} has no column {name!r}, only {list(table)}. Check --target. {LAYOUT}")
    if not isinstance(table.index, pd.RangeIndex):  # pandas makes an index of surplus cells.
        sys.exit(f"{path}: its rows have more cells than it has column names. Name every column.")
    names = sorted({target} | set(table) - set(options.drop))
    table = table[names].apply(lambda column: column.str.strip().str.normalize("NFC"))
    table = table.mask(table.isin(["", *options.missing])).dropna(how="all")
    x = pd.DataFrame({name: parsed(table[name].dropna(), options) for name in names}, table.index)
    # What this file writes for a missing number, it also writes for missing text.
    marks = {mark for name in names for mark in table[name][x[name].isna()].dropna()}
    text = [name for name in names if name not in options.categories]
    if target in text and len(unclear := x[target][x[target].isin(marks)]):
        sys.exit(
            f"{path}: {unclear.iloc[0]!r} marks gaps in another column, but may be a class of "
            f"{target!r}. Pass --missing {unclear.iloc[0]!r} if it is a gap there too, or else "
            f"--categories {target!r}."
        )
    x[text] = x[text].mask(x[text].isin(marks) & x[text].notna().all())  # Not beside other gaps.
    x = x.dropna(subset=target)
    y = x.pop(target)
    x = x.loc[:, x.nunique(dropna=False) > 1]
    if len(y) < LEAST_ROWS or x.empty:
        sys.exit(f"{path}: {len(y)} rows have a {target!r}, and {x.shape[1]} other columns vary.")
    return x, y


def parsed(cells: pd.Series, options: argparse.Namespace) -> pd.Series:
    """Numbers or categories. One odd cell must not turn the former into the latter."""
    marks = {".": "?", options.thousands or "?": "", options.decimal: "."}
    digits = cells.str.translate(str.maketrans(marks)).str.lower()
    numbers = pd.to_numeric(digits.replace({"true": "1", "false": "0"}), errors="coerce")
    is_named_class = cells.name == options.target and cells.name in options.categories
    is_gap = cells.str.lower().isin(GAPS) & numbers.notna().any() & (not is_named_class)
    odd = cells[~is_gap & ~(numbers.abs() < float("inf"))]
    if cells.name in options.categories:
        return (numbers if odd.empty else cells).astype("category")
    if odd.empty:
        return numbers
    where = f"{options.file}: column {cells.name!r}"
    has_only_none = numbers.notna().any() and set(odd) == {"None"}
    if has_only_none or cells[~is_gap].str.match(r"\W*\d").mean() > 0.5:
        sys.exit(
            f"{where} looks like numbers, but row {odd.index[0] + 1} below the names holds "
            f"{odd.iloc[0]!r}. Mend that, or say what it is: --decimal , for decimal commas, or "
            "--thousands, --missing, --categories or --drop."
        )
    names = cells.drop_duplicates()
    plain = names.str.normalize("NFKC").str.casefold().str.rstrip(".")
    if len(twins := plain[plain.duplicated()]):
        spellings = list(names[plain == twins.iloc[0]])
        sys.exit(f"{where} holds {spellings}. Spell them alike, or name it in --categories.")
    return cells


def summary(column: pd.Series) -> str:
    if pd.api.types.is_numeric_dtype(column):
        return f"{column.min():g} to {column.max():g}"
    names = sorted(map(str, column.dropna().unique()))
    return ", ".join(names) if len(names) <= 8 else f"{len(names)} categories"


def make_search(x: pd.DataFrame, *, classify: bool) -> GridSearchCV:
    numbers = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    # A gap is a category of its own, and rare or unseen categories share one column.
    categories = OneHotEncoder(min_frequency=5, handle_unknown="infrequent_if_exist")
    columns = make_column_transformer(
        (numbers, list(x.select_dtypes("number"))),
        (categories, list(x.select_dtypes(exclude="number"))),
    )
    settings = {"epochs": 60, "random_state": 0}
    if classify:
        net, prefix = Classifier(network, class_weight="balanced", **settings), "net__"
    else:
        net = TransformedTargetRegressor(
            Regressor(network, **settings), transformer=StandardScaler()
        )
        prefix = "net__regressor__"
    grid = {f"{prefix}module__width": [8, 64], f"{prefix}learning_rate": [0.001, 0.01]}
    pipeline = Pipeline([("columns", columns), ("net", net)])
    # Tables are often sorted, but train_test_split has shuffled these rows.
    return GridSearchCV(pipeline, grid, cv=3, error_score="raise")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add, several = parser.add_argument, {"nargs": "+", "default": []}
    add("file", nargs="?", default=Path(__file__).with_name("penguins.csv"), type=Path)
    add("--target", default="species", help="the column to predict: text, or 0 and 1, are classes")
    add("--out", default="pipeline.joblib", help="where to save the pipeline")
    add("--sep", help="what separates the cells; by default, found from the first line")
    add("--decimal", default=".", help="the decimal mark")
    add("--thousands", help="the mark between groups of digits")
    add("--skip", default=0, type=int, metavar="LINES", help="lines above the column names")
    add("--encoding", default="utf-8-sig", help="such as cp1252 or utf-16")
    add("--missing", **several, metavar="TEXT", help="what marks a gap in every column")
    add(
        "--categories",
        **several,
        metavar="COLUMN",
        help="columns to take as they are, such as codes",
    )
    add("--drop", **several, metavar="COLUMN", help="columns to leave out")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    sys.stdout.reconfigure(errors="backslashreplace")  # Not every terminal can show every name.
    x, y = read_table(options)
    classify = not pd.api.types.is_numeric_dtype(y) or set(y) == {0, 1}
    if classify and len(rare := y.value_counts().loc[lambda rows: rows.between(1, LEAST_ROWS - 1)]):
        sys.exit(
            f"Each class needs {LEAST_ROWS} rows, but {rare.index[0]!r} has {rare.iloc[0]}. Mend "
            "its spelling or remove it, as you should a row of totals or notes."
        )
    print(f"{len(y)} rows have a target. {y.name}: {summary(y)}")
    for name, column in x.items():
        print(f"  {name}: {summary(column)}; {column.isna().sum()} gaps")

    x, x_test, y, y_test = train_test_split(x, y, stratify=y if classify else None, random_state=0)
    search = make_search(x, classify=classify).fit(x, y)
    print("Best:", {name.split("__")[-1]: value for name, value in search.best_params_.items()})
    joblib.dump(search.best_estimator_, options.out)

    score = joblib.load(options.out).score(x_test, y_test)
    dummy = DummyClassifier() if classify else DummyRegressor()
    baseline = dummy.fit(x, y).score(x_test, y_test)
    metric = "accuracy" if classify else "R2"
    print(f"{options.out}: {metric} {score:.3f} on held-out rows; a constant gets {baseline:.3f}")
    if not score > baseline:
        sys.exit("The network did not learn.")


if __name__ == "__main__":
    main()
