"""What a step brings back."""

import msgspec


class StepResult(msgspec.Struct, frozen=True):
    ok: bool
    status: int = 0
    body: str = ""
    error: str = ""
    headers: dict[str, str] = msgspec.field(default_factory=dict)
    duration_ms: int = 0
    # The spec gets `body` itself in place of a result, as with tcp's send().
    bare: bool = False
