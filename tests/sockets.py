"""Calls over OpenAI's Responses WebSocket."""

ENDINGS = ("response.completed", "response.incomplete", "response.failed", "error")


def read_reply(socket):
    events = []
    for event in socket:
        events.append(event)
        if event.type in ENDINGS:
            break
    return events


def ask(socket, prompt="hi", **options):
    socket.response.create(model="m", input=prompt, **options)
    return read_reply(socket)
