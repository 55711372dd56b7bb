"""Rows of totals among the others, which are known by the word "total", "sum" or "average" in a cell."""

import re
from collections.abc import Sequence

import numpy as np

from polytorch.data.files.database import literal
from polytorch.data.files.speller import Speller
from polytorch.data.files.totals import BARE_TOTAL, FEWEST_SUMMED, WORD_TOTAL, among_the_rows, is_sum
from polytorch.errors import InputError

SUMMARY = 1  # `Average` may be a grade, so such a row is never left out
WORDED, BARE = 2, 3  # `Total North` is as likely a name, unless its numbers bear it out
SUMMARY_WORDS = ("sum", "average", "avg", "mean")
WORD_SUMMARY = re.compile(rf"(?i)\b({'|'.join(SUMMARY_WORDS)})\b")
JUDGED_GROUPS = 20  # of a block
NEAR_MEAN = 0.02  # of a group's deviation
JUDGED_CELLS = 300
USUAL = 0.6  # of the rows; totals can be just over half, where each group has one row
BORNE_OUT = 1 / 3  # the share of such rows that must be sums, as among many a few are by chance


class Subtotals:
    def __init__(self, label: str, speller: Speller, training: bool) -> None:
        self._label, self._leaving_out = label, speller.reading.totals is True
        self._watching = training and (self._leaving_out or not speller.reading.fits_totals)
        marks = [_mark(at, sample, speller.sampled_rows) for at, sample in enumerate(speller.samples)]
        self._summaries = [
            f"CASE WHEN regexp_matches(c{at}, {literal(WORD_SUMMARY.pattern)}) THEN {SUMMARY} ELSE 0 END"
            for at, sample in enumerate(speller.samples)
            if self._watching and _has_summary_word(sample)
        ]
        self.sql = f"greatest({', '.join(marks + self._summaries)})"  # each row's mark

    def may_be_in(self, data: bytes) -> bool:
        worded = (word[:1] in data and word in data for word in (b"otal", b"OTAL"))
        return self._watching and (bool(self._summaries) or any(worded))

    def kept(self, marks: np.ndarray, columns: Sequence[np.ndarray], lines: Sequence[int]) -> np.ndarray:
        """The positions of the rows to fit. Totals are an error unless the user has said what they are."""
        values = np.transpose([np.ma.filled(column, 1) for column in columns])
        if (row := _first_summary(marks, values)) is not None:
            raise InputError(
                f"line {lines[row]} of {self._label} holds the sum or the average of the rows above it; "
                "delete such rows, or set `totals` to false to fit them"
            )
        marks = np.where(marks == SUMMARY, 0, marks)
        if self._leaving_out:
            return np.flatnonzero(marks == 0)
        if len(marked := np.flatnonzero(marks)):
            # The rows before each marked one, and after the last.
            sums = np.nancumsum(np.where(marks[:, None] > 0, 0, values), axis=0)[[*marked, -1]]
            sums, counts = np.diff(sums, axis=0, prepend=0), np.diff([-1, *marked, len(marks)]) - 1
            own = values[marked]
            found, telling = marks[marked] == BARE, ~np.isin(own, (0, 1))  # a flag may be a sum by chance
            whole = ~np.isnan(own).any(1)
            for side in (slice(-1), slice(1, None)):
                summed = is_sum(own, sums[side])
                throughout = summed.all(1)
                found |= throughout & telling.all(1) & (counts[side] >= FEWEST_SUMMED) & (own.shape[1] > 1)
                summed &= telling & ((counts[side] > 1) | (throughout & (throughout.sum() > 1)))[:, None]
                found |= (summed & (summed.sum(0) >= BORNE_OUT * (whole & (counts[side] > 0)).sum())).any(1)
            found &= whole
            if found.any():
                raise among_the_rows(lines[marked[found.argmax()]], self._label)
        return np.arange(len(marks))


def _has_summary_word(sample: Sequence[str]) -> bool:
    text = "\n".join(sample).lower()
    return any(word in text for word in SUMMARY_WORDS) and WORD_SUMMARY.search(text) is not None


@np.errstate(all="ignore")
def _first_summary(marks: np.ndarray, values: np.ndarray) -> int | None:
    """Of the rows so marked, if most of them have in every column the sum or the mean of those above."""
    marked = np.flatnonzero(marks)
    starts = np.concatenate([[0], marked + 1])[:-1]
    judged = (marks[marked] == SUMMARY) & (marked - starts > 1)
    found, summed_rows = list[int](), 0
    for start, row in np.transpose([starts, marked])[judged][:JUDGED_GROUPS].tolist():
        own, group = values[row], np.ma.masked_invalid(values[start:row])
        fitting = is_sum(own, group.sum(0)) | (
            abs(own - group.mean(0)) <= NEAR_MEAN * group.std(0) + 1e-12 * abs(own)
        )
        if np.ma.filled(fitting, False).all() and not (group == own).all():
            found, summed_rows = [*found, row], summed_rows + len(group)
    evident = 2 * len(found) > min(judged.sum(), JUDGED_GROUPS) and summed_rows >= FEWEST_SUMMED
    return found[0] if evident else None


def _mark(position: int, sample: Sequence[str], rows: int) -> str:
    """Where most rows have the word, as in `Rain total`, it says what was measured. No blank is sampled."""
    cell, judged = f"c{position}", sample[:JUDGED_CELLS]
    share = sum(WORD_TOTAL.search(each) is not None for each in judged) / max(len(judged), 1)
    bare = f"regexp_full_match({cell}, {literal(BARE_TOTAL.pattern)})"
    worded = f"regexp_matches({cell}, {literal(WORD_TOTAL.pattern)})"
    if share * len(sample) > max(USUAL * rows, 4):
        if 2 * sum(BARE_TOTAL.fullmatch(each) is not None for each in judged) > len(judged):
            return "0"
        worded = "false"
    return f"CASE WHEN {bare} THEN {BARE} WHEN {worded} THEN {WORDED} ELSE 0 END"
