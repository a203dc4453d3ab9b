"""What the model says to the agent of trainer.py."""

from tests.protocols.clients import call_text, thinking


def follow_policy(gateway):
    def reply(body):
        prompt = gateway.decode(body["input_ids"])
        if "<tools>" in prompt and "42 m²" not in prompt:
            text = thinking("Ich lese nach.") + call_text("read", path="世界.md")
        else:
            text = "Etwa 42 m²."
        return gateway.encode(f"{text}<|im_end|>")

    gateway.engine.script, gateway.engine.version = reply, "step-3"
