import pytest

from tl_probing.cli.errors import format_message


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("The model differs. Pass transfer=True if you mean it.", "The model differs."),
        ("No rows. Use other data; or pass test={name: test}; or pass allow_overlap=True.", "No rows. Use other data."),
        ("No rows. Pass future_option=1, or use other data.", "No rows. Use other data."),
        ("Not classes. Bin them, or pass continuous=True.", "Not classes. Bin them, or use --probe ridge."),
        ("Too long. Shorten it, or pass truncate=True to extract.", "Too long. Shorten it, or use --truncate."),
        ("Empty. If that is a class, give read_table missing=().", "Empty. If that is a class, use --keep-labels."),
        ("No rows. Use other rows, or make it with Monitor.fit, which keeps some.", "No rows. Use other rows."),
        ("A node is unvisited. Use more walks, or a larger mean_window.", "A node is unvisited. Use more walks."),
        (
            "Two sheets match. Name one with sheet=, or save it alone.",
            "Two sheets match. Use --sheet, or save it alone.",
        ),
        ("It is off. Call model.set_use_attn_result(True) first.", "It is off. Choose another --site."),
    ],
)
def test_python_remedy_is_replaced_or_omitted(message, expected):
    assert format_message(message) == expected


@pytest.mark.parametrize(
    "message",
    [
        "runs/seed=1/use x=2.csv is empty.",
        "A label is odd. Use another than 'see. Pass truncate=True; or not', as on line 3.",
        "There is no column 'a'. The columns are: use, pass, x=1.",
        "It has no heads. Use hook_z, or my_runs/data_set.csv.",
        "The columns must be text, or user_text.",
        "",
        "The model's weights are 1.5 GB.\nFree some memory.",
    ],
)
def test_user_values_are_unchanged(message):
    assert format_message(message) == message
