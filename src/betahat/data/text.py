"""Detect misread numbers, spelling variants and missing-value markers among a column's levels."""

import numbers
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from betahat._ext import key_encoding as kernels
from betahat.data.columns import Integers
from betahat.data.dtypes import is_missing
from betahat.errors import InputError, InputTypeError
from betahat.validation import format_row

_SAMPLE_SIZE = 1000
_MAX_NUMBER_LENGTH = 64
_MIN_PREFIXED_LEVEL_COUNT = 20

# These patterns match the output of `_normalize_symbols`. `re` compiles them on first use.
# A point before a letter belongs to an identifier, as in "0700.HK".
_DIGITS = r"[.,]?\d+(?:[.,' ]\d+)*(?:\.?(?:[eE][-+]?|[dD][-+])\d+|[.,](?![^\W\d_]))?"
_CURRENCY = r"[^\W\d_]{0,3}\$"
_QUANTITY = (
    rf"'?\(?[-+]? ?(?:{_CURRENCY} ?)?\(?[-+]?(?P<digits>{_DIGITS})\)?"
    r"(?: ?[$%]|(?P<unit> [a-z]+[23]| ?[^\W\d_]+(?:[ /.]?[^\W\d_]+)?[.$]?| ?[°'\"]\w?))?\)?-{0,2}"
)
# Without a space, one letter or a leading zero marks an identifier: "E11.65", "AC012345.10".
_PREFIX = r"[^\W\d_]+[./]{0,2} -?|[^\W\d_]{2,3}(?!0\d)|[^\W\d_]/\.?"
_PREFIXED_DECIMAL = rf"(?:{_PREFIX})\d+(?:[.,' ]\d+)*(?:[.,']\d\d+|[.,]--?)"
_PREFIXED_NUMBER = r"([^\W\d_]{1,3}\.? ?)([0-9]{1,15}(?:\.[0-9]+)?)"
# Text around a quantity that does not change its kind. One group captures the quantity.
_DECORATED = (
    r"""[=b]?["'](.+)["']"""  # a spreadsheet's ="12", or the repr of a string
    r"|(.*\d[.,]\d+ ?[$%]?) ?(?:[*†‡]+|[(\[]\w{1,2}[)\]])"  # a footnote marker after a decimal
    r"|((?=.*[$%]|.*\d[.,]\d).+?) ?(?:/ ?|per )[^\W\d_]+[23.]?"  # the denominator of a rate
)
_DIGIT_LED_LABEL = r"\d+(?:st|nd|rd|th)\b.*|\d[A-Z]+|\d+0'?s"  # 2nd, 4G, 1990s
_TIME = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[A-Za-z]+)?(?: ?[-+]\d\d:?(?:\d\d)?)?"
_DATE = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d\d){1,2}"
    r"|\d\d?\.?[- ][^\W\d_]{3,}\.?[- ](?:\d\d){1,2}|[^\W\d_]{3,}\.? \d\d?, \d{4}"
    r"|\d\d?(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:\d\d){1,2}"
)
_DATETIME = rf"(?:{_DATE})(?:,?[T :]{_TIME})?|{_TIME}"
_PLACEHOLDER = r"(?i)[\W_]*|#[a-z].*|n\W?a\W?|nan|null|none|[-+]?inf"
_PLAIN_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"

_ASCII_BY_CHARACTER = {
    "\N{MINUS SIGN}": "-",
    "\N{PER MILLE SIGN}": "%",
    "\N{ARABIC DECIMAL SEPARATOR}": ".",
    "\N{ARABIC THOUSANDS SEPARATOR}": ",",
}
# The Unicode categories of currency symbols, dashes, closing quotes and format characters.
_ASCII_BY_CATEGORY = {"Sc": "$", "Pd": "-", "Pf": "'", "Cf": ""}

# "None", "-", "?", "Na" and "Nan" are excluded, because they are often real levels.
_MISSING_MARKERS = frozenset(
    (
        r". NA N/A n/a <NA> NaN nan NULL null \N "
        "#N/A #NA #DIV/0! #NAME? #NULL! #NUM! #REF! #VALUE!"
    ).split()
)


class _CellKind(Enum):
    NUMBER = auto()
    DATETIME = auto()
    BOOLEAN = auto()
    PLACEHOLDER = auto()  # a missing-value marker or a repeated header
    LABEL = auto()


class _ParsedCell(NamedTuple):
    """A classified value. For "1.5 kg", `digits` is "1.5" and `unit` is "kg"."""

    kind: _CellKind
    digits: str = ""
    unit: str = ""


