"""What rows may hold beside ids, masks and logprobs. An export hands each on, or refuses the rows."""

from collections.abc import Collection, Iterable, Mapping
from typing import Literal, Self

import numpy as np
from msgspec import Struct, structs

from client_sdk.blobs import PackedExperts
from client_sdk.columns import COLUMNS
from client_sdk.episode import Episode
from client_sdk.records import Trajectory

Omittable = Literal["routed_experts", "sampling_mask", "teacher_logprobs"]
IMAGES, EXPERTS = "images", "routed_experts"


class Extras(Struct, frozen=True):
    """Those that a trainer takes from every row or from none. Images are not among them."""

    columns: frozenset[str] = frozenset()
    experts: tuple[int, int] | None = None
    """The layers, and the experts of a token in each."""

    def including(self, rows: Iterable[Trajectory]) -> Self:
        columns, experts = self.columns, self.experts
        for row in rows:
            columns |= frozenset(row.columns)
            experts = experts or _experts_shape(row)
        return type(self)(columns, experts)

    def filled(self, row: Trajectory, episode: Episode) -> Trajectory:
        """Only a row that trains nothing gets fillers, since they would pass for an engine's values."""
        missing = sorted(self.columns - row.columns.keys())
        if self.experts and not row.packed_experts:
            missing.append(EXPERTS)
        elif (shape := _experts_shape(row)) != self.experts:
            raise ValueError(
                f"{name_of(episode)} has {EXPERTS} of the shape {shape} a token, and not {self.experts}. "
                "Is it from another model?"
            )
        if not missing:
            return row
        if 1 in row.response_mask:
            raise ValueError(
                f"{name_of(episode)} has a row without {missing[0]}, which a trainer takes from every row "
                f"or from none. Export such episodes apart, or pass omit=[{missing[0]!r}]."
            )
        blanks = {name: COLUMNS[name].blank(len(row.response_ids)) for name in missing if name != EXPERTS}
        experts = row.packed_experts or self._any_experts(len(row.prompt_ids) + len(row.response_ids) - 1)
        return structs.replace(row, columns=row.columns | blanks, packed_experts=experts)

    def _any_experts(self, tokens: int) -> PackedExperts | None:
        """A token's experts must differ, and slime refuses a layer of zeros."""
        if self.experts is None:
            return None
        layers, per_token = self.experts
        return PackedExperts("u1", layers, per_token, bytes(range(per_token)) * layers * tokens)


def without(row: Trajectory, omitted: Collection[str]) -> Trajectory:
    if not omitted:
        return row
    columns = {name: items for name, items in row.columns.items() if name not in omitted}
    experts = None if EXPERTS in omitted else row.packed_experts
    return structs.replace(row, columns=columns, packed_experts=experts)


def cut(row: Trajectory, limit: int) -> Trajectory | None:
    """With at most `limit` tokens of its response. `None` if an image leaves it none."""
    start = len(row.prompt_ids)
    length = limit
    for image in row.images:
        if image.start <= start + limit < image.end:
            # Back to the last trained token, since the markers that open an image must go with it.
            length = len(np.trim_zeros(row.response_mask[: max(image.start - start, 0)], "b"))
    if not length:
        return None
    experts = row.packed_experts
    return structs.replace(
        row,
        response_ids=row.response_ids[:length],
        response_mask=row.response_mask[:length],
        response_logprobs=row.response_logprobs[:length],
        columns={name: items[:length] for name, items in row.columns.items()},
        images=[image for image in row.images if image.end <= start + length],
        packed_experts=experts
        and structs.replace(experts, data=experts.array()[: start + length - 1].tobytes()),
    )


def refuse(rows: Iterable[Trajectory], reasons: Mapping[str, str]) -> None:
    """`reasons` says, of each extra that a trainer has no field for, why not."""
    for row in rows:
        held = {IMAGES: bool(row.images), EXPERTS: bool(row.packed_experts)} | dict.fromkeys(
            row.columns, True
        )
        for name, reason in reasons.items():
            if held.get(name):
                way_out = "" if name == IMAGES else f" To train without, pass omit=[{name!r}]."
                raise ValueError(f"The rows have {name}, but {reason}. to_arrays carries them.{way_out}")


def name_of(episode: Episode) -> str:
    return f"Sample {episode.sample_index}, repeat {episode.repeat_index}"


def _experts_shape(row: Trajectory) -> tuple[int, int] | None:
    return (row.packed_experts.layers, row.packed_experts.per_token) if row.packed_experts else None
