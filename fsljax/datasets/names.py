"""Parses split names, and compares class names across spellings."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable

from fsljax.errors import UserError

UNSURE_DIRECTORY = "_unsure"  # the directory into which `predict` copies unsure queries
NONE_DIRECTORY = "_none"  # the directory in which `review` keeps images that belong to no class

_SPLIT_SYNONYMS = {
    **dict.fromkeys(("train", "training", "trainval", "trn", "base", "background"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "validating", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "tst", "novel", "holdout", "eval", "evaluation"), "test"),
}
_SPLIT_AFFIXES = re.compile(r"^meta|(?:data|set|split|images?|imgs?|dir|folder|list)*$")
_NUMBER_PREFIX = re.compile(r"^0*[0-9]{1,3}[\s_.)-]+(?=[^\W\d_]{2})")
_MAX_SYMBOL_LENGTH = 2  # a name this short may be a letter or a symbol, whose case and accents are significant


def parse_split_name(name: str) -> str | None:
    """Return the split that `name` denotes, as `meta-train`, `Validation` and `test_set` do, or else None."""
    alphanumeric_name = re.sub(r"[\W_]", "", name.lower())
    return _SPLIT_SYNONYMS.get(_SPLIT_AFFIXES.sub("", alphanumeric_name))


def find_split_in_name(name: str) -> str | None:
    """Find a split name among the words of a name, as in `seg_train`, `test1` and `PublicTest`.

    A class name such as `bullet_train` matches too, so the caller needs additional evidence.

    Args:
        name: A directory name, a file name, a heading or a cell.

    Returns:
        The split, or None unless `name` contains exactly one.
    """
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    splits = {parse_split_name(word) for word in (name, *words)} - {None}
    return splits.pop() if len(splits) == 1 else None


def find_split_names(names: Iterable[str]) -> dict[str, str]:
    """Select the names that denote splits.

    Args:
        names: The names of sibling directories or files.

    Returns:
        The split by name. A name that only contains a split name is included if a sibling has a different split.
    """
    candidates = {}
    for name in names:
        split = find_split_in_name(name)
        if split:
            candidates[name] = split
    if len(set(candidates.values())) <= 1:
        return {name: split for name, split in candidates.items() if parse_split_name(name)}
    # "eval" is the test split, unless there is another test split.
    eval_names = [name for name in candidates if "eval" in name.lower()]
    if any(split == "test" for name, split in candidates.items() if name not in eval_names):
        candidates |= dict.fromkeys(eval_names, "val")
    return candidates


def normalize_class_name(name: str) -> str:
    """Return a key for `name` that ignores case, width, Latin accents, separators, leading zeros and a final period."""
    if len(name) <= _MAX_SYMBOL_LENGTH and not name.isdecimal():
        return name
    name = unicodedata.normalize("NFKD", name).casefold()
    name = re.sub(r"[\x00-\x08\u0300-\u036f\u200b\ufeff]", "", name)  # accents and invisible characters
    name = re.sub(r"(?<=[^\W_])[\s_.'-]+(?=[^\W_])", " ", name.strip().removesuffix("."))  # separators
    name = re.sub(r"(?<![0-9])(?<![0-9] )0+(?=[0-9])", "", name)  # leading zeros
    return re.sub(r"(?<![0-9]) | (?![0-9])", "", name)  # spaces, except between digits: "1 2" is not "12"


def match_class_names(names: Collection[str], reference_names: Collection[str]) -> dict[str, str]:
    """Match two sets of class names, ignoring spelling differences and numeric prefixes.

    Args:
        names: The names to look up.
        reference_names: The names to match them with.

    Returns:
        The matching reference name for every one of `names` that has a match.
    """
    matches: dict[str, str] = {}
    # A stricter match overrides an earlier one.
    for build_index in (_index_without_number_prefix, _index_by_normalized_name):
        reference_index = build_index(reference_names)
        matches |= {name: reference_index[key] for key, name in build_index(names).items() if key in reference_index}
    return matches | {name: name for name in set(names) & set(reference_names)}


def _index_by_normalized_name(names: Collection[str]) -> dict[str, str]:
    return {normalize_class_name(name): name for name in names}


def _index_without_number_prefix(names: Collection[str]) -> dict[str, str]:
    """Index `007.apple` as `apple`. Colliding keys are omitted: only the number separates `10 euro` and `20 euro`."""
    keys = {name: normalize_class_name(_NUMBER_PREFIX.sub("", name)) for name in names}
    key_counts = Counter(keys.values())
    return {key: name for name, key in keys.items() if key_counts[key] == 1}


def check_spelling(names: Iterable[str], strict: bool = False) -> None:
    """Reject near-identical class names, because a typo would otherwise create a new class silently.

    Args:
        names: The class names.
        strict: Whether to also ignore case and width in names of one or two characters.

    Raises:
        UserError: If two names have the same normalized form.
    """
    names_by_key: dict[str, str] = {}
    for name in sorted(names):
        folded_name = unicodedata.normalize("NFKC", name).casefold().removesuffix(".") if strict else name
        first_name = names_by_key.setdefault(normalize_class_name(folded_name), name)
        if first_name != name:
            raise UserError(
                f"The classes {first_name!r} and {name!r} differ only in letter case, width, accents, spacing or a "
                "full stop. Use one spelling if they are one class, or distinct names if they are two."
            )
