"""Each cell of docs/reference/features.md rests on a test of that backend."""

import ast
import re

import pytest

import adapters
from adapters_tests import zoo
from adapters_tests.tools import ROOT, points, same_bits
from adapters_tests.zoo import function

X, _ = points(4)
PAGE = (ROOT / "docs" / "reference" / "features.md").read_text(encoding="utf-8")
COLUMNS = ["linen", "nnx", "haiku", "equinox", "keras", "treex", "torch", "module", "function"]

HELD_BY = {
    "Dropout and BatchNorm follow the mode": "test_dropout_follows_the_mode_the_key_and_the_row",
    "add_loss, add_metric": "test_added_losses_and_metrics_count_by_row_weight",
    "Your own loss_fn": "test_a_loss_that_calls_the_module_equals_the_hand_written_loop",
    "Constants by functools.partial": "test_partial_binds_constants_and_shared_arrays",
    "Another method": "test_another_method_predicts_with_the_same_weights",
    "inference= by layer": "test_a_part_named_in_inference_does_not_train_though_it_is_told_to",
    "A stage of a chain": "test_every_family_works_as_a_stage",
    "freeze": "test_frozen_layers_keep_their_bits_under_weight_decay",
    "ema": "test_the_average_follows_its_formula_over_two_fits",
    "accumulate_steps": "test_accumulating_gives_the_update_of_one_large_batch",
    "precision": "test_matrix_products_are_16_bit_and_the_rest_is_not",
    "remat": "test_every_kind_of_module_is_cut",
    "sharding": "test_every_family_ends_like_one_device",
    "Resuming after a kill": "test_kill_9_resumes_to_the_bits_of_an_unbroken_run",
    "load_weights": "test_weights_load_by_their_paths_from_other_tools",
    "Loading into shapes alone": "test_an_abstract_module_takes_weights_and_refuses_to_run_without",
    "LoRA": "test_a_step_follows_the_merged_form_and_moves_only_the_factors",
    "reference": "test_the_reference_stays_the_base_in_inference_mode",
    "metrics.Whole": "test_each_validation_scores_all_its_rows_and_training_none",
    "predict_batches": "test_each_batch_comes_with_its_outputs",
    "The row and line of a NaN": "test_a_loss_of_any_familys_module_names_its_line_and_row",
    "Examples of different lengths": "test_training_equals_a_loop_over_one_example_at_a_time",
    "Logits in chunks": "test_each_family_trains_as_on_all_logits",
    "Ensemble": "test_members_with_dropout_batchnorm_and_shuffling",
    "scikit-learn estimators": "test_a_clone_fits_the_same_and_joblib_keeps_the_fit",
    "deepcopy, pickling": "test_a_copy_trains_on_as_the_original_does",
    "Predicting from threads": "test_threads_that_all_begin_with_a_first_call_get_their_own_rows",
    "export": "test_every_family_is_served_at_any_batch_size",
    "ONNX, through jax2onnx": "test_onnx_runtime_predicts_as_the_model_does",
}


def table(title):
    """For each row's first cell without its markup, the other cells by family."""
    [(header, body)] = re.findall(rf"^\| {title} \|(.*)\n.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)
    assert [cell.strip(" `").lower()[:3] for cell in header.split("|")[:-1]] == [
        name.replace("torch", "pytorch")[:3] for name in COLUMNS
    ]
    rows = [re.sub(r"\]\(.*?\)|[\[`]", "", row).strip("| ") for row in body.splitlines()]
    cells = (row.split(" | ") for row in rows)
    return {first: dict(zip(COLUMNS, rest, strict=True)) for first, *rest in cells}


def names_of_tests_for_every_family():
    """Those that take the `family` fixture, and neither skip nor expect a failure."""
    for path in (ROOT / "adapters_tests").rglob("test_*.py"):
        text = path.read_text(encoding="utf-8")
        for node in ast.parse(text).body if "(family" in text else ():
            code = ast.unparse(node)
            if re.search(r"def test_\w+\(family", code) and not re.search(
                r"skip\(|xfail|jax_only", code
            ):
                yield node.name


def test_each_feature_has_a_test_that_runs_on_every_backend():
    features = table("Feature")
    assert features.keys() == HELD_BY.keys() and set(COLUMNS) == {*zoo.families(zoo.PACKAGES)}
    assert set(HELD_BY.values()) <= set(names_of_tests_for_every_family())
    assert all(cell != "no" for row in features.values() for cell in row.values())


def test_what_only_pytrees_have_is_refused_for_a_function():
    limited = {name for name, row in table("Feature").items() if row["function"] == "pytrees"}
    assert limited == {"Another method", "inference= by layer"}
    with pytest.raises(TypeError, match="has no methods"):
        adapters.Model(function.classifier(), method="encode")
    with pytest.raises(ValueError, match="matches no layer"):
        adapters.Model(function.classifier(), inference="norm").predict(X)


def seed_draws(make):
    models = [adapters.Model(make(), seed=seed) for seed in (0, 1)]
    for model in models:
        model.init(X)
    return not same_bits(*(model.params for model in models))


def loss_gets_own_object(make):
    kinds = []

    def loss(module, y_pred):
        kinds.append(type(module))
        return y_pred

    adapters.Model(make(), loss).test_on_batch(X)
    return issubclass(kinds[-1], adapters.Module) or not kinds[-1].__module__.startswith(
        "adapters."
    )


def shows_outputs(make):
    layers = adapters.Model(make()).summary(X).partition("(model)")[0]
    return "float32" in layers


@pytest.mark.costly
def test_the_differences_are_as_listed(family):
    name = family.__name__.rpartition(".")[2]
    forms = {"functions" if name == "function" else name: family.classifier}
    if name == "function":
        forms["pytrees"] = lambda: family.custom(lambda self, x: self.dense(x))
    probes = seed_draws, loss_gets_own_object, shows_outputs
    for (behaviour, row), probe in zip(table("Behaviour").items(), probes, strict=True):
        for form, make in forms.items():
            listed = row[name] in ("yes", form) or row[name].startswith("if not")
            assert probe(make) == listed, (behaviour, form)
