"""Combines the traces of several batches into the loss, or the gradient, of all of them as one batch."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from ignite_es.errors import UsageError
from ignite_es.training.evaluation.loss_trace import LossTrace, SmoothedStatistic, Statistic

#: Covers rounding in half precision. It verifies the structure of a trace, and not a result.
_TRACE_TOLERANCE = 3e-2


class UnknownReductionError(UsageError):
    def __init__(self, purpose: str = "the loss of the whole set") -> None:
        super().__init__(
            purpose
            if "loss_weight" in purpose  # When it is unpickled.
            else f"Cannot determine the reduction of this loss, which {purpose} needs. Set "
            "loss_weight='samples' if it is a mean over samples, 'sum' if it is a sum, or a function of "
            "(inputs, target) that returns the denominator of the mean."
        )


def combine_traces(traces: Sequence[LossTrace], is_verified: bool) -> float:
    """Return the loss of all batches as one. The traces must hold floats.

    `is_verified` is whether the caller compares such a result with a call of the loss. Otherwise a reading
    that is only likely is rejected.
    """
    if len(traces) == 1:
        return float(traces[0].loss)
    try:
        return sum(
            value * coefficient
            for values, coefficients in _resolve_terms(traces, is_verified)
            for value, coefficient in zip(
                values, coefficients or [1 / len(values)] * len(values), strict=True
            )
            if coefficient  # The mean over no targets is NaN.
        )
    except UnknownReductionError:
        if all(math.isfinite(trace.loss) for trace in traces):
            raise
        if len(finite_traces := [trace for trace in traces if math.isfinite(trace.loss)]) > 1:
            combine_traces(finite_traces, is_verified)  # It raises if NaN was not the cause.
        return math.nan


def compute_gradient_factor(traces: Sequence[LossTrace], scales: Sequence[float], is_verified: bool) -> float:
    """Return the factor that turns the sum of the scaled batch losses into the loss of all batches as one."""
    if not all(math.isfinite(trace.loss) or scale == 0 for trace, scale in zip(traces, scales, strict=True)):
        return 1.0  # Training has diverged, which the stopper reports.
    weights = [0.0 if _is_empty(trace) else scale for trace, scale in zip(traces, scales, strict=True)]
    factors: list[float] = []
    for values, coefficients in _resolve_terms(traces, is_verified):
        if coefficients is None:
            factors += [1 / math.fsum(weights)] if any(values) and any(weights) else []
        else:
            entries = zip(values, coefficients, weights, strict=True)
            factors += [c / scale if scale else math.inf for value, c, scale in entries if c and value]
    if not all(math.isclose(factor, factors[0], rel_tol=1e-3) for factor in factors) or math.inf in factors:
        raise UnknownReductionError
    return factors[0] if factors else 1.0


def _is_empty(trace: LossTrace) -> bool:
    """Return whether the batch has no targets, for which code returns 0, or divides by 1 instead of 0."""
    return float(trace.loss) == 0 and all(
        math.inf in term.divisors
        or (term.value == 0 and not term.is_coupled and (term.denominator in (None, 0, 1) or not term.size))
        for term in trace.terms
    )


def _resolve_terms(
    traces: Sequence[LossTrace], is_verified: bool
) -> list[tuple[list[float], list[float] | None]]:
    """For each term, return its value in each batch, and the coefficients that combine these values.

    The coefficients are `None` for a term that does not depend on the batch, such as weight decay.
    """
    indices = [index for index, trace in enumerate(traces) if not _is_empty(trace)]
    used_traces = [traces[index] for index in indices]
    if len({tuple(len(term.divisors) for term in trace.terms) for trace in used_traces}) > 1:
        raise UnknownReductionError
    if len({(trace.factors, trace.settings) for trace in used_traces}) > 1:
        raise UnknownReductionError
    columns = list(zip(*(trace.terms for trace in used_traces), strict=True))
    values = [[term.value / (math.prod(term.divisors) or math.nan) for term in column] for column in columns]
    for trace, term_values in zip(used_traces, zip(*values, strict=True), strict=True):
        if abs(sum(term_values) - trace.loss) > _TRACE_TOLERANCE * sum(map(abs, term_values)):
            raise UnknownReductionError
    shapes = [trace.shape for trace in used_traces]
    # A hand-written sum may have been normalized by a Python number, unless it goes with one of torch's.
    allows_sum = is_verified or any(
        term.is_torch_loss and term.denominator is None and not term.is_weighted for term, *_ in columns
    )
    resolved: list[tuple[list[float], list[float] | None]] = []
    for column, column_values in zip(columns, values, strict=True):
        coefficients = _compute_coefficients(column, column_values, shapes, allows_sum, is_verified)
        if coefficients is None:
            resolved.append((column_values[:1] * len(traces), None))
            continue
        by_index = dict(zip(indices, zip(column_values, coefficients, strict=True), strict=True))
        entries = [by_index.get(index, (0.0, 0.0)) for index in range(len(traces))]
        resolved.append(([value for value, _ in entries], [coefficient for _, coefficient in entries]))
    return resolved


def _compute_coefficients(
    terms: Sequence[Any],
    values: list[float],
    shapes: list[tuple[int, ...]],
    allows_sum: bool,
    is_verified: bool,
) -> list[float] | None:
    """Raise `UnknownReductionError` unless the observations have only one reading."""
    if len(terms) == 1:
        return [1.0]
    batch_sizes, sizes = [shape[0] for shape in shapes], [term.size for term in terms]
    columns = [list(column) for column in zip(*(term.divisors for term in terms), strict=True)]
    # Integer factors that equal the batch size. Halving is too common to count as one.
    is_exempt = set(batch_sizes) == {2} or (is_verified and max(batch_sizes) > 1)
    has_batch_size_factor = not is_exempt and any(
        [max(d, 1 / Fraction(d)) if isinstance(d, int | Fraction) and d else None for d in column]
        == batch_sizes
        for column in columns
    )
    if len(set(values)) == 1 and not (terms[0].is_torch_loss and (values[0] or terms[0].is_coupled)):
        if has_batch_size_factor and values[0]:
            raise UnknownReductionError
        return None
    # A square tensor in only some batches has that shape by chance.
    if all(
        term.is_coupled or size == 1 < max(batch_sizes) for term, size in zip(terms, batch_sizes, strict=True)
    ):
        raise UnknownReductionError
    # A tensor with a batch dimension has a size that varies with the batch, or is a multiple of its size.
    has_batch_dimension = len(set(sizes)) > 1 or (
        len(set(batch_sizes)) == 1 and sizes[0] % batch_sizes[0] == 0
    )
    is_sum = all(term.denominator is None for term in terms)
    is_observed = all(term.size or term.denominator == 0 for term in terms)  # A selection may be empty.
    if not is_observed or not (terms[0].is_torch_loss or has_batch_dimension):
        raise UnknownReductionError
    if not is_sum and any(term.denominator is None for term in terms):
        raise UnknownReductionError
    if is_sum:
        counts = _find_count_divisors(columns, batch_sizes, sizes, shapes)
        if not counts and allows_sum:
            return [1.0] * len(terms)
        # A count of 1 may be the lower bound of a count of 0.
        if not counts or any(1 in column and column not in (batch_sizes, sizes) for column in counts):
            raise UnknownReductionError
        weights = [math.prod(row) for row in zip(*counts, strict=True)]
    else:
        # A mean that is scaled by the batch size may be a sum, or a mean of each sample's mean.
        weights = [term.denominator for term in terms]
        is_unambiguous = set(batch_sizes) == {1} and len(set(weights)) == 1
        if any(len(set(column)) > 1 for column in columns) or (has_batch_size_factor and not is_unambiguous):
            raise UnknownReductionError
    clamped_counts = [term.clamped_count for term in terms]
    total = max(sum(weights) - sum(clamped_counts), *clamped_counts)
    return [weight / (total or math.nan) for weight in weights]


def _find_count_divisors(
    columns: list[list[float]], batch_sizes: list[int], sizes: list[int], shapes: list[tuple[int, ...]]
) -> list[list[float]]:
    """Return those divisors of a sum that count its samples or elements. The others are constants."""
    flags = [all(isinstance(divisor, Statistic) for divisor in column) for column in columns]
    if any(all(isinstance(divisor, SmoothedStatistic) for divisor in column) for column in columns):
        raise UnknownReductionError
    columns = [[round(abs(float(divisor)), 6) for divisor in column] for column in columns]
    counts = [
        column for column, is_count in zip(columns, flags, strict=True) if is_count or len(set(column)) > 1
    ]
    if not all(divisor.is_integer() for column in counts for divisor in column):
        raise UnknownReductionError
    if batch_sizes not in counts and sizes not in counts and not any(flags):
        counts += [column for column in columns if column not in counts and column in (batch_sizes, sizes)][
            :1
        ]
    if batch_sizes in counts or sizes in counts or any(flags):
        return counts
    for dimension in zip(*shapes, strict=False):
        for column in columns:
            is_multiple = len({*dimension}) == len({*column}) == 1 and column[0] % max(1, dimension[0]) == 0
            if column == list(dimension) or (is_multiple and column[0] > 1 and not counts):
                raise UnknownReductionError
    return counts
