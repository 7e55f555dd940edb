"""The one door from Starlark to Python. Only plain data passes it, so calls can be logged."""

from typing import Any

from faultbox.model.errors import SpecError
from faultbox.spec import topics, values
from faultbox.spec.calls import Call, Context
from faultbox.spec.waiting import Posted, Wait, Waiter


class Host:
    def __init__(self, context: Context, waiter: Waiter | None = None) -> None:
        self.context = context
        self._waiter = waiter
        self._callbacks = 0

    def dispatch(self, name: str, args: list[Any], kwargs: list[Any], stack: str) -> list[Any]:
        """Runs a builtin. `core.star` describes the form of the arguments and of the reply."""
        if self._waiter and (ending := self._waiter.ending()):
            raise ending
        try:
            given = values.decode(args, self.context.refs), values.decode(kwargs, self.context.refs)
        except RecursionError:
            raise SpecError(f"{name}(): an argument is nested too deeply") from None
        result = self._run(Call(name, *given, stack, self.context))
        if isinstance(result, Posted):
            arguments = values.encode([values.portable(argument) for argument in result.args])
            return ["callback", result.callback.number, arguments]
        return values.encode(result)

    def _run(self, call: Call) -> object:
        if call.name == "_new_callback":
            self._callbacks += 1
            return self._callbacks
        if self._waiter is None:
            return topics.BUILTINS[call.name](call)
        if call.name == "_resume":
            [returned] = call.args
            return self._waiter.resume(
                returned.value if isinstance(returned, values.Ref) else returned
            )
        result = Wait(None) if call.name == "_drain" else topics.BUILTINS[call.name](call)
        return self._waiter.begin(result) if isinstance(result, Wait) else result
