"""A workflow's folder, and a scripted provider that passes every probe."""

from runfold.rollout import Clients, Manifest, Router, route
from runfold.rollout.verifying.records import TEXT, record
from runfold.rollout.verifying.scripted import ProbeResponder
from runfold.rollout.verifying.verifier import verify
from runfold.testing import HttpError

APIS = {
    "gpt": "openai.responses",
    "claude": "anthropic.messages",
    "gemini": "gemini.generate_content",
    "chat": "openai.chat",
    "steps": "gemini.interactions",
}
_FOUND = {}


def down(status=503):
    """The SDKs would otherwise pause, and try again."""
    return HttpError(status, headers={"x-should-retry": "false"})


class World:
    def __init__(self, ledger, provider, folder):
        self.ledger, self.provider, self.folder, self.clients = ledger, provider, folder, Clients(ledger)
        self.probes = provider.responder = ProbeResponder()

    def write(self, required="", preferred="", targets=("gpt", "claude"), more="", model="m"):
        text = f'workflow = "refunds"\n[capabilities.required]\n{required}\n[capabilities.preferred]\n{preferred}\n'
        text += "".join(f'[targets.{name}]\napi = "{APIS[name]}"\nmodel = "{model}"\n' for name in targets)
        (self.folder / "manifest.toml").write_text(text + more)
        self.manifest = Manifest.load(self.folder)
        return self

    def verify(self, name="gpt", **options):
        return verify(self.ledger, self.manifest, name, self.clients, **options)

    def verified(self):
        """The probes are sent once for each target and set of needs. Later tests record what those found."""
        for name, target in self.manifest.targets.items():
            key = target.model_dump_json(), frozenset(each.fact for each in self.manifest.requirements)
            if key in _FOUND and self.provider.responder is self.probes:
                record(self.ledger, target, self.clients.host(target), _FOUND[key])
            else:
                facts = {fact: each for fact, each in self.verify(name).facts.items() if each.basis != "declared"}
                if self.provider.responder is self.probes:
                    _FOUND[key] = {fact: each for fact, each in facts.items() if fact in {TEXT, *key[1]}}
        self.provider.requests.clear()
        return self

    def route(self, request=None, **options):
        return route(self.ledger, self.manifest, request, **options)

    def router(self):
        return Router(self.ledger, self.manifest, self.clients)

    def asked(self):
        """The targets that requests went to, in order."""
        names = {api: name for name, api in APIS.items()}
        return [names[request.api] for request in self.provider.requests]
