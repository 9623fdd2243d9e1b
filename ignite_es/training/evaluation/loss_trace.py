"""Observes how a loss reduces a real batch, to combine the losses of several batches exactly.

A traced loss is a sum of terms, each a sum or a mean over a tensor, times scalar factors. Nothing is run
twice: the denominators are read from the calls that computed the loss. A term is rejected if its tensor
derives from a statistic of the batch or from pairs of samples, since it then has no per-sample values.
"""

import math
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

type Number = Tensor | float
#: An integer, or the reciprocal of one, may be a batch size.
type Divisor = Number | Fraction
DEFAULT_IGNORE_INDEX = -100
BINARY_LOSSES = ("binary_cross_entropy", "binary_cross_entropy_with_logits")
CLASS_LOSSES = ("cross_entropy", "nll_loss")
_OTHER_LOSSES = (*BINARY_LOSSES, *CLASS_LOSSES, "kl_div")
_REDUCTIONS = ("sum", "mean", "nansum", "count_nonzero")
_CONVERSIONS = ("to", "float", "double", "half", "type", "type_as", "cpu", "clone", "detach", "contiguous")
_CONVERSIONS_AND_VIEWS = (*_CONVERSIONS, "squeeze", "unsqueeze", "reshape", "view", "flatten", "nan_to_num")
#: These keep a denominator from being zero.
_LOWER_BOUNDS = ("clamp", "clamp_min", "clip", "max", "maximum")
#: Along the batch dimension, these make an element depend on other samples.
_MIXING_FUNCTIONS = ("cumsum", "logcumsumexp", "logsumexp", "softmax", "log_softmax", "std", "var")
#: These write a Python number into a tensor.
_FILLING_FUNCTIONS = ("__setitem__", "where", "masked_fill", "masked_fill_", "fill_", "full", "full_like")
_PRODUCTS = ("matmul", "mm", "einsum")
#: The batch statistics before these are the model's, like those of BatchNorm, and not part of the loss.
_LAYERS = ("linear", "addmm", "conv", "embedding")
_SYNONYMS = {"truediv": "div", "true_divide": "div", "divide": "div", "itruediv": "div", "multiply": "mul"}
_SYNONYMS |= {"iadd": "add", "radd": "add", "isub": "sub", "imul": "mul", "rmul": "mul", "negative": "neg"}


class Statistic(float):
    """A Python number that was read from a reduction of the batch, as by `mask.sum().item()`."""


class SmoothedStatistic(float):
    """A Python number that is 1 more than such a statistic."""


class Term(NamedTuple):
    """`value`, divided by each of `divisors`.

    Fields:
        denominator: The count that `value` already includes, or `None` if it is a sum or was not reduced.
        size: The number of elements that were reduced, or 0 if the reduction was not observed.
        is_torch_loss: Whether one of torch's loss functions computed it, which always depends on the batch.
        is_coupled: Whether a sample's loss depends on the other samples, as with in-batch negatives.
        row_count: The first dimension of the reduced tensor.
        is_weighted: Whether that function got a weight for each element, which may normalize its sum.
        clamped_count: The part of `denominator` that a lower bound has added.
    """

    value: Number
    denominator: Number | None = None
    size: int = 0
    is_torch_loss: bool = False
    divisors: tuple[Divisor, ...] = ()
    is_coupled: bool = False
    row_count: int = 0
    is_weighted: bool = False
    clamped_count: Number = 0.0


