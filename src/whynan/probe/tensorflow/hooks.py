"""Every place where the probe enters TensorFlow. Each hook runs the original, whatever happens to the probe."""

from __future__ import annotations

import sys
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any, Callable

import tensorflow as tf

from ..core.base import process
from ..core.session import Session
from ..import_hooks import when_imported
from .base import internals
from .base.internals import backprop, execute
from .monitor import steps
from .record import notes, source_lines
from .record.graph_copies import PREFIX
from .replay.graph_step import Call

Function = Callable[..., Any]
_FORWARD_OP = "_whynan_forward_op"
# What savers and loaders call their arguments.
_ROOTS, _TARGETS = ("model", "obj"), ("filepath", "file_prefix", "save_path", "export_dir")
# Keras 3, the Keras 2 of TensorFlow 2.6 to 2.15 and after, and the one inside earlier releases.
_KERAS_2 = ("keras.src", "keras", "tf_keras.src", "tensorflow.python.keras")
_MODELS = ("keras.src.models.model", *(f"{package}.engine.training" for package in _KERAS_2))
_FORMATS = (
    "keras.src.saving.saving_lib",
    "keras.src.legacy.saving.legacy_h5_format",
    "tf_keras.src.saving.saving_lib",
    *(f"{package}.saving{part}.hdf5_format" for package in _KERAS_2 for part in ("", ".legacy")),
)


def install(session: Session) -> None:
    probe, patcher = _Probe(session), session.patcher

    def patch(owner: Any, name: str, wrap: Callable[[Function], Function]) -> None:
        patcher.wrap(owner, name, wrap)
        getattr(owner, name).autograph_info__ = None  # AutoGraph must not rewrite it

    patch(internals.pywrap_tf_session, "TF_GraphToFunction_wrapper", probe.function_made)
    patch(internals.Context, "remove_function", probe.function_removed)
    patch(execute, "record_gradient", probe.op_recorded)
    patch(internals.gradients_util, "_MaybeCompile", probe.symbolic_derivative)
    patch(internals.origin_info, "resolve_entity", probe.converting)
    register = internals.pywrap_tfe.TFE_Py_RegisterGradientFunction
    register(probe.derivative(backprop._gradient_function))
    patcher.on_leaving(lambda: register(backprop._gradient_function))
    patch(tf.GradientTape, "__enter__", probe.tape_opening)
    patch(tf.GradientTape, "__exit__", probe.tape_closing)
    patch(tf.GradientTape, "gradient", probe.gradient)
    # TensorFlow's own debugging tools replace the second by a function that calls the first.
    patch(execute, "quick_execute", probe.execution)
    patcher.replace(execute, "execute", execute.quick_execute)

    def patch_any(owner: Any, wrap: Callable[[Function], Function], *names: str) -> None:
        for name in (name for name in names if hasattr(owner, name)):
            patch(owner, name, wrap)

    def patch_keras(module: str) -> None:
        owner: Any = sys.modules[module]
        if module in _MODELS:
            owner = getattr(owner, "Model", None)
            patch_any(owner, probe.saving, "save", "save_weights", "export")
            patch_any(owner, probe.loading, "load_weights", "set_weights")
        else:
            patch_any(owner, probe.saving, "save_model", "save_weights_only", "save_model_to_hdf5")
            patch_any(owner, probe.loading_new, "load_model", "load_model_from_hdf5")

    for module in (*_MODELS, *_FORMATS):
        when_imported(module, partial(probe.guarded, patch_keras), patcher)
    patch_any(tf.train.Checkpoint, probe.saving, "save", "write", "_write")
    patch_any(tf.train.Checkpoint, probe.loading, "restore", "read")
    patch_any(tf.saved_model, probe.saving, "save")
    patcher.follow(probe.forked, probe.finish)
    for name, graph in internals.functions_traced_so_far() if patcher.is_temporary else ():
        notes.by_function[name] = notes.notes_of(graph)
    if session.settings.seed is not None:
        tf.random.set_seed(session.settings.seed)
        process.seed_generators(session.settings.seed)
    if session.settings.cpu_only:
        tf.config.set_visible_devices([], "GPU")


