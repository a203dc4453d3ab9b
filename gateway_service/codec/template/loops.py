"""Changes to a template's loops that leave its text as it is."""

from collections.abc import Callable

from jinja2 import nodes, pass_context
from jinja2.runtime import Context

from gateway_service.core.checkpoints import checkpoint

# With a space in its name, it cannot clash with a filter that a template names.
CHECKPOINT = "gateway checkpoint"


# Jinja calls a filter directly, and calls one that takes the context at each render rather than once.
@pass_context
def _checkpoint(context: Context, value: None) -> None:
    checkpoint()


FILTERS: dict[str, Callable[..., None]] = {CHECKPOINT: _checkpoint}


def add_checkpoints(tree: nodes.Template) -> None:
    for repeated in list(tree.find_all((nodes.For, nodes.Macro))):
        assert isinstance(repeated, nodes.For | nodes.Macro)
        call = nodes.Filter(nodes.Const(None), CHECKPOINT, [], [], None, None)
        repeated.body.insert(0, nodes.ExprStmt(call).set_lineno(repeated.lineno))


def end_idle_loops(tree: nodes.Template) -> None:
    """Plain Jinja has no `break`, so a search sets a flag and idles to its end. Once for each message, that
    is quadratic.

    Where a loop's whole body is an `if` on such a flag, a round that takes an empty branch changes nothing.
    So each later round would take that branch too, and the loop can end there.
    """
    for loop in list(tree.find_all(nodes.For)):
        match loop:
            case nodes.For(
                target=nodes.Name(name=counter),
                iter=nodes.Call(node=nodes.Name(name="range")),
                body=[nodes.If() as choice],
                else_=[],
                test=None,
                recursive=False,
            ) if _holder_of(choice.test) not in (None, counter) and not _names_loop(choice):
                if not choice.body:
                    choice.body = [nodes.Break(lineno=choice.lineno)]
                elif not choice.elif_ and not choice.else_:
                    choice.else_ = [nodes.Break(lineno=choice.lineno)]


def _names_loop(body: nodes.Node) -> bool:
    """`loop` changes with each round, also where a template keeps it for later."""
    return any(name.name == "loop" for name in body.find_all(nodes.Name))


def _holder_of(test: nodes.Node) -> str | None:
    """The `holder` of a test that is just `holder.flag` or `not holder.flag`."""
    match test.node if isinstance(test, nodes.Not) else test:
        case nodes.Getattr(node=nodes.Name(name=holder)):
            return holder
    return None
