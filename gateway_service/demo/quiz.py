"""A two-question quiz. The agent is plain `openai` code, and knows nothing of tokens."""

from openai import AsyncOpenAI
from openai.types.chat import ChatCompletionMessageParam

from client_sdk import Session, TaskResult

# The example keeps a small model's answers short. The model did not sample it, so it is never trained.
OPENING: list[ChatCompletionMessageParam] = [
    {"role": "system", "content": "Answer each question in a few words."},
    {"role": "user", "content": "What is the capital of Spain?"},
    {"role": "assistant", "content": "Madrid."},
]
SAMPLES = [
    {
        "quiz": [
            ("What is the capital of Italy?", "Rome"),
            ("What language do people speak there?", "Italian"),
        ]
    },
    {"quiz": [("Which planet is the largest?", "Jupiter"), ("Is it made of rock or of gas?", "gas")]},
    {"quiz": [("Which animal makes honey?", "bee"), ("How many legs does it have?", "six")]},
    {"quiz": [("Who wrote Hamlet?", "Shakespeare"), ("In which country was he born?", "England")]},
]


async def take_quiz(*, session: Session, quiz: list[tuple[str, str]]) -> TaskResult:
    messages, verdict, correct = [*OPENING], "", []
    async with AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as client:
        for question, answer in quiz:
            messages.append({"role": "user", "content": verdict + question})
            choice = (await client.chat.completions.create(model="policy", messages=messages)).choices[0]
            reply = choice.message.content or ""
            messages.append({"role": "assistant", "content": reply})
            correct.append(answer.lower() in reply.lower())
            verdict = "Right. " if correct[-1] else f"No, the answer is: {answer}. "
    return TaskResult(
        accuracy=float(all(correct)),
        finished=choice.finish_reason == "stop",
        extra_info={"success": all(correct), "subgoals": correct},
    )
