import csv
import io
import json
import pickle

import pytest

from nemo_rl.compat.python_parsers import SteppedUnpickler, is_field_too_large, is_unterminated_string


@pytest.mark.parametrize(("line", "expected"), [("a" * 11, True), ('"a"b', False)])
def test_a_cell_over_the_limit_is_told_from_a_stray_quote(line, expected):
    limit = csv.field_size_limit(10)
    try:
        with pytest.raises(csv.Error) as raised:
            next(csv.reader([line], strict=True))
    finally:
        csv.field_size_limit(limit)
    assert is_field_too_large(raised.value) is expected


@pytest.mark.parametrize(("text", "expected"), [('{"a": "b', True), ('{"a": b', False)])
def test_a_string_that_is_cut_short_is_told_from_other_errors(text, expected):
    with pytest.raises(json.JSONDecodeError) as raised:
        json.loads(text)
    assert is_unterminated_string(raised.value) is expected


def test_a_pickle_can_be_stepped_through():
    value = [{"a": 1}, {"a": 2}]
    unpickler = SteppedUnpickler(io.BytesIO(pickle.dumps(value)))
    stacks_before_dicts = [list(unpickler.stack) for opcode in unpickler.steps({}) if opcode == pickle.EMPTY_DICT]
    assert stacks_before_dicts == [[], [{"a": 1}]]
    assert unpickler.stack == [value]
