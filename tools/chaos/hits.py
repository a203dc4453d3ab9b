"""Ways to count the turns that a fault hit, each a function of the steps in the engines' journals."""


def nans(steps):
    return sum(step.event == "nan" for step in steps)


def finished(since, until):
    return lambda steps: sum(step.event == "stop" and since < step.time < until for step in steps)


def ended(moment, how):
    return lambda steps: sum(last.event == how for _, last in _under_way(steps, moment))


def held_by(replica_address, moment):
    return lambda steps: sum(first.replica == replica_address for first, _ in _under_way(steps, moment))


def _under_way(steps, moment):
    """The first and last step of each request that was in an engine at that moment."""
    lasts = {step.request: step for step in steps}
    firsts = (step for step in steps if step.event == "began" and step.time < moment)
    return [(first, lasts[first.request]) for first in firsts if lasts[first.request].time >= moment]
