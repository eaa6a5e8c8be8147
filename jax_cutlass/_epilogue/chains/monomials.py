"""Writes a node as a product of powers, so that two spellings of one weight can be compared.

where(keep, dp, 0) / 0.9 * l**-2 * e    ->    dp * e * 0.9**-1 * l**-2, wherever `keep` holds
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from jax_cutlass._base.dtypes import BOOL, FLOAT32, HALVES
from jax_cutlass._epilogue.masks import Condition, conditions_of
from jax_cutlass._epilogue.optimize import is_moderate
from jax_cutlass._epilogue.program import Builder


def uncast(builder: Builder, number: int) -> int:
    """The node behind any casts between float32 and 16 bits."""
    node = builder.nodes[number]
    if node.operation != "convert_element_type":
        return number
    dtypes = {node.dtype, builder.nodes[node.arguments[0]].dtype}
    return uncast(builder, node.arguments[0]) if dtypes <= {FLOAT32, *HALVES} else number


@dataclass(frozen=True)
class Monomial:
    # The power of each node. A node that stands above and below the line has two entries.
    numerator: Mapping[int, int]
    denominator: Mapping[int, int]
    # It is 0 wherever one of these does not hold.
    gates: frozenset[Condition]

    @classmethod
    def of(cls, builder: Builder, root: int) -> "Monomial":
        above, below, gates = Counter[int](), Counter[int](), set[Condition]()
        pending = [(root, 1)]
        while pending:
            number, power = pending.pop()
            node = builder.nodes[number := uncast(builder, number)]
            if node.operation in ("mul", "div"):
                sign = 1 if node.operation == "mul" else -1
                pending += zip(node.arguments, (power, sign * power), strict=True)
            elif node.operation == "integer_pow" and node.detail[0]:
                pending.append((node.arguments[0], power * node.detail[0]))
            elif node.operation == "neg":
                pending += [(node.arguments[0], power), (builder.constant(-1, FLOAT32), power)]
            elif power > 0 and (chosen := _open_case(builder, number)) is not None:
                gates |= conditions_of(builder, node.arguments[0], chosen)
                pending.append((node.arguments[1 + chosen], power))
            else:
                (above if power > 0 else below)[number] += abs(power)
        return cls(above, below, frozenset(gates))

    def quotient(
        self, builder: Builder, divisor: "Monomial", without: int, admits: Callable[[int], bool]
    ) -> int | None:
        """Returns the node of `self / (divisor * without)`, if `admits` takes all its factors.

        Only a constant may be divided out. Any other factor of the divisor might be 0 or infinite
        where this one is not, so it must be a factor of this one too.
        """
        above, below = Counter(self.numerator), Counter(self.denominator)
        above.subtract([without])
        above.subtract(divisor.numerator)
        below.subtract(divisor.denominator)
        if self.gates != divisor.gates:
            return None
        result = builder.constant(1, FLOAT32)
        for powers, sign in ((above, 1), (below, -1)):
            for number, power in filter(lambda pair: pair[1], powers.items()):
                value = builder.constant_value(number)
                is_harmless = value is not None and is_moderate(float(value))
                if not admits(number) or (power < 0 and not is_harmless):
                    return None
                base = builder.convert(number, FLOAT32)
                factor = builder.apply("integer_pow", base, detail=(sign * power,))
                result = builder.apply("mul", result, factor)
        return result


def _open_case(builder: Builder, number: int) -> bool | None:
    """For a `where` with one case of 0, the value of its condition that picks the other."""
    node = builder.nodes[number]
    if node.operation != "select_n" or builder.nodes[node.arguments[0]].dtype != BOOL:
        return None
    zeros = [builder.constant_value(case) == 0 for case in node.arguments[1:]]
    return bool(zeros[0]) if any(zeros) else None
