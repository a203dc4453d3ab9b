"""Batches, rows and progress, for a terminal."""

from collections.abc import Mapping

from client_sdk.batch import Batch
from client_sdk.episode import Episode
from client_sdk.records import Trajectory, Vocabulary
from client_sdk.terminal.listing import LISTED_EPISODES, list_episodes, summary_lines
from client_sdk.terminal.outcome import print_outcome
from client_sdk.terminal.places import turn_places
from client_sdk.terminal.progress import counting_bar, progress_bar
from client_sdk.terminal.rows import list_rows, print_row, rows_to_print
from client_sdk.terminal.screen import Screen, one_line
from client_sdk.terminal.timeline import print_timeline
from client_sdk.terminal.tokens import CONTEXT_TOKENS_AT_EACH_END, THUMBNAIL_PIXELS, TRAINED_STYLES

__all__ = [
    "CONTEXT_TOKENS_AT_EACH_END",
    "LISTED_EPISODES",
    "THUMBNAIL_PIXELS",
    "TRAINED_STYLES",
    "Terminal",
    "counting_bar",
    "progress_bar",
]


class Terminal(Screen):
    def batch(self, batch: Batch) -> None:
        """The episodes, the best of them in full, and the summary."""
        self.episodes(batch)
        self.say()
        ranks = [_rank(episode) for episode in batch.episodes]
        self.episode(batch, ranks.index(max(ranks)))
        self.say()
        self.summary(batch.summary())

    def summary(self, figures: Mapping[str, float]) -> None:
        for name, text in summary_lines(figures):
            self.say(f"{name:<9} {one_line(text)}")

    def episodes(self, batch: Batch) -> None:
        list_episodes(self, batch.episodes)

    def episode(self, batch: Batch, index: int, *, row: int | None = None) -> None:
        """With `row`, only the row of that index is printed."""
        episode = batch.episodes[index]
        rows, scored = dict(enumerate(episode.trajectories)), episode.scored
        print_outcome(self, episode, index)
        if row is None:
            print_timeline(self, episode)
            printed = list(rows) if self.full else rows_to_print(episode.trajectories)
        else:
            printed = [row]
        told: set[str] = set()
        places = turn_places(episode.trajectories)
        abridged = row is None and len(printed) < len(rows)
        for place in printed:
            one = rows.pop(place)
            label = place if len(episode.trajectories) > 1 else None
            print_row(
                self,
                one,
                batch.vocabulary,
                scored=scored,
                index=label,
                told=told,
                abridged=abridged,
                places=places,
            )
            told.update(turn.id for turn in one.turns)
        if abridged:
            list_rows(self, rows, scored=scored)

    def trajectory(self, row: Trajectory, vocabulary: Vocabulary, *, scored: bool = True) -> None:
        print_row(self, row, vocabulary, scored=scored)


def _rank(episode: Episode) -> tuple[bool, bool, float]:
    return episode.main is not None, episode.finished is not False, episode.advantage or 0.0
