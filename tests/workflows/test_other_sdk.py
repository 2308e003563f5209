"""An error of the SDK that served a call, as the application's own SDK would raise it."""

import anthropic
import openai
import pytest
from google.genai._interactions_continuation import ContinuationTimeoutError

from runfold.workflows.loop.other_sdk import as_error_of


@pytest.mark.parametrize("sdk", [openai, anthropic])
def test_googles_timeout_between_continuations_is_the_own_sdks(sdk):
    resource = sdk.Client(api_key="key").responses if sdk is openai else sdk.Client(api_key="key").messages

    assert isinstance(as_error_of(resource.create, ContinuationTimeoutError("Too late.")), sdk.APITimeoutError)
