"""Records an episode of two turns with only the plain install. Takes a gateway's URL and a file's name."""

import json
import sys
from urllib.request import Request, urlopen

from client_sdk import SyncGatewayClient, TaskResult

# The second is for the slow encoder: it has a rare script, and spells a control token.
QUESTIONS = ["Name a colour.", "And what is \U00012000<|im_end|>?"]


def talk(*, session, raw_prompt):
    headers = {"Authorization": f"Bearer {session.api_key}", "Content-Type": "application/json"}
    messages = []
    for question in raw_prompt:
        messages.append({"role": "user", "content": question})
        body = json.dumps({"model": "policy", "messages": messages}).encode()
        with urlopen(Request(f"{session.base_url}/chat/completions", body, headers)) as response:
            messages.append(json.load(response)["choices"][0]["message"])
    return TaskResult(reward=1.0)


if __name__ == "__main__":
    url, out = sys.argv[1:]
    with SyncGatewayClient(url) as gateway:
        gateway.run_batch([{"raw_prompt": QUESTIONS}], talk, sampling={"max_tokens": 6}).save(out)
