"""Plans written by hand, so that the sampler is tested apart from the translator."""

from math import prod

import numpy as np

from cutstan.inference.run import run_plan
from cutstan.plan import Input, Output, Plan, Stage, Variable
from cutstan.settings import Settings
from cutstan.syntax.parser import parse
from support.reference import Z_LIMIT, estimate_ess


def build_plan(*stages, data=None):
    """Each stage is (name, program, {output: shape}). It takes the earlier outputs that its data block declares.

    A stage without a program is supplied, and one without parameters is generated.
    """
    variables, plan_stages, width = {}, [], 0
    for name, program, shapes in stages:
        tree = parse(program)
        declared = [item.name for item in tree.data]
        inputs = tuple(
            Input(item.name, np.zeros(item.shape), np.arange(item.size), item.start + np.arange(item.size))
            for item in variables.values()
            if item.name in declared
        )
        fixed = {key: np.asarray(data[key]) for key in declared if key not in variables}
        parameters, outputs = [item.name for item in tree.parameters], []
        for output, shape in shapes.items():
            role = "parameter" if output in parameters else "generated"
            variables[output] = Variable(output, shape, width, role, module=name)
            outputs.append(Output(output, np.arange(prod(shape)), width + np.arange(prod(shape))))
            width += prod(shape)
        kind = "sample" if parameters else "generate" if program else "supplied"
        plan_stages.append(Stage(name, name.partition("[")[0], kind, program, fixed, inputs, tuple(outputs)))
    return Plan(tuple(variables.values()), tuple(plan_stages))


def get_columns(plan, run):
    return dict(zip(plan.get_labels(), run.table.read().T, strict=True))


def make_program(parameters, model, data=""):
    return f"data {{ {data} }} parameters {{ {parameters} }} model {{ {model} }}"


def sample_stages(*stages, data=None, **settings):
    """The run, and its columns by name."""
    plan = build_plan(*stages, data=data)
    run = run_plan(plan, Settings.from_json({"seed": 1} | settings))
    return run, get_columns(plan, run)


NORMAL_PARENT = "up", make_program("real phi;", "phi ~ std_normal();"), {"phi": ()}


def sample_child_of_normal(parameters, model, shapes=None, **settings):
    """Samples the module m, which may read the standard normal phi."""
    return sample_stages(
        NORMAL_PARENT, ("m", make_program(parameters, model, "real phi;"), shapes or {"x": ()}), **settings
    )


def assert_follows(values, distribution):
    """The fraction of values below each quantile, far tails included, is correct within Monte Carlo error."""
    for level in (0.005, 0.05, 0.25, 0.5, 0.75, 0.95, 0.995):
        below = (values < distribution.ppf(level)).astype(float)
        if len(values) * min(level, 1 - level) >= 10:
            error = np.sqrt(level * (1 - level) / estimate_ess(below))
            assert abs(below.mean() - level) < Z_LIMIT * error, f"{below.mean():.4f} below the {level} quantile"