def check_misread_numbers(
    name: str,
    values: Sequence[Any],
    first_rows: Sequence[int] | Integers | None,
    is_categorical: bool,
) -> None:
    """Raise InputTypeError if the distinct `values` of a column are numbers rather than labels.

    Text is misread if at least half of its values, not counting placeholders such as "n/a",
    are quantities: one number with an optional sign, currency symbol or unit, or a date or time.
    A categorical dtype declares its values to be labels, so it raises only if quantities are the
    majority and are mixed with words. The decision reads a sample of about 1,000 values.

    Args:
        name: The column name.
        values: The distinct values of the column.
        first_rows: The index of the first row that has each value, if known.
        is_categorical: Whether the column has a categorical dtype.
    """
    indices = [index for index in _sample_indices(len(values)) if not is_missing(values[index])]
    sample = [values[index] for index in indices]
    kinds = _classify_cells(name, sample)
    if not is_categorical and _are_prefixed_amounts(sample, len(values)):
        kinds = [_CellKind.NUMBER] * len(kinds)
    kind_counts = Counter(kinds)
    quantity_count = kind_counts[_CellKind.NUMBER] + kind_counts[_CellKind.DATETIME]
    if 2 <= kind_counts[_CellKind.BOOLEAN] < len(kinds) and not is_categorical:
        quantity_count += kind_counts[_CellKind.BOOLEAN]
    label_count = kind_counts[_CellKind.LABEL]
    min_quantity_count = label_count + 1 if is_categorical else max(1, label_count)
    if quantity_count < min_quantity_count:
        return

    non_numeric_indices = [
        index
        for index, kind in zip(indices, kinds, strict=True)
        if kind in (_CellKind.LABEL, _CellKind.PLACEHOLDER)
    ]
    if is_categorical:
        if all(isinstance(value, str) for value in sample):  # "3+" is a top-coded level
            non_numeric_indices = [
                index for index in non_numeric_indices if not re.search(r"\d", values[index])
            ]
        else:
            non_numeric_indices = [index for index in indices if isinstance(values[index], str)]
        if not non_numeric_indices:
            return
        example_index = non_numeric_indices[0]
    elif non_numeric_indices and kind_counts[_CellKind.BOOLEAN] + kind_counts[_CellKind.DATETIME]:
        example_index = non_numeric_indices[0]
    else:
        example_index = _find_unparsable_index(values, default=indices[0])

    example = repr(values[example_index])
    if first_rows is not None:
        example += f" in {format_row(int(first_rows[example_index]))}"
    problem = "holds numbers mixed with labels" if is_categorical else "holds text"
    target = "dates or times" if 2 * kind_counts[_CellKind.DATETIME] > quantity_count else "numbers"
    is_header = values[example_index] == name
    header_hint = " That row repeats the header: remove it." if is_header else ""
    reference = name if name.isidentifier() or name.endswith(")") else f"`{name}`"
    raise InputTypeError(
        f"{name!r} {problem}, such as {example}.{header_hint} Convert it to {target}, with NaN or "
        f"null for missing values, or write C({reference}) if it is a category."
    )


def check_level_spellings(name: str, values: Sequence[Any]) -> None:
    """Raise InputError if distinct `values` differ only in case, white space or Unicode form."""
    if description := describe_level_spellings(name, values):
        raise InputError(
            f"{description} Give each level one spelling, or list the levels in "
            f"{_format_levels_call(name)} if they are distinct."
        )


def check_missing_markers(name: str, values: Sequence[Any]) -> None:
    """Raise InputError if one of the distinct `values` is a missing-value marker, such as "NA"."""
    if markers := _MISSING_MARKERS.intersection(values):
        raise InputError(
            f"{name!r} has the level {min(markers)!r}, which usually marks a missing value. Set it "
            f"to null, or list the levels in {_format_levels_call(name)} if it is a real level."
        )


def get_text_sort_key(text: str) -> tuple[str, str]:
    """Return a sort key that does not depend on whether accents are composed or decomposed."""
    return unicodedata.normalize("NFC", text), text


def _format_levels_call(name: str) -> str:
    return f"C({name if name.isidentifier() else '...'}, levels=[...])"


def describe_level_spellings(name: str, values: Sequence[Any]) -> str | None:
    """Return a sentence that lists the `values` that are spellings of one level, or None."""
    texts = [value for value in values if isinstance(value, str)]
    if not may_have_spelling_variants(texts):
        return None
    spellings: defaultdict[str, list[str]] = defaultdict(list)
    for text in texts:
        spellings[_fold_spelling(text)].append(str(text))
    groups = [group for folded_text, group in spellings.items() if folded_text and len(group) > 1]
    if not groups:
        return None
    examples = "; ".join(map(_format_spellings, groups[:3]))
    remainder = f"; and {len(groups) - 3:,} more" if len(groups) > 3 else ""
    return (
        f"{name!r} has levels that differ only in case, white space or Unicode form: "
        f"{examples}{remainder}."
    )


def may_have_spelling_variants(texts: list[str]) -> bool:
    """Return whether two of the distinct `texts` have equal hashes after `_fold_spelling`.

    Faster than comparing the folded strings, but a hash collision gives a false positive.
    """
    hashes = kernels.hash_spellings(texts, _fold_spelling)
    hashes.sort()
    return bool((hashes[1:] == hashes[:-1]).any())


