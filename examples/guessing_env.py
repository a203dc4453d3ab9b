"""A small OpenEnv environment, for `openenv_agent.py` to play.

uvicorn --app-dir examples guessing_env:app --port 8001
"""

import random
from typing import Any

from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

MAX_GUESSES = 5


class Guess(Action):
    number: int


class Hint(Observation):
    text: str


class Guessing(Environment):
    """A miss costs 0.125, and a hit earns 1."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self) -> None:
        super().__init__()
        self._secret = self._guesses = 0

    def reset(self, seed: int | None = None, episode_id: str | None = None, **_: Any) -> Hint:
        self._secret, self._guesses = random.Random(seed).randint(1, 20), 0
        return Hint(text=f"The number is from 1 to 20. You have {MAX_GUESSES} guesses.")

    def step(self, action: Guess, timeout_s: float | None = None, **_: Any) -> Hint:
        self._guesses += 1
        if action.number == self._secret:
            return Hint(text="Right.", reward=1, done=True)
        text = "Higher." if action.number < self._secret else "Lower."
        return Hint(text=text, reward=-0.125, done=self._guesses == MAX_GUESSES)

    @property
    def state(self) -> State:
        return State(step_count=self._guesses)


app = create_fastapi_app(Guessing, Guess, Hint, max_concurrent_envs=64)
