"""JSON as Google reads it: a field has two spellings, and a list of one may be sent as its item."""

from functools import cache
from typing import Any

from msgspec import Raw

from gateway_service.core.decoding import convert, decode
from gateway_service.protocols.layouts import Fields
from gateway_service.protocols.parameters import NULL, refusal
from gateway_service.protocols.reader import Reader

_NO_OTHERS = Fields()


@cache
def camel_case(name: str) -> str:
    first, *others = name.split("_")
    return first + "".join(map(str.title, others))


def is_object(raw: Raw) -> bool:
    return bytes(memoryview(raw)[:1]) == b"{"


class Sent:
    """An object of a request. Its fields are taken out by their names in snake_case, and the rest checked."""

    def __init__(self, raw: bytes | Raw, path: str = "") -> None:
        self.path = path
        self.rest = {name: one for name, one in decode(raw, dict[str, Raw], path).items() if one != NULL}
        self._spellings: dict[str, str] = {}
        self._inner: list[Sent] = []

    def at(self, name: str) -> str:
        """The path of a field that has been taken, as it was spelled."""
        return f"{self.path}.{self._spellings.get(name) or camel_case(name)}".removeprefix(".")

    def raw(self, name: str) -> Raw:
        if name not in self.rest:
            return self.rest.pop(camel_case(name), NULL)
        self._spellings[name], raw = name, self.rest.pop(name)
        if camel_case(name) in self.rest:
            raise refusal(self.at(name), f"it is also given as `{camel_case(name)}`. Send one of them.")
        return raw

    def value(self, name: str, shape: Any) -> Any:
        """None for a field that is null or missing."""
        raw = self.raw(name)
        return None if raw is NULL else decode(raw, shape, self.at(name))

    def number(self, name: str, shape: Any) -> Any:
        """A whole number may be spelled `40.0`, as the Python client spells `topK`, or `"40"`."""
        value = self.value(name, object)
        return None if value is None else convert(value, shape, self.at(name), strict=False)

    def skip(self, *names: str) -> bool:
        """Takes fields whose values are not needed, and tells whether any was set."""
        return sum(self.raw(name) is not NULL for name in names) > 0

    def one(self, name: str) -> "Sent | None":
        if (raw := self.raw(name)) is NULL:
            return None
        self._inner.append(Sent(raw, self.at(name)))
        return self._inner[-1]

    def many(self, name: str) -> list["Sent"]:
        objects = objects_in(items_of(self.raw(name), self.at(name)), self.at(name))
        self._inner += objects
        return objects

    def refuse(self, advice_by_name: dict[str, str]) -> None:
        for name, advice in advice_by_name.items():
            value = self.value(name, object)
            if value is not False and value not in (None, "", []):
                raise refusal(self.at(name), f"not supported. {advice}")

    def refuse_rest(self) -> None:
        if self.rest:
            name = next(iter(self.rest))
            raise refusal(f"{self.path}.{name[:64]}".removeprefix("."), "there is no such parameter.")

    def check_rest(self, reader: Reader, layout: Fields = _NO_OTHERS) -> None:
        """Refuses content that was not taken, also from the objects that this one gave out."""
        for name, raw in self.rest.items():
            layout.check({name: decode(raw, object, f"{self.path}.{name[:64]}")}, self.path, reader)
        for inner in self._inner:
            inner.check_rest(reader, layout)


def items_of(raw: Raw, path: str) -> list[Raw]:
    if raw == NULL:
        return []
    return [raw] if is_object(raw) else decode(raw, list[Raw], path)


def objects_in(raws: list[Raw], path: str) -> list[Sent]:
    return [Sent(one, f"{path}[{index}]") for index, one in enumerate(raws)]