class LossTrace(NamedTuple):
    """One batch's loss. `shape` has the first two dimensions of its labels, or only the batch size."""

    loss: Number
    terms: list[Term]
    shape: tuple[int, ...]
    #: The Python numbers that scaled a tensor after a statistic of the batch had been read.
    factors: tuple[float, ...] = ()
    #: The options of torch's loss functions, such as a margin or a checksum of the class weights.
    settings: tuple[Number, ...] = ()

    @property
    def is_linear(self) -> bool:
        """Whether it has only sums and means, with constant factors."""
        has_known_terms = all(
            (term.size or not isinstance(term.value, Tensor)) and not term.is_coupled for term in self.terms
        )
        return has_known_terms and not any(
            isinstance(d, Tensor) for term in self.terms for d in term.divisors
        )

    @property
    def main_weight(self) -> Number:
        """A number that is proportional to the batch's weight, if the loss is additive."""
        term = max(
            self.terms, key=lambda term: (term.is_torch_loss, term.denominator is not None, term.size > 0)
        )
        divisors = (float(d) if isinstance(d, Fraction) else d for d in term.divisors)
        return abs(math.prod(divisors, start=1 if term.denominator is None else term.denominator))  # type: ignore[return-value]

    def to_floats(self) -> "LossTrace":
        terms = [
            term._replace(
                value=float(term.value),
                denominator=None if term.denominator is None else float(term.denominator),
                divisors=tuple(float(d) if isinstance(d, Tensor) else d for d in term.divisors),
                clamped_count=float(term.clamped_count),
            )
            for term in self.terms
        ]
        return self._replace(
            loss=float(self.loss), terms=terms, settings=tuple(sorted({*map(float, self.settings)}))
        )


class _Call(NamedTuple):
    name: str
    args: tuple[Any, ...]
    result: Tensor
    value: Any  # A copy of a scalar result, or the total of a partly reduced one.
    term: Term | None  # Set for a reduction.


