"""The one door from Starlark to Python. Only plain data passes it, so calls can be logged."""

from collections.abc import Callable
from typing import Any

from faultbox.model.errors import SpecError
from faultbox.model.results import Outcome, TestEnded
from faultbox.spec import topics, values
from faultbox.spec.branching import Branch, BranchDone, run_branches
from faultbox.spec.calls import Call, Context
from faultbox.spec.journal import Entry, Journal
from faultbox.spec.judging import Judging
from faultbox.spec.topics.properties import PREDICATE_NAMES
from faultbox.spec.waiting import Posted, Wait, Waiter

# Runs one branch in a module of its own: given its programs and its journal so far.
BranchRunner = Callable[[Branch, list[tuple[str, object]], list[Entry]], list[Entry]]


class Host:
    def __init__(
        self,
        context: Context,
        waiter: Waiter | None = None,
        run_branch: BranchRunner | None = None,
        branch: Branch | None = None,
    ) -> None:
        self.context = context
        may_replay = not context.sources.names.isdisjoint({"parallel", *PREDICATE_NAMES})
        self.journal = Journal(keeps=waiter is not None and may_replay)
        self.judging = Judging()
        # In a branch's module: how long the journal was when the branch began.
        self.branch_start: int | None = None
        self._waiter = waiter
        self._run_branch = run_branch
        self._branch = branch

    def dispatch(self, name: str, args: list[Any], kwargs: list[Any], stack: str) -> list[Any]:
        """Runs a builtin. `core.star` describes the form of the arguments and of the reply."""
        request = (name, args, kwargs)
        reply = self.journal.replayed(request) or self._answer(name, args, kwargs, stack)
        self.journal.add(Entry(request, reply))
        return reply

    def _answer(self, name: str, args: list[Any], kwargs: list[Any], stack: str) -> list[Any]:
        try:
            given = values.decode(args, self.context.refs), values.decode(kwargs, self.context.refs)
        except RecursionError:
            raise SpecError(f"{name}(): an argument is nested too deeply") from None
        call = Call(name, *given, stack, self.context, self._branch is not None, self.judging)
        try:
            result = self._run(call)
        except TestEnded as end:
            # A rehearsal's answers are made up, so it goes on past what they fail.
            if not (self.context.is_rehearsal and end.verdict.outcome.counts_as is Outcome.FAILED):
                raise
            result = None
        if isinstance(result, Posted):
            arguments = values.encode([values.portable(argument) for argument in result.args])
            return ["callback", result.callback.number, arguments]
        return values.encode(result)

    def _run(self, call: Call) -> object:
        if call.name == "_new_callback":
            return next(self.context.callback_numbers)
        self.judging.permit(call.name, call.args)
        if self._waiter is None:
            return topics.BUILTINS[call.name](call)
        if call.name == "_resume":
            [returned] = call.args
            return self._waiter.resume(
                returned.value if isinstance(returned, values.Ref) else returned
            )
        if call.name == "_end_branch":
            raise BranchDone
        if call.name == "_fork":
            result = self._fork(call, self._waiter)
        else:
            result = Wait(None) if call.name == "_drain" else topics.BUILTINS[call.name](call)
        if not isinstance(result, Wait):
            return result
        if self._branch:
            self._branch.under_way.set()
        return self._waiter.begin(result)

    def _fork(self, call: Call, waiter: Waiter) -> object:
        """The branch that this module is to run, or None once all of them have been run."""
        if self._branch and self.branch_start is None:
            self.branch_start = len(self.journal.entries) + 1
            self._branch.at_the_call.set()
            self._branch.may_start.wait()
            return self._branch.position
        if self.context.is_rehearsal or not self._run_branch:
            return None
        so_far = (list(self.journal.programs), list(self.journal.entries))
        run = self._run_branch
        journals = run_branches(
            call.args[0], call.live, waiter.ended, lambda each: run(each, *so_far)
        )
        return Wait(journals, self.journal.replay_next)
