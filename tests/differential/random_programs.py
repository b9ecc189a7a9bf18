"""Generates random well-typed Stan snippets that stay in range and end.

A snippet declares variables, changes them with a few statements, and sums them into `out`. Every vector has 4 elements
and every matrix is 4 by 3. A variable of the class `index` always lies in 1:4.
"""

import random
import re
from dataclasses import dataclass, field, replace

DATA = """int N; real c; vector[4] d; matrix[4, 3] X; array[4] int idx;
array[2, 4] int table; vector[40] long_d; array[40] int long_idx;"""
PARAMETERS = "real a; real b; vector[4] v; matrix[4, 3] P;"
DECLARATIONS = {
    "real": "real",
    "index": "int",
    "counter": "int",
    "vector": "vector[4]",
    "matrix": "matrix[4, 3]",
    "reals": "array[4] real",
    "indices": "array[4] int",
    "table": "array[2, 4] int",
    "vectors": "array[2] vector[4]",
}
GLOBALS = {
    "real": ["c", "a", "b", "a"],
    "index": ["N"],
    "vector": ["d", "v"],
    "matrix": ["X", "P"],
    "indices": ["idx"],
    "table": ["table"],
}
DATA_NAMES = {"c", "N", "d", "X", "idx", "table"}

# <class> stands for a random expression of that class, and [class] for a variable of it.
EXPRESSIONS = {
    "real": [
        *("[real]",) * 5,
        *("0", "1", "0.5", "-1.25", "(<real> + <real>)", "(<real> - <real>)", "(<real> * <real>)", "tanh(<real>)"),
        *("(<real> / 3)", "sin(<real>)", "log1p_exp(<real>)", "inv_logit(<real>)", "(0.5 * <counter>)", "(-<real>)"),
        *("[vector][<index>]",) * 3,
        *("[matrix][<index>, 2]", "[matrix][<index>][3]", "[reals][<index>]", "[vectors][2, <index>]"),
        *("sum(<vector>)", "dot_product(<vector>, <vector>)", "log_sum_exp(<vector>)", "mean([vector][2:3])"),
        *("(<condition> ? <real> : <real>)", "(<condition> * <real>)", "<vector>[<index>]", "[vector][2:4][2]"),
        *("normal_lpdf(<real> | <real>, 2)", "normal_lpdf(<vector> | <real>, 1.5)", "normal_lcdf(<real> | 0, 9)"),
        *("sum(head([vector], <index>))", "sum([vector][1:<index>])", "log_mix(0.3, <real>, <real>)"),
    ],
    "index": [
        *("[index]",) * 8,
        *("1", "1", "2", "3", "4", "[indices][<index>]", "[table][2, <index>]", "(5 - <index>)"),
        *("(1 + abs(<counter>) % 4)", "min(<index>, <index>)", "(<condition> ? <index> : <index>)"),
        *("(1 + <condition>)", "max([indices])", "((<index> + 1) %/% 2)"),
    ],
    "counter": [
        *("[counter]",) * 4,
        *("0", "1", "<index>", "<index>", "(<counter> + <counter>)", "(<counter> - <index>)", "(2 * <index>)"),
        *("sum([indices])", "sum([table][1])", "(<counter> %/% <index>)", "(<counter> % <index>)", "<condition>"),
    ],
    "condition": [
        *("(<real> > <real>)", "([real] > 0)", "([real] < 0.3)", "([real] == 1)", "([vector][<index>] > 0)") * 2,
        *("(<index> > 2)", "(<index> == <index>)", "(<counter> != 0)", "([indices][<index>] < 3)", "(!<condition>)"),
        *(
            "(<condition> && <condition>)",
            "(<condition> || <condition>)",
            "(0.5 * [counter] > 0.7)",
            "(sum(<vector>) > 0)",
        ),
    ],
    "vector": [
        *("[vector]",) * 7,
        *("rep_vector(<real>, 4)", "(<vector> + <vector>)", "(<real> * <vector>)", "(<vector> .* <vector>)"),
        *("tanh(<vector>)", "[vector][<indices>]", "[matrix][:, 2]", "(<matrix> * [vector][1:3])", "[vectors][1]"),
        *("to_vector(<reals>)", "reverse([vector])", "cumulative_sum(<vector>)", "([<real>, 1, <real>, 0]')"),
        *("append_row([vector][3:4], [vector][1:2])", "(<condition> ? <vector> : <vector>)", "zeros_vector(4)"),
    ],
    "matrix": ["[matrix]", "[matrix]", "rep_matrix(<vector>, 3)", "rep_matrix(0, 4, 3)", "(<real> * <matrix>)"],
    "reals": ["[reals]", "to_array_1d(<vector>)", "rep_array(1.0 * <real>, 4)", "{<real>, 0.5, <real>, 1.0}"],
    "indices": ["[indices]", "[indices]", "[table][1]", "{<index>, 2, <index>, 4}", "rep_array(<index>, 4)"],
    "table": ["[table]", "{<indices>, <indices>}", "rep_array(1, 2, 4)"],
    "vectors": ["[vectors]", "{<vector>, <vector>}", "rep_array(<vector>, 2)"],
}
LEAVES = {
    **{"real": "0.75", "index": "2", "counter": "1", "condition": "([real] > 0.1)", "vector": "rep_vector(0.5, 4)"},
    **{"matrix": "rep_matrix(0.5, 4, 3)", "reals": "rep_array(0.5, 4)", "indices": "{2, 1, 4, 4}"},
    **{"table": "rep_array(3, 2, 4)", "vectors": "rep_array(rep_vector(1, 4), 2)"},
}
RANDOM_EXPRESSIONS = {
    "real": ["normal_rng(<real>, 1)", "uniform_rng(0, 1)"],
    "index": ["categorical_rng(softmax(tanh(<vector>)))", "(1 + binomial_rng(3, 0.5))"],
    "counter": ["poisson_rng(2)"],
    "condition": ["bernoulli_rng(0.5)", "(uniform_rng(0, 1) < 0.4)"],
    "reals": ["normal_rng(<vector>, 1)"],
    "vector": ["to_vector(normal_rng(<vector>, 2))"],
}
# $ is the variable that is assigned.
ASSIGNMENTS = {
    "real": [
        "$ = <real>;",
        "$ = <real>;",
        "$ = 1;",
        "$ += <real>;",
        "$ += 1;",
        "$ *= tanh(<real>);",
        "$ = $ / 2 + <real>;",
    ],
    "index": ["$ = <index>;"],
    "counter": ["$ = <counter>;", "$ += 1;", "$ += <index>;", "$ = 1;"],
    "vector": [
        *("$[<index>] = <real>;", "$[1] = <real>;", "$ = <vector>;") * 2,
        *("$[<index>] += <real>;", "$ = [vector];", "$[2:4] = [vector][1:3];", "$[2:4] = $[1:3];", "$ += <vector>;"),
        *("$[<indices>] = <vector>;", "$ = $[<indices>];", "$[:2] = <vector>[3:];", "$ = tanh($) .* <vector>;"),
    ],
    "matrix": [
        "$[<index>, 2] = <real>;",
        "$[:, 3] = <vector>;",
        "$[<index>] = <vector>[1:3]';",
        "$[<index>][1] += <real>;",
    ],
    "reals": ["$[<index>] = <real>;", "$[<index>] += <real>;", "$ = <reals>;", "$[1:2] = [reals][2:3];"],
    "indices": ["$[<index>] = <index>;", "$[<index>] = <index>;", "$ = <indices>;", "$[3:4] = [indices][2:3];"],
    "table": ["$[1] = <indices>;", "$[2][<index>] = <index>;", "$[1, <index>] = <index>;", "$[2, :] = <indices>;"],
    "vectors": ["$[1] = <vector>;", "$[2] = [vector];", "$[2, <index>] = <real>;", "$[1][2:3] = [vector][1:2];"],
}
FILLS = {
    "vector": "for (@ in 1:4) $[@] = <real>;",
    "reals": "for (@ in 1:4) $[@] = <real>;",
    "indices": "for (@ in 1:4) $[@] = <index>;",
    "table": "for (@ in 1:2) $[@] = <indices>;",
    "vectors": "for (@ in 1:2) $[@] = <vector>;",
    "matrix": "for (@ in 1:3) $[:, @] = <vector>;",
}
TERMS = [
    *("target += <real>;", "target += [real];", "target += <vector>;", "target += normal_lpdf(<real> | <real>, 2);"),
    *("[real] ~ normal(<real>, 2);", "[vector] ~ normal(<real>, 3);", "[vector][<index>] ~ student_t(4, <real>, 2);"),
    *("[vector] ~ normal(<vector>, exp(tanh(<real>)));", "<index> ~ poisson_log(tanh(<real>));"),
    *("tanh(<vector>) ~ normal(tanh(<real>), 2) T[-1.5, ];", "tanh(<real>) ~ normal(tanh(<real>), 2) T[-0.9, 2];"),
    *("tanh([vector]) ~ normal(tanh(<vector>), 1) T[-2, 2];", "[indices] ~ poisson(exp(tanh(<real>))) T[1, ];"),
    "{ real term = normal_lpdf(<real> | <real>, 3); target += term; target += term; }",
]
SUMS = {
    "real": "out += sin($);",
    "index": "for (sink in 1:$) out += 0.37 * d[sink];",
    "counter": "out += 0.11 * $;",
    "vector": "out += dot_product(tanh($), d);",
    "matrix": "out += sum(tanh($) .* X);",
    "reals": "for (sink in 1:4) out += sin($[sink]) * d[sink];",
    "indices": "for (sink in 1:4) out += 0.13 * sink * $[sink];",
    "table": "out += 0.07 * sum($[2]); for (sink in 1:4) out += 0.17 * sink * $[1, sink];",
    "vectors": "out += dot_product(tanh($[1]) + 2 * tanh($[2]), d);",
}
CLASS_WEIGHTS = {
    "real": 6,
    "index": 2,
    "counter": 2,
    "vector": 5,
    "matrix": 1,
    "reals": 1,
    "indices": 1,
    "table": 1,
    "vectors": 1,
}


