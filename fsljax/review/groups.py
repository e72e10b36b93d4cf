"""Partitioning the images into the groups that the page lists. The page knows no group by name."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fsljax.datasets.names import NONE_DIRECTORY
from fsljax.review.messages import NONE_TITLE, format_count


class Card(NamedTuple):
    """One image on the page."""

    id: str
    name: str
    label: str | None  # the user's
    predicted: str | None
    alternative: str | None  # the class that the card offers as a correction
    percent: int | None
    badge: str  # a short warning
    error: str  # why it cannot be decoded
    can_label: bool


@dataclasses.dataclass
class Group:
    key: str
    title: str
    note: str
    class_name: str | None = None
    is_label_check: bool = False  # its cards are labelled, and still await confirmation
    is_ordered: bool = False  # its cards have ranks, instead of being sorted by probability
    cards: list[Card] = dataclasses.field(default_factory=list)

    def list_pending_cards(self) -> list[Card]:
        return [card for card in self.cards if card.can_label and (self.is_label_check or card.label is None)]


class Placement(NamedTuple):
    """Puts a card into a special group."""

    group_key: str
    rank: int


def build_groups(
    cards: Sequence[Card], placements: Mapping[str, Placement], example_counts: Mapping[str, int], is_fitted: bool
) -> list[Group]:
    """Assigns each card to exactly one group.

    Args:
        cards: The images.
        placements: By card id. The other cards are grouped by label or prediction.
        example_counts: For each class, in display order.
        is_fitted: Whether at least 2 classes have an example.

    Returns:
        Every class's group, and the other groups that are not empty, in display order.
    """
    groups = {group.key: group for group in _create_groups(example_counts, is_fitted)}
    for card in cards:
        placement = placements.get(card.id)
        groups[placement.group_key if placement else _get_default_key(card)].cards.append(card)
    for group in groups.values():
        if group.is_ordered:
            group.cards.sort(key=lambda card: placements[card.id].rank)
        else:
            group.cards.sort(key=lambda card: (card.label is not None, card.percent or 0))
    return [group for group in groups.values() if group.cards or group.class_name]


def _get_default_key(card: Card) -> str:
    if card.error:
        return "unreadable"
    if card.label:
        return "none" if card.label == NONE_DIRECTORY else f"class:{card.label}"
    if not card.predicted:
        return "waiting"
    return "unsure" if card.badge else f"class:{card.predicted}"


def _create_groups(example_counts: Mapping[str, int], is_fitted: bool) -> list[Group]:
    if is_fitted:
        suggested_note = "The model learns most from these."
        waiting_note = "These are still being read."
    else:
        suggested_note = "Give each a class. The rest are sorted as soon as two classes have an example."
        waiting_note = "These wait until two classes have an example."
    suspected_note = "These examples look like another class. Keep or correct each label."
    duplicates_note = "These examples are almost the same, so each set counts as one example."
    leading = [
        Group("suspected", "Check these labels", suspected_note, is_label_check=True, is_ordered=True),
        Group("suggested", "Label these first", suggested_note, is_ordered=True),
        Group("unsure", "Unsure", "These are like no class, or like two about equally."),
    ]
    trailing = [
        Group("none", NONE_TITLE, "You marked these as belonging to no class."),
        Group("duplicates", "Near duplicates", duplicates_note, is_ordered=True),
        Group("waiting", "Not sorted yet", waiting_note),
        Group("unreadable", "Cannot be read", "These files are damaged, or are not photos."),
    ]
    reserved_titles = {group.title.casefold() for group in leading + trailing}
    class_groups = []
    for name, example_count in example_counts.items():
        title = f"{name} (your class)" if name.casefold() in reserved_titles else name
        note = f"{format_count(example_count, 'example')}. The least sure photos come first."
        class_groups.append(Group(f"class:{name}", title, note, class_name=name))
    return leading + class_groups + trailing
