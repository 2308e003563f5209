"""Serves the chat with a scripted model: python -m runfold.examples.support"""

import argparse
import os

import uvicorn

from runfold.examples.support.scripted import respond
from runfold.testing import ScriptedProvider

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    port = parser.parse_args().port
    with ScriptedProvider(respond) as provider:
        os.environ.update(OPENAI_BASE_URL=f"{provider.url}/v1", OPENAI_API_KEY="unused")
        uvicorn.run("runfold.examples.support.app:app", port=port)
