"""Pages keep the descriptions that the API's reference shows."""

import pytest

import runfold.server.app  # noqa: F401
from runfold.projections.views.pagination import Page

SUBCLASSES = [each for parametrised in Page.__subclasses__() for each in parametrised.__subclasses__()]


@pytest.mark.parametrize("page", SUBCLASSES, ids=lambda page: page.__name__)
def test_a_page_with_fields_of_its_own_reads_their_docstrings(page):
    assert page.model_fields["next"].description.startswith("The cursor")
    assert page.model_fields.keys() == Page.model_fields.keys() or page.model_config["use_attribute_docstrings"]