def _argument(position: int, names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return args[position] if len(args) > position else next((kwargs[name] for name in names if name in kwargs), None)


class _Busy(threading.local):
    is_busy = False


class _Probe:
    """Each method that takes `original` returns its replacement."""

    def __init__(self, session: Session) -> None:
        self.session, self.watch = session, steps.Watch(session)
        self._thread = _Busy()

    def guarded(self, check: Function, *args: Any) -> Any:
        if not self.session.active or self._thread.is_busy:
            return None
        self._thread.is_busy = True
        try:
            return check(*args)
        except Exception as error:
            self.session.fail(error)
            return None
        finally:
            self._thread.is_busy = False

    def _listen_if_wanted(self) -> None:
        internals.listen(self._on_op, self.watch.wants_ops)

    def _on_op(self, op: str, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None) -> None:
        if graph is None and tf.executing_eagerly():
            self.guarded(self.watch.op_ran, op, inputs, attrs, outputs)

    def function_made(self, original: Function) -> Function:
        def make(c_graph: Any, name: Any, *args: Any) -> Any:
            graph = sys._getframe(1).f_locals.get("graph")
            if graph is not None:
                self.guarded(lambda: notes.by_function.update({tf.compat.as_str(name): notes.notes_of(graph)}))
            return original(c_graph, name, *args)

        return make

    def converting(self, original: Function) -> Function:
        def resolve_entity(node: Any, source: str, entity: Any) -> Any:
            self.guarded(source_lines.note_conversion, source, entity)
            return original(node, source, entity)

        return resolve_entity

    def function_removed(self, original: Function) -> Function:
        def remove(context: Any, name: Any) -> Any:
            self.watch.forget(name if isinstance(name, str) else name.decode())
            return original(context, name)

        return remove

    def op_recorded(self, original: Function) -> Function:
        """The tape hands an op's attributes to its gradient function, so the op itself can ride along."""

        def record(op: str, inputs: Any, attrs: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
            if outputs and isinstance(attrs, (tuple, type(None))) and not tf.executing_eagerly():
                attrs = (*(attrs or ()), _FORWARD_OP, getattr(outputs[0], "op", None))
            return original(op, inputs, attrs, outputs, *args, **kwargs)

        return record

    def derivative(self, original: Function) -> Function:
        def derive(op: str, attrs: Any, count: int, inputs: Any, outputs: Any, *args: Any) -> Any:
            recording = self.watch.thread.recording
            if attrs and isinstance(attrs[-2], str) and attrs[-2] == _FORWARD_OP:
                return self._noting(attrs[-1], lambda: original(op, attrs[:-2], count, inputs, outputs, *args))
            if recording is None or not tf.executing_eagerly():
                return original(op, attrs, count, inputs, outputs, *args)
            recording.forward = self.guarded(recording.maker_of, op, inputs, outputs)
            try:
                return original(op, attrs, count, inputs, outputs, *args)
            finally:
                recording.forward = None

        return derive

    def symbolic_derivative(self, original: Function) -> Function:
        return lambda scope, op, *args: self._noting(op, lambda: original(scope, op, *args))

    def _noting(self, forward_op: Any, derive: Callable[[], Any]) -> Any:
        graph = tf.compat.v1.get_default_graph()
        version = graph.version
        result = derive()
        if forward_op is not None:
            self.guarded(lambda: notes.notes_of(graph).derived(forward_op, version))
        return result

    def tape_opening(self, original: Function) -> Function:
        def enter(tape: Any) -> Any:
            if tf.executing_eagerly():
                self.guarded(self.watch.before_tape)
            result = original(tape)
            if tf.executing_eagerly():
                self.guarded(self.watch.tape_opened)
                self._listen_if_wanted()
            return result

        return enter

    def tape_closing(self, original: Function) -> Function:
        def leave(tape: Any, *error: Any) -> Any:
            if tf.executing_eagerly():
                self.guarded(self.watch.tape_closed)
                self._listen_if_wanted()
            return original(tape, *error)

        return leave

    def gradient(self, original: Function) -> Function:
        def gradient(tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
            if not tf.executing_eagerly():
                version = tf.compat.v1.get_default_graph().version
                results = original(tape, target, sources, *args, **kwargs)
                self.guarded(steps.note_gradient_in_graph, target, sources, results, version)
                return results
            self.guarded(self.watch.before_gradient)
            self._listen_if_wanted()
            results = None
            try:
                results = original(tape, target, sources, *args, **kwargs)
            finally:
                healed = self.guarded(
                    self.watch.after_gradient, target, sources, results, internals.is_persistent(tape)
                )
                self._listen_if_wanted()
            return results if healed is None else healed

        return gradient

    def execution(self, original: Function) -> Function:
        def run(op_name: Any, num_outputs: int, inputs: Any, attrs: Any, ctx: Any, name: Any = None) -> Any:
            op = op_name if isinstance(op_name, str) else op_name.decode()
            call = self.guarded(self.watch.begin_call, op, inputs, attrs) if op.startswith("__") else None
            if call is not None:
                results = self._run_twin(call, lambda: original(op_name, num_outputs, inputs, attrs, ctx, name))
                self._listen_if_wanted()
                return results
            results = original(op_name, num_outputs, inputs, attrs, ctx, name)
            if self.watch.wants_ops:
                self.guarded(self.watch.op_ran, op, inputs, attrs, results)
            return results

        return run

    def _run_twin(self, call: Call, run_original: Callable[[], Any]) -> Any:
        training = call.training
        try:
            call.results = internals.run(training.twin.name, training.twin.outputs, call.inputs, call.attrs)
        except tf.errors.OpError as error:
            self.guarded(self.watch.call_raised, call, error)
            if training.has_run or (training.fetches and PREFIX not in error.message):
                raise
            failure = error
        else:
            training.has_run = True
            self.guarded(self.watch.end_call, call)
            return call.results[: training.outputs] or None
        # The copy may be at fault. If it is not, the original raises the error as the script would have seen it.
        self.guarded(call.undo)
        results = run_original()
        self.session.fail(failure)
        return results

    def saving(self, original: Function) -> Function:
        def save(*args: Any, **kwargs: Any) -> Any:
            if not tf.executing_eagerly():
                return original(*args, **kwargs)
            root, target = _argument(0, _ROOTS, args, kwargs), _argument(1, _TARGETS, args, kwargs)
            self.guarded(self.watch.updates.check)
            is_finite = self.guarded(self.watch.checkpoints.before_save, root, target)
            result = original(*args, **kwargs)
            if is_finite is not None and root is not None:
                self.guarded(self.watch.checkpoints.after_save, root, target, is_finite)
            return result

        return save

    def loading(self, original: Function) -> Function:
        def load(root: Any, *args: Any, **kwargs: Any) -> Any:
            if not tf.executing_eagerly():
                return original(root, *args, **kwargs)
            self.guarded(self.watch.updates.check)
            result = original(root, *args, **kwargs)
            self.guarded(self.watch.checkpoints.after_load, root, _argument(0, _TARGETS, args, kwargs))
            return result

        return load

    def loading_new(self, original: Function) -> Function:
        def load(*args: Any, **kwargs: Any) -> Any:
            model = original(*args, **kwargs)
            if tf.executing_eagerly():
                self.guarded(self.watch.checkpoints.after_load, model, _argument(0, _TARGETS, args, kwargs))
            return model

        return load

    def forked(self) -> None:
        self.session.restart()
        self.watch.restart()

    def finish(self) -> None:
        self.session.stopping.begin_ending()
        self.guarded(self.watch.finish)
        self.session.finish()
        self.watch = steps.Watch(self.session)  # lets go of every tensor
        if self.session.patcher.is_temporary:
            self._listen_if_wanted()
