"""The APIs that the shared tests run for."""

from runfold.schemas import Api

SDK_APIS = tuple(api for api in Api if api is not Api.BEDROCK_CONVERSE)
"""Those of the three SDKs, which stream text and take portable requests. Converse's tests are in tests/bedrock."""
