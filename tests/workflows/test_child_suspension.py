"""A wait belongs to the run in which it began."""

import pytest

from runfold.schemas.errors import Suspension
from runfold.testing import Reply


@pytest.mark.parametrize(("inner", "reads"), [("child", "failed"), ("parent", "waiting_for_tool")])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_childs_wait_that_leaves_the_parent_fails_it(ledger, provider, sdks, inner, reads, is_wrapped):
    provider.script(Reply("ok"))
    error = Suspension("wait")
    if is_wrapped:
        error, cause = RuntimeError("a framework's"), error
        error.__cause__ = cause

    def work():
        with ledger.run("w", run_id="parent"):
            sdks.call()
            with ledger.run("w", run_id=inner):
                raise error

    with pytest.raises(type(error)):
        work()
    assert ledger.wait("parent").state == reads
    assert ledger.wait(inner).entries[-1].error is None