def _sample_indices(value_count: int) -> list[int]:
    """Return evenly spaced indices, and 10 at each end, where non-numeric text is sorted."""
    indices = range(value_count)
    step = value_count // _SAMPLE_SIZE + 1
    return sorted({*indices[::step], *indices[:10], *indices[-10:]})


def _are_prefixed_amounts(sample: list[Any], level_count: int) -> bool:
    """Return whether at least half of `sample` are amounts with a common prefix, as in "kr 12".

    Identifiers such as "id 12" match the same pattern. They are recognized by a fixed number of
    digits, or by being integers whose range is at most 4 times `level_count`.
    """
    if level_count < _MIN_PREFIXED_LEVEL_COUNT:
        return False
    matches = [re.fullmatch(_PREFIXED_NUMBER, text) for text in sample if isinstance(text, str)]
    prefixed_numbers = [match.groups() for match in matches if match]
    if (
        2 * len(prefixed_numbers) < len(sample)
        or len({prefix for prefix, _ in prefixed_numbers}) != 1
    ):
        return False
    digit_counts = {len(number.partition(".")[0]) for _, number in prefixed_numbers}
    amounts = [float(number) for _, number in prefixed_numbers]
    has_decimals = not all(amount.is_integer() for amount in amounts)
    return len(digit_counts) > 1 and (has_decimals or max(amounts) - min(amounts) > 4 * level_count)


def _classify_cells(name: str, values: list[Any]) -> list[_CellKind]:
    """Return the kind of each of `values`, which are levels of the column `name`.

    Letters after a number are a unit only if they follow at least three numbers (two for a
    decimal), and that number has no other suffix. So "1 poor", "2 fair" are labels, as are
    "2 door", "4 door" and "10A", "10B", "11A", "11B".
    """
    cells = [_parse_cell(name, value) for value in values]
    unit_counts = Counter(cell.unit for cell in cells)
    digit_counts = Counter(cell.digits for cell in cells if cell.unit)

    def is_label_suffix(digits: str, unit: str) -> bool:
        return unit_counts[unit] < (3 if digits.isdigit() else 2) or digit_counts[digits] > 1

    return [
        _CellKind.LABEL if unit and is_label_suffix(digits, unit) else kind
        for kind, digits, unit in cells
    ]


def _parse_cell(name: str, value: Any) -> _ParsedCell:
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if not isinstance(value, str):
        return _ParsedCell(
            _CellKind.NUMBER if isinstance(value, numbers.Number) else _CellKind.LABEL
        )
    if len(value) > _MAX_NUMBER_LENGTH:
        return _ParsedCell(_CellKind.LABEL)
    text = _normalize_symbols(value)
    if match := re.fullmatch(_DECORATED, text):
        text = "".join(match.groups("")).strip()
    if value == name or re.fullmatch(_PLACEHOLDER, text):
        return _ParsedCell(_CellKind.PLACEHOLDER)
    if text.lower() in ("true", "false"):
        return _ParsedCell(_CellKind.BOOLEAN)
    if not re.search(r"\d", text) or re.fullmatch(_DIGIT_LED_LABEL, text):
        return _ParsedCell(_CellKind.LABEL)
    if re.fullmatch(_DATETIME, text):
        return _ParsedCell(_CellKind.DATETIME)
    if match := re.fullmatch(_QUANTITY, text):
        return _ParsedCell(_CellKind.NUMBER, match["digits"], (match["unit"] or "").strip())
    return _ParsedCell(
        _CellKind.NUMBER if re.fullmatch(_PREFIXED_DECIMAL, text) else _CellKind.LABEL
    )


def _normalize_symbols(text: str) -> str:
    """Map each currency symbol to "$", and dashes, quotes, signs and white space to ASCII."""
    if not text.isascii():
        text = "".join(map(_normalize_symbol, unicodedata.normalize("NFKC", text)))
    return " ".join(text.split())


def _normalize_symbol(character: str) -> str:
    if character in _ASCII_BY_CHARACTER:
        return _ASCII_BY_CHARACTER[character]
    return _ASCII_BY_CATEGORY.get(unicodedata.category(character), character)


def _find_unparsable_index(values: Sequence[Any], default: int) -> int:
    """Return the index of the first string that is not a plain number, or else `default`."""
    is_plain_number = re.compile(_PLAIN_NUMBER).fullmatch
    for index, value in enumerate(values):
        if isinstance(value, str) and not (is_plain_number(value) or is_missing(value)):
            return index
    return default


def _fold_spelling(text: str) -> str:
    """Normalize the case, white space and Unicode form of `text`."""
    text = re.sub("[\u00ad\u200b\u200e\u200f\u2060\ufeff]", "", text)  # invisible characters
    text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    return " ".join(text.split())


def _format_spellings(spellings: list[str]) -> str:
    """Quote the spellings, with escapes if some would otherwise be displayed identically."""
    displayed = {unicodedata.normalize("NFC", spelling) for spelling in spellings}
    return " and ".join(map(repr if len(displayed) == len(spellings) else ascii, spellings[:4]))
