"""One Starlark module with the prelude in it. Turns Starlark's text errors back into exceptions."""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import starlark

from faultbox.model.errors import SpecError
from faultbox.spec import messages, topics
from faultbox.spec.host import Host
from faultbox.spec.parsing import DIALECT
from faultbox.spec.runaway import MemoryWatch, is_out_of_memory, out_of_memory
from faultbox.spec.waiting import EndedOutsideError

MAX_CALL_DEPTH = 500
_GLOBALS = starlark.Globals.extended_by(
    [
        starlark.LibraryExtension.StructType,
        starlark.LibraryExtension.Json,
        starlark.LibraryExtension.CallStack,
    ]
)


@cache
def _internal(program: str) -> starlark.AstModule:
    return starlark.parse(messages.PRELUDE_NAME, program, DIALECT)


class _TrippedError(Exception):
    """A predicate used an event that is missing; judging.py says what follows."""


class Interpreter:
    def __init__(self, host: Host, reason_to_stop: Callable[[], Exception | None]) -> None:
        self._host = host
        self._sources = host.context.sources
        self._reason_to_stop = reason_to_stop
        # Starlark keeps only the text of an exception, so the object waits here.
        self._raised: BaseException | None = None
        self._memory = MemoryWatch()
        self._module = self._new_module()

    def _new_module(self) -> starlark.Module:
        module = starlark.Module()
        # The collector cannot see through a Module: a strong reference would never be freed.
        weak_self = weakref.proxy(self)
        module.add_callable("_host", lambda *request: weak_self._dispatch(*request))
        return module

    def run_top_level(self) -> None:
        only = self._host.context.only_test
        self._module["_only_test"] = only_name = only.name if only else ""
        self._evaluate(_internal(topics.prelude()))
        for program in self._sources.programs(only_name):
            self._evaluate(program)
        self._module["_argument"] = self._sources.root.name
        self._evaluate(_internal("_declare_tests(_files[_argument])"))

    def run(self, program: str, argument: object = None) -> None:
        """One of the prelude's entry points, which finds the argument in `_argument`."""
        self._host.journal.programs.append((program, argument))
        programs = [(program, argument)]
        while True:
            try:
                for each, its_argument in programs:
                    self._module["_argument"] = its_argument
                    self._evaluate(_internal(each))
                return
            except _TrippedError:
                programs = self._host.journal.rewind("_next_check")
            self._module = self._new_module()
            self.run_top_level()

    def close(self) -> None:
        """Frees the module now. An exception's frames can keep this object until a rare full
        collection, and the collector does not know of the megabytes behind it."""
        self._module = starlark.Module()

    def _dispatch(self, *request: Any) -> list[Any]:
        try:
            if reason := self._reason_to_stop():
                raise reason
            return self._host.dispatch(*request)
        except BaseException as error:
            self._raised = error
            raise RuntimeError from None

    def _cancelled(self) -> bool:
        self._raised = self._reason_to_stop() or self._memory.excess()
        return self._raised is not None

    def _evaluate(self, program: starlark.AstModule) -> None:
        options = starlark.EvalOptions(
            check_cancelled=self._cancelled, max_callstack_size=MAX_CALL_DEPTH
        )
        try:
            starlark.eval_with(options, self._module, program, _GLOBALS)
        except starlark.StarlarkError as error:
            report = str(error)
        except BaseException as error:
            if is_out_of_memory(error):
                raise out_of_memory() from error
            raise
        else:
            return
        raise self._exception_for(report)

    def _exception_for(self, report: str) -> BaseException:
        error, self._raised = self._raised, None
        from_starlark = error is None
        if error is None:
            # Ctrl-C can strike on the way into `_dispatch`, before its `try`.
            if messages.headline(report).startswith("KeyboardInterrupt"):
                return KeyboardInterrupt()
            error = messages.runtime_error(report, topics.public_names())
        if isinstance(error, SpecError | EndedOutsideError) and error.location is None:
            error.location = self._sources.locate(report)
        judging = self._host.judging
        if judging.tripped(error):
            judging.end()
            return _TrippedError()
        return judging.blame(error, from_starlark)
