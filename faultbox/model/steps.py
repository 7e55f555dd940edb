"""What a step brings back."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class StepResult:
    ok: bool
    status: int = 0
    body: str = ""
    error: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    duration_ms: int = 0
    # The spec gets `body` itself in place of a result, as with tcp's send().
    bare: bool = False
