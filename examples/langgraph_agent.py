"""A LangGraph agent with a calculator, as a runner. It needs: pip install langgraph langchain-openai

rollout-gateway run examples/arithmetic_tasks.jsonl examples/langgraph_agent.py:solve -n 4
"""

import operator
import re
from typing import Any, Literal

from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.errors import GraphRecursionError
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from client_sdk import Session, TaskResult

MAX_STEPS = 16
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}


@tool
def calculate(left: int, operation: Literal["+", "-", "*", "/"], right: int) -> int:
    """Does arithmetic on two whole numbers."""
    return OPERATIONS[operation](left, right)


def build_graph(model: ChatOpenAI) -> Any:
    """Nothing here knows of the gateway."""
    with_tools = model.bind_tools([calculate])

    async def think(state: MessagesState) -> dict[str, Any]:
        return {"messages": [await with_tools.ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState)
    graph.add_node("think", think)
    graph.add_node("tools", ToolNode([calculate], handle_tool_errors=True))
    graph.add_edge(START, "think")
    graph.add_conditional_edges("think", tools_condition)
    graph.add_edge("tools", "think")
    return graph.compile()


async def solve(*, session: Session, raw_prompt: str | list[dict[str, Any]], ground_truth: str) -> TaskResult:
    graph = build_graph(ChatOpenAI(model="policy", base_url=session.base_url, api_key=session.api_key))
    try:
        state = await graph.ainvoke({"messages": raw_prompt}, {"recursion_limit": MAX_STEPS})
    except GraphRecursionError:
        return TaskResult(reward=0, finished=False)
    numbers = re.findall(r"-?\d+(?:\.\d+)?", state["messages"][-1].text.replace(",", ""))
    return TaskResult(reward=numbers[-1:] == [str(ground_truth)], finished=True)
