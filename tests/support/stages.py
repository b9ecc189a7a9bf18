"""Single stages written by hand, so that the engines are tested apart from the translator."""

import numpy as np

from cutstan.plan import Input, Output, Stage


def make_stage(program, data=None, inputs=None, outputs=None, **fields):
    """`inputs` maps names to templates, which draws fill whole. `outputs` maps names to their sizes."""
    stage_inputs = tuple(
        Input(name, np.asarray(template), np.arange(np.size(template)), np.arange(np.size(template)))
        for name, template in (inputs or {}).items()
    )
    stage_outputs = tuple(Output(name, np.arange(size), np.arange(size)) for name, size in (outputs or {}).items())
    kind = "sample" if "parameters" in program else "generate"
    return Stage("child", "child", kind, program, data or {}, stage_inputs, stage_outputs, **fields)


def bind_model(target, inputs=()):
    model = target.borrow()
    assert model.bind(inputs), model.failure()
    return model


def measure_difference(first, second, draws, rng, points=3):
    """How far two targets differ at random points, in gradient, in outputs, and in log density beyond a constant."""
    max_difference = 0.0
    for inputs in draws:
        models, offsets = (bind_model(first, inputs), bind_model(second, inputs)), []
        for q in rng.uniform(-1, 1, (points, first.dimension)):
            (one, gradient), (other, other_gradient) = (model.log_density(q) for model in models)
            if one == other == -np.inf:
                continue
            offsets.append(one - other)
            pairs = [
                (gradient, other_gradient),
                (one, other + offsets[0]),
                tuple(model.write(q, 7) for model in models),
            ]
            for left, right in pairs:
                difference = np.max(np.abs(left - right) / (1 + np.abs(left)), initial=0)
                max_difference = max(max_difference, np.nan_to_num(difference, nan=np.inf))
        assert offsets, "every point was rejected"
    return max_difference
