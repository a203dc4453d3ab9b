"""JSON values that test the gateway's limits."""


def nested(depth):
    value = {}
    for _ in range(depth):
        value = {"a": value}
    return value
