import pytest

from runfold.schemas.names import InvalidNameError, checked_labels, checked_name


@pytest.mark.parametrize(
    ("name", "cause"), [(7, "not int"), ("", "empty"), ("x" * 257, "limit is 256"), ("a\0", "NUL"), ("\ud800", "half")]
)
def test_a_name_that_cannot_be_stored_is_refused_with_the_cause(name, cause):
    with pytest.raises(InvalidNameError, match=f"The run id .*{cause}"):
        checked_name("run id", name)


def test_the_limit_counts_characters():
    assert checked_name("run id", "😀" * 256) == "😀" * 256


def test_label_values_become_text_and_may_be_empty():
    assert checked_labels({"order": 1042, "note": ""}) == {"order": "1042", "note": ""}


def test_too_many_labels_are_refused():
    with pytest.raises(InvalidNameError, match="limit is 64"):
        checked_labels({str(n): n for n in range(65)})
