"""Small Harbor tasks, and a scripted model that runs the command in their instruction."""

import json
import re
import shutil

from tests.protocols.clients import call_text, thinking

SOLVE = "echo 42 > /app/answer"
CHECK = '[ "$(cat /app/answer)" = 42 ] && echo 1 > $REWARD.txt || echo 0 > $REWARD.txt'
SEPARATE = 'artifacts = ["/app/answer"]\n[verifier]\nenvironment_mode = "separate"'


def write_task(folder, command=SOLVE, verifier=CHECK, config="", programs=None):
    """`$REWARD` in the verifier is its file, less the suffix. `programs` are put on the sandbox's PATH."""
    write_step(folder, command, verifier)
    (folder / "task.toml").write_text(config)
    (folder / "environment" / "programs").mkdir(parents=True)
    for name, text in (programs or {}).items():
        (folder / "environment" / "programs" / name).write_text(text)
        (folder / "environment" / "programs" / name).chmod(0o755)
    if SEPARATE in config:
        shutil.copytree(folder / "tests", folder / "environment" / "tests")
        (folder / "environment" / "tests" / "test.sh").chmod(0o755)
    return {"task": str(folder)}


def write_step(folder, command, verifier):
    (folder / "tests").mkdir(parents=True)
    (folder / "instruction.md").write_text(f"Run «{command}».")
    (folder / "tests" / "test.sh").write_text(f"#!/bin/bash\nREWARD=/logs/verifier/reward\n{verifier}\n")


def giving(numbers):
    return f"echo '{json.dumps(numbers)}' > $REWARD.json"


def policy(gateway):
    def reply(body):
        prompt = gateway.decode(body["input_ids"])
        command = re.search("«(.*?)»", prompt)[1]
        is_first = prompt.count("<|im_start|>assistant") == 1
        if "<tools>" in prompt:
            last = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
            text = call_text("bash", command=command if is_first else last)
        else:
            keys = [{"keystrokes": f"{command}\n", "duration": 0.5}] * is_first
            text = json.dumps({"analysis": "", "plan": "", "commands": keys, "task_complete": not is_first})
        # The tokenizer would not spell the thought letter by letter, so only the sampled ids can pass for it.
        before, _, after = thinking("THOUGHT").partition("THOUGHT")
        pieces = [before, *"Let me see.", f"{after}{text}<|im_end|>"]
        return [token for piece in pieces for token in gateway.encode(piece)]

    return reply


def stand_in(then=""):
    """In place of an agent's program: asks the model once, with the variables that Harbor gave it."""
    return f"""#!/bin/bash
[[ "$*" = *--version* ]] && exit
env > /logs/agent/variables
python - <<'END' || exit 7
import json, os, urllib.request as http
body = {{"model": "policy", "max_tokens": 99, "messages": [{{"role": "user", "content": "«true»"}}]}}
url, key = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", os.environ["ANTHROPIC_API_KEY"]
http.urlopen(http.Request(url, json.dumps(body).encode(), {{"x-api-key": key}}))
END
{then}
"""
