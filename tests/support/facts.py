"""Facts about an imagined bad step, for testing the rules with no framework."""

from whynan.probe.core.base.locations import Site
from whynan.probe.core.detect.symptom import Symptom
from whynan.probe.core.diagnose.facts import FINITE, NONFINITE, NOT_RUN, Experiment, Facts
from whynan.probe.core.record.history import Change, Growth
from whynan.probe.core.trace.failure_kinds import Failure, Kind
from whynan.probe.core.trace.graph import Input, Op, Role, Value
from whynan.probe.core.trace.origin import Origin

SITE = Site("train.py", 7, "forward")
BLOWN_UP = Growth(50, Change(1, 1e9), Change(1, 1e9), Change(1, 1e4))
OUTCOMES = {True: FINITE, False: NONFINITE, None: NOT_RUN}


def facts(ran=None, symptom=None, **fields):
    """`ran` gives experiments as finite (True), not finite (False) or not run (None). The replay fails by default."""
    experiments = [Experiment(name, OUTCOMES[outcome]) for name, outcome in {"replay": False, **(ran or {})}.items()]
    seen = {"step": 5, "updates": 5, "phase": "forward", "what": "the loss was nan", "site": SITE, "weights_hit": False}
    return Facts(Symptom(**{**seen, **(symptom or {})}), **{"growth": Growth(), "experiments": experiments, **fields})


def op(name="log", **fields):
    return Op(0, name, fields.pop("phase", "forward"), fields.pop("inputs", []), **fields)


def bad_input(role, shape=(8, 4), **fields):
    """The fields of facts whose bad value no op made."""
    return {"origin": Origin(Value(shape, "float32", nan=1, given=Input(role, "x", **fields)), op("linear"))}


def failed_op(kind=Kind.SINGULAR, name="log", dtype="float32", operand=None, **fields):
    """The fields of facts whose bad value an op made. Its operand depends on the weights, unless one is given."""
    operand = operand or Value((8,), dtype, uses_weights=True, uses_batch=True)
    made_by = op(name, inputs=[operand], **fields)
    origin = Origin(Value((8,), dtype, nan=1, producer=made_by), made_by)
    return {"origin": origin, "failure": Failure(kind, "failed", (operand,))}


def of_batch(shape=(8,)):
    return Value(shape, "float32", uses_batch=True)


def negative_buffer():
    return Value((8,), "float32", low=-1, given=Input(Role.BUFFER, "running_var"))