class LossTracer(TorchFunctionMode):
    """Records the reductions and the scalar arithmetic in its context. It does not change any result.

    Args:
        buffer_ids: The ids of the model's and the loss's buffers, which like parameters hold no samples.
    """

    def __init__(self, batch_size: int, buffer_ids: Container[int] = ()) -> None:
        super().__init__()
        self._batch_size, self._buffer_ids = max(1, batch_size), buffer_ids
        #: The tensors that derive only from parameters and buffers.
        self._weights = WeakIdKeyDictionary()
        self._calls: list[_Call] = []
        #: The non-scalar tensors that were reduced over their first dimension, and those derived from them.
        self._vectors: list[Tensor] = []
        #: The tensors with an element that depends on several samples.
        self._coupled = WeakIdKeyDictionary()
        self._statistics: list[float] = []
        self._factors: list[float] = []
        self._settings: list[Number] = []
        #: The sum of squares of which a tensor is the root.
        self._norms = WeakIdKeyDictionary()
        #: The name and the input of each binary cross-entropy.
        self.binary_loss_inputs: list[tuple[str, Tensor]] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        if name in ("__setitem__", "topk") or isinstance(result, Tensor):
            self._observe_call(name, args, kwargs or {}, result)
        elif name in ("item", "tolist", "__int__", "__float__") and args[0] in self._coupled:
            self._statistics += [result, max(result, 1)] if type(result) in (int, float) else []
        return result

    @contextmanager
    def observe(self, force_eager: bool = True) -> Iterator[None]:
        """Compiled code would be compiled again for the tracer. `force_eager` is a setting of the process."""
        with torch.compiler.set_stance("force_eager") if force_eager else nullcontext(), self:
            yield

    def create_traces(self, losses: Mapping[str, Tensor], shape: tuple[int, ...]) -> dict[str, LossTrace]:
        """Return each loss as a sum of terms. What is not linear is a single term of size 0."""
        terms: dict[int, list[Term] | None] = {}
        values: dict[int, Tensor] = {}
        for call in self._calls:
            terms[id(call.result)] = _derive_terms(call, terms, values)
            if call.value is not None:
                values[id(call.result)] = call.value
        traces = {}
        for name, loss in losses.items():
            loss_terms = terms.get(id(loss)) or [Term(loss.detach())]
            traces[name] = LossTrace(
                loss.detach(),
                list(map(self._mark_statistics, loss_terms)),
                shape,
                tuple(self._factors),
                tuple(self._settings),
            )
        return traces

    def _mark_statistics(self, term: Term) -> Term:
        """Batches with equal counts would otherwise make a count look like a constant."""

        def is_statistic(divisor: Divisor) -> bool:
            is_count = not isinstance(divisor, Tensor) and (divisor > 1 or type(divisor) is int)
            return is_count and any(abs(float(divisor) - value) < 1e-3 for value in self._statistics)

        if term.denominator is not None:
            return term

        def mark(divisor: Divisor) -> Divisor:
            if is_statistic(divisor):
                return Statistic(divisor)
            is_smoothed = not isinstance(divisor, Tensor) and divisor > 1 and divisor - 1 in self._statistics
            return SmoothedStatistic(divisor) if is_smoothed and divisor != self._batch_size else divisor

        return term._replace(divisors=tuple(map(mark, term.divisors)))

    def _observe_call(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        inputs = [
            item
            for value in (*args, *kwargs.values())
            for item in (value if isinstance(value, list | tuple) else (value,))
            if isinstance(item, Tensor)
        ]
        is_coupled = bool(self._coupled) and any(map(self._coupled.__contains__, inputs))
        if self._statistics and name in _FILLING_FUNCTIONS:
            self._factors += [value for value in (*args, *kwargs.values()) if isinstance(value, float)]
        if is_torch_loss_name(name) and inputs:
            self._settings += _summarize_loss_options(name, inputs[0], kwargs)
        if not isinstance(result, Tensor):
            if is_coupled or (name == "topk" and inputs[0].ndim == 1):
                self._coupled.update(dict.fromkeys(result or inputs[:1]))
            return
        if name.startswith(_LAYERS):
            self._factors.clear()
        elif self._statistics and result.ndim and _normalize_name(name) in ("mul", "div"):
            self._factors += [value for value in args if type(value) in (int, float)]
        if name in BINARY_LOSSES:
            self.binary_loss_inputs.append((name, inputs[0]))
        term = _create_term(name, args, kwargs, result)
        term = term and term._replace(is_coupled=is_coupled)
        if result.ndim == 0 and inputs:
            term = term or self._observe_norm(name, args, kwargs, result, is_coupled)
        is_stack = name == "stack" and all(tensor.ndim == 0 for tensor in inputs)
        if (
            term
            or result.ndim == 0
            or is_stack
            or ((is_coupled or self._vectors) and inputs and self._is_derived(inputs))
        ):
            if result.ndim:
                self._vectors.append(result)
            value = result.detach().sum() if term or result.ndim == 0 else None
            operands = tuple(inputs) if name == "stack" else (inputs[0],) if term else tuple(args)
            self._calls.append(_Call(name, operands, result, value, term))
        if inputs and all(map(self._is_weight, inputs)):
            self._weights[result] = None
            return
        if term or (name in _MIXING_FUNCTIONS and _includes_first_dimension(inputs[0], args, kwargs)):
            is_coupled |= result.ndim == 0 or inputs[0].shape[:1] == (self._batch_size,)
        is_coupled |= name in ("bincount", "histc")
        if (is_coupled and not name.startswith(_LAYERS)) or self._combines_samples(name, inputs, result):
            self._coupled[result] = None

    def _observe_norm(
        self, name: str, args: Any, kwargs: Any, result: Tensor, is_coupled: bool
    ) -> Term | None:
        """Return the term of a squared Euclidean norm, which is a sum."""
        order = args[1] if len(args) > 1 else kwargs.get("p")
        if not args or isinstance(order, Tensor):
            return None
        if name == "norm" and args[0].ndim and order in (2, "fro"):
            self._norms[result] = Term(0.0, None, args[0].numel(), is_coupled=is_coupled)
        is_square = name == "square" or (_normalize_name(name) == "pow" and order == 2)
        return self._norms.get(args[0]) if is_square and isinstance(args[0], Tensor) else None

    def _is_weight(self, tensor: Tensor) -> bool:
        return (
            isinstance(tensor, torch.nn.Parameter)
            or id(tensor) in self._buffer_ids
            or tensor in self._weights
        )

    def _is_derived(self, inputs: list[Tensor]) -> bool:
        return all(tensor.ndim == 0 or any(tensor is vector for vector in self._vectors) for tensor in inputs)

    def _combines_samples(self, name: str, inputs: list[Tensor], result: Tensor) -> bool:
        """Return whether the result is a statistic such as a maximum, or has an element for each pair."""
        if not (inputs and result.is_floating_point()):
            return False
        if result.ndim == 0:
            return inputs[0].numel() > 1 and not name.startswith(("__getitem__", "new_"))
        # With several views of each sample, the sides of the matrix are multiples of the batch size.
        shape, name = result.shape[:2], _normalize_name(name)
        if (
            len(shape) < 2
            or any(size % self._batch_size for size in shape)
            or any(map(self._is_weight, inputs))
        ):
            return False
        if name == "cdist" or name in _PRODUCTS:
            return result.ndim == 2
        return name in ("sub", "cosine_similarity") and all(tensor.shape[:2] != shape for tensor in inputs)


def _summarize_loss_options(name: str, output: Tensor, options: Mapping[str, Any]) -> list[Number]:
    """Weights for each element are left out, since those differ between batches by design."""
    numbers: list[Number] = [value for value in options.values() if isinstance(value, float)]
    weight = options.get("weight" if name in CLASS_LOSSES else "pos_weight")
    if isinstance(weight, Tensor) and (
        name in CLASS_LOSSES or weight.ndim < output.ndim or weight.numel() == 1
    ):
        numbers.append(weight.detach().flatten().float().cumsum(0).sum())
    return numbers


def _includes_first_dimension(tensor: Tensor, args: Any, kwargs: Any) -> bool:
    dims = kwargs.get("dim", kwargs.get("axis", args[1] if len(args) > 1 else None))
    return not {None, 0, -tensor.ndim}.isdisjoint(dims if isinstance(dims, tuple | list) else (dims,))


def _create_term(name: str, args: Any, kwargs: Any, result: Tensor) -> Term | None:
    """Return a term without its value, if the call reduces a tensor over its first dimension."""
    first = args[0] if args else kwargs.get("input")
    if name in _REDUCTIONS and isinstance(first, Tensor):
        if result.ndim == 0 or _includes_first_dimension(first, args, kwargs):
            count = first.numel() // max(1, result.numel()) if name == "mean" else None
            return Term(0.0, count, first.numel(), row_count=len(first) if first.ndim else 0)
    elif is_torch_loss_name(name) and result.ndim == 0 and len(args) > 1:
        is_weighted = name not in CLASS_LOSSES and kwargs.get("weight") is not None
        denominator = count_loss_elements(name, args[0], args[1], kwargs)
        return Term(0.0, denominator, args[0].numel(), True, is_weighted=is_weighted)
    return None


def _normalize_name(name: str) -> str:
    return _SYNONYMS.get(name.strip("_"), name.strip("_"))


def is_torch_loss_name(name: str) -> bool:
    return name.endswith("_loss") or name in _OTHER_LOSSES


def count_loss_elements(
    name: str, output: Tensor, target: Tensor, options: Mapping[str, Any]
) -> Number | None:
    """Return the denominator of the function `name` in `torch.nn.functional`, or `None` for a sum."""
    reduction, weight = options.get("reduction", "mean"), options.get("weight")
    if reduction == "sum" or options.get("size_average") is False:
        return None
    if name in CLASS_LOSSES and not target.is_floating_point():
        mask = target != options.get("ignore_index", DEFAULT_IGNORE_INDEX)
        return mask.sum() if weight is None else (weight[target.long() * mask] * mask).sum()
    if name == "ctc_loss":
        return output.shape[1]
    if name == "cross_entropy":
        return output.numel() // output.shape[min(1, output.ndim - 1)]
    if weight is not None and name in ("mse_loss", "l1_loss"):
        return weight.detach().sum()
    is_per_row = reduction == "batchmean" or name.startswith(("multi", "triplet", "cosine"))
    return len(output) if is_per_row and output.ndim else output.numel()


def _derive_terms(
    call: _Call, terms: dict[int, list[Term] | None], values: dict[int, Tensor]
) -> list[Term] | None:
    """Return the terms whose sum is the total of the call's result, or `None` if it is not linear."""

    def get_value(operand: Any) -> Any:
        return values.get(id(operand), operand.detach()) if isinstance(operand, Tensor) else operand

    def is_scalar(operand: Any) -> bool:
        return operand.ndim == 0 if isinstance(operand, Tensor) else isinstance(operand, int | float)

    def get_terms(operand: Any) -> list[Term] | None:
        return terms.get(id(operand)) or ([Term(get_value(operand))] if is_scalar(operand) else None)

    def divide(dividend: list[Term] | None, divisor: Divisor) -> list[Term] | None:
        return dividend and [term._replace(divisors=(*term.divisors, divisor)) for term in dividend]

    name, args = _normalize_name(call.name), call.args
    if call.term:
        if call.term.is_torch_loss or not terms.get(id(args[0])):
            return [call.term._replace(value=call.value)]
        if call.term.denominator is None or args[0].ndim == 0:
            return terms[id(args[0])]
        return divide(terms[id(args[0])], call.term.denominator)
    if name in _CONVERSIONS_AND_VIEWS:
        return terms.get(id(args[0]))
    if name in _LOWER_BOUNDS and call.result.ndim == 0 and (inner := terms.get(id(args[0]))):
        total, clamped_count = _find_total(inner), call.value - get_value(args[0])
        return [total._replace(value=call.value, clamped_count=clamped_count)] if total else None
    if name == "neg":
        return divide(terms.get(id(args[0])), -1)
    if name == "stack" or (name in ("add", "sub", "rsub") and len(args) == 2):
        if name != "stack" and call.result.ndim and any(map(is_scalar, args)):
            return None
        parts = [get_terms(operand) for operand in args]
        if name.endswith("sub"):
            parts[name == "sub"] = divide(parts[name == "sub"], -1)
        return [term for part in parts for term in part or ()] if all(parts) else None
    if name == "mul" and len(args) == 2:
        product, factor = args if terms.get(id(args[0])) else args[::-1]
        if not is_scalar(factor):
            return None
        if isinstance(factor, Tensor):
            return divide(terms.get(id(product)), 1 / get_value(factor))
        reciprocal = Fraction(1, factor) if isinstance(factor, int) and factor > 1 else 1 / (factor or 1)
        return divide(terms.get(id(product)), reciprocal if factor else math.inf)
    if name == "div" and len(args) == 2 and is_scalar(args[1]) and (dividend := terms.get(id(args[0]))):
        # A constant total of as many elements or rows is that of their weights.
        total = None if getattr(args[1], "requires_grad", False) else _find_total(terms.get(id(args[1])))
        if total and all(
            term.denominator is None and (term.size == total.size or term.row_count == total.row_count > 0)
            for term in dividend
        ):
            count = get_value(args[1])
            return [
                term._replace(value=term.value / count, denominator=count, clamped_count=total.clamped_count)
                for term in dividend
            ]
        addends = terms.get(id(args[1])) or []
        constants = [term.value for term in addends if isinstance(term.value, int | float)]
        if any(term.size for term in addends) and any(abs(constant) >= 1e-3 for constant in constants):
            return None  # The whole set has a smoothing constant once, and not once for each batch.
        return divide(dividend, get_value(args[1]))
    return None


def _find_total(terms: list[Term] | None) -> Term | None:
    """Return `None` unless the terms are one plain sum, such as that of a mask, and at most an epsilon."""
    sums = [term for term in terms or () if not (isinstance(term.value, float) and abs(term.value) < 1e-3)]
    return (
        sums[0]
        if len(sums) == 1 and sums[0].size and sums[0].denominator is None and not sums[0].divisors
        else None
    )