@dataclass(frozen=True)
class Snippet:
    kind: str  # value; density, which adds to the target; or random
    functions: str
    declarations: tuple[str, ...]
    statements: str
    sums: str


@dataclass(frozen=True)
class _Scope:
    kind: str
    readable: dict
    assignable: dict = field(default_factory=dict)
    is_in_loop: bool = False
    returns: str = ""  # the class of the function's result, or void
    calls: bool = True  # whether it may call new functions

    def add(self, value_class, name, is_assignable):
        """A new variable is listed several times, so that it is read more often than the older ones."""
        readable = self.readable | {value_class: [*self.readable.get(value_class, []), name, name, name]}
        assignable = self.assignable | ({name: value_class} if is_assignable else {})
        return replace(self, readable=readable, assignable=assignable)

    def make_name(self, prefix):
        """Sibling scopes reuse names."""
        used = {name for names in self.readable.values() for name in names}
        return next(name for number in range(99) if (name := f"{prefix}{number}") not in used)


class _Generator:
    def __init__(self, seed):
        self.seed, self.rng, self.functions = seed, random.Random(seed), []
        # Conditions on data alone are the usual kind, and would be rare if every operand could be a parameter.
        self.has_constant_control = self.rng.random() < 0.4
        self.may_draw = False  # C++ leaves the order of operands open, so a statement draws at most one random number

    def fill(self, template, scope, depth=2):
        def substitute(match):
            if match[1]:
                return self.make_expression(match[1], scope, depth)
            names = scope.readable.get(match[2])
            return self.rng.choice(names) if names else self.fill(LEAVES[match[2]], scope, 0)

        classes = "|".join(EXPRESSIONS)
        return re.sub(rf"<({classes})>|\[({classes})\]", substitute, template)

    def make_expression(self, value_class, scope, depth):
        if value_class == "condition" and self.has_constant_control:
            return self.fill(self.rng.choice(["([index] > 2)", "(<index> != 1)", "([indices][[index]] < 3)"]), scope, 0)
        if depth <= 0:
            return self.fill(LEAVES[value_class] if value_class == "condition" else f"[{value_class}]", scope)
        if scope.calls and value_class in ("real", "index", "vector", "indices") and self.rng.random() < 0.07:
            return self.fill(self.make_function(value_class, scope.kind), scope, depth - 1)
        is_random = self.may_draw and value_class in RANDOM_EXPRESSIONS and self.rng.random() < 0.4
        self.may_draw &= not is_random
        templates = (RANDOM_EXPRESSIONS if is_random else EXPRESSIONS)[value_class]
        return self.fill(self.rng.choice(templates), scope, depth - 1)

    def make_function(self, result, kind):
        """Defines a function, and gives a template of a call."""
        has_effect = result == "void" or (self.rng.random() < 0.4 and (kind != "random" or self.may_draw))
        kind, may_draw_later, self.may_draw = kind if has_effect else "value", self.may_draw and not has_effect, False
        suffix = {"density": "_lp", "random": "_rng", "value": ""}[kind]
        scope = _Scope(
            kind, {"real": ["c"], "vector": ["d"], "index": ["n"]}, returns=result, calls=self.rng.random() < 0.3
        )
        declarations, scope = self.make_declarations(scope, self.rng.randint(0, 2))
        body = " ".join(declarations) + " " + self.make_body(scope, self.rng.randint(0, 2), 1)
        ending = self.rng.choice(["return <R>;", "if (<condition>) return <R>; else return <R>;"])
        body += self.fill("target += <real>;" if result == "void" else ending.replace("<R>", f"<{result}>"), scope)
        name, self.may_draw = f"case_{self.seed}_{len(self.functions)}{suffix}", may_draw_later
        returns = {"index": "int", "indices": "array[] int"}.get(result, result)
        definition = f"{returns} {name}(real c, vector d, int n) {{ {body} }}"
        if result == "real" and self.rng.random() < 0.2:
            recursion = f"return n > 1 ? c + {name}(c / 2, n - 1) : {name}(c, rep_vector(c, 4), 2);"
            overload = recursion if self.rng.random() < 0.4 else f"return {name}(c, rep_vector(0.5, 4), n);"
            self.functions.append(f"{definition}\nreal {name}(real c, int n) {{ {overload} }}")
            return f"{name}(<real>, <index>)"
        self.functions.append(definition)
        return f"{name}(<real>, <vector>, <index>)"

    def make_density_term(self):
        name = f"case_{self.seed}_{len(self.functions)}"
        body = self.rng.choice(
            [
                "return cauchy_lupdf(x | m, 2);",
                "return normal_lpdf(x | m, 2) + normal_lupdf(m | 0, 3);",
                "if (n > 2) return normal_lpdf(x | m, 2); else return logistic_lpdf(x | m, 1);",
                "real total = 0; for (i in 1:n) total += normal_lupdf(x | m, i); return total;",
            ]
        )
        self.functions.append(f"real {name}_lpdf(real x, real m, int n) {{ {body} }}")
        call = f"{name}_lpdf(<real> | <real>, <index>)"
        return self.rng.choice(
            [f"<real> ~ {name}(<real>, <index>);", f"target += {call};", f"target += log_mix(0.4, {call}, a);"]
        )

    def make_declarations(self, scope, count):
        lines, self.may_draw = [], False
        for value_class in self.rng.choices(list(CLASS_WEIGHTS), list(CLASS_WEIGHTS.values()), k=count):
            name, choice = scope.make_name("t"), self.rng.random()
            declared = f"{DECLARATIONS[value_class]} {name}"
            if choice < 0.3 and value_class in FILLS:
                counter = scope.make_name("i")
                text = FILLS[value_class].replace("@", counter).replace("$", name)
                lines.append(f"{declared}; " + self.fill(text, scope.add("index", counter, False)))
            elif choice < 0.4:
                text = f"if (<condition>) {name} = <{value_class}>; else {name} = <{value_class}>;"
                lines.append(f"{declared}; " + self.fill(text, scope, 1))
            elif choice < 0.65:
                constants = {key: [n for n in names if n in DATA_NAMES] for key, names in scope.readable.items()}
                lines.append(
                    f"{declared} = {self.make_expression(value_class, _Scope('value', constants, calls=False), 1)};"
                )
            else:
                lines.append(f"{declared} = {self.make_expression(value_class, scope, 2)};")
            scope = scope.add(value_class, name, True)
        return lines, scope

    def make_body(self, scope, count, depth):
        declarations, scope = self.make_declarations(scope, int(count > 0 and self.rng.random() < 0.25))
        return " ".join([*declarations, *(self.make_statement(scope, depth) for _ in range(count))])

    def make_statement(self, scope, depth):
        self.may_draw = scope.kind == "random"
        weights = {
            self.make_assignment: 10 * bool(scope.assignable),
            self.make_term: 6 * (scope.kind == "density"),
            self.make_branch: 4 * (depth > 0),
            self.make_loop: 5 * (depth > 0),
            self.make_jump: 0.2 + 3 * scope.is_in_loop + 2 * bool(scope.returns),
        }
        return self.rng.choices(list(weights), list(weights.values()))[0](scope, depth)

    def make_assignment(self, scope, _):
        name = self.rng.choice(list(scope.assignable))
        template = self.rng.choice(ASSIGNMENTS[scope.assignable[name]])
        target, separator, value = template.replace("$", name).partition("= ")
        # stanc does not allow the indices of a target to read it.
        others = {key: [other for other in names if other != name] for key, names in scope.readable.items()}
        self.may_draw, may_draw = False, self.may_draw
        target = self.fill(target, replace(scope, readable=others, kind="value"))
        self.may_draw = may_draw
        return target + separator + self.fill(value, scope)

    def make_term(self, scope, _):
        choice = self.rng.random()
        if choice < 0.12 and scope.calls:
            return self.fill(self.make_function("void", "density") + ";", scope)
        if choice < 0.2 and not scope.returns:
            return self.fill(self.make_density_term(), scope, 1)
        return self.fill(self.rng.choice(TERMS), scope, 1)

    def make_branch(self, scope, depth):
        condition = self.make_expression("condition", scope, 2)
        text = f"if ({condition}) {{ {self.make_body(scope, self.rng.randint(1, 2), depth - 1)} }}"
        return text + (f" else {{ {self.make_body(scope, 1, depth - 1)} }}" if self.rng.random() < 0.4 else "")

    def make_jump(self, scope, _):
        jumps = ["break;", "continue;"] * 2 * scope.is_in_loop
        jumps += (
            [] if not scope.returns else ["return;" if scope.returns == "void" else f"return <{scope.returns}>;"] * 3
        )
        if not jumps:
            return self.fill('if ([real] > 1.3) reject("rejected at ", [real]);', scope)
        ending = " break;" if scope.is_in_loop and self.rng.random() < 0.1 else ""
        return self.fill(f"if (<condition>) {self.rng.choice(jumps)}{ending}", scope)

    def make_loop(self, scope, depth):
        name, choice, count = scope.make_name("i"), self.rng.random(), self.rng.randint(1, 3)
        inner = replace(scope, is_in_loop=True)
        if choice < 0.15:
            condition = self.fill(
                f"{name} < <index>" + self.rng.choice(["", " && <condition>"]), scope.add("counter", name, False), 1
            )
            body = self.make_body(inner.add("index", name, False).add("counter", name, False), count, depth - 1)
            return f"{{ int {name} = 0; while ({condition}) {{ {name} += 1; {body} }} }}"
        if choice < 0.25:
            item_class, container = self.rng.choice(
                [("real", "<vector>"), ("index", "<indices>"), ("real", "[matrix]")]
            )
            body = self.make_body(inner.add(item_class, name, False), count, depth - 1)
            return f"for ({name} in {self.fill(container, scope, 0)}) {{ {body} }}"
        if choice < 0.37 and not scope.returns and not scope.is_in_loop:
            inner = inner.add("real", f"long_d[{name}]", False).add("index", f"long_idx[{name}]", False)
            return f"for ({name} in 1:40) {{ {self.make_body(inner.add('counter', name, False), count, depth - 1)} }}"
        bounds = self.fill(
            self.rng.choice(["1:4", "1:4", "1:size([vector])", "2:4", "1:<index>", "<index>:4", "<index>:<index>"]),
            scope,
            1,
        )
        return f"for ({name} in {bounds}) {{ {self.make_body(inner.add('index', name, False), count, depth - 1)} }}"


def generate_snippet(seed):
    generator = _Generator(seed)
    kind = generator.rng.choices(["value", "density", "random"], [5, 4, 1.5])[0]
    # The declarations may stand in blocks that allow no density and no random number.
    declarations, scope = generator.make_declarations(_Scope("value", GLOBALS), generator.rng.randint(1, 3))
    statements = generator.make_body(replace(scope, kind=kind), generator.rng.randint(1, 4), 2)
    sums = " ".join(SUMS[value_class].replace("$", name) for name, value_class in scope.assignable.items())
    return Snippet(kind, "\n".join(generator.functions), tuple(declarations), statements, sums)
