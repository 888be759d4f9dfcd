"""Symbolic sizes as Python formulas, which the runtime evaluates without TVM."""

from tvm import tirx
from tvm.ir import Call

from tvm_vision.language.expr import Expr

_BINARY = {
    tirx.Add: "({} + {})",
    tirx.Sub: "({} - {})",
    tirx.Mul: "({} * {})",
    tirx.FloorDiv: "({} // {})",
    tirx.FloorMod: "({} % {})",
    tirx.Min: "min({}, {})",
    tirx.Max: "max({}, {})",
    tirx.EQ: "({} == {})",
    tirx.NE: "({} != {})",
    tirx.LT: "({} < {})",
    tirx.LE: "({} <= {})",
    tirx.GT: "({} > {})",
    tirx.GE: "({} >= {})",
    tirx.And: "({} and {})",
    tirx.Or: "({} or {})",
    tirx.RShift: "({} >> {})",
    tirx.BitwiseAnd: "({} & {})",
}


def formula(size: Expr) -> str:
    match size:
        case tirx.Var():
            return str(size.name)
        case tirx.IntImm():
            return str(int(size.value))
        case tirx.FloatImm():
            return repr(size.value)
        case Call():  # In a row requirement, an element of a table.
            table, *indices = size.args
            return f"{table.name}[{', '.join(map(formula, indices))},]"
        case tirx.Cast():
            return formula(size.value)
        case tirx.Not():
            return f"(not {formula(size.a)})"
        case tirx.Select():
            return f"({formula(size.true_value)} if {formula(size.condition)} else {formula(size.false_value)})"
    return _BINARY[type(size)].format(formula(size.a), formula(size.b))
