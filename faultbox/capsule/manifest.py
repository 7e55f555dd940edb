"""The keys of capsule.yaml that Faultbox reads. A rewrite goes through `store`, and keeps all."""

import msgspec

CAPSULE_VERSION = 1
ACTIONS_CLASS = "repo-build-replay"
BUNDLE_CLASS = "faultbox-bundle-replay"
CLASS_VERSION = "0.1.0"
DEFAULT_QUALITY = "semantically_identical"
DEFAULT_WALL_TIME = 3600


class Source(msgspec.Struct, omit_defaults=True):
    kind: str = ""
    repo: str = ""
    run_id: str | int = ""
    run_url: str = ""
    attempt: int = 0
    workflow_name: str = ""
    workflow_path: str = ""
    job_name: str = ""
    job_url: str = ""
    failed_step: str = ""
    head_sha: str = ""
    head_branch: str = ""
    event: str = ""
    status: str = ""
    conclusion: str = ""
    captured_at: str = ""
    # For a capsule made from a bundle: its file inside the capsule, the failed test, and the
    # root spec's path from the top of the checkout.
    bundle: str = ""
    test: str = ""
    spec: str = ""


class Oracle(msgspec.Struct):
    type: str = "deterministic_rerun"
    success_condition: str = ""
    failure_signature: str | None = None


class ReplayPlan(msgspec.Struct):
    command: str
    command_mode: str = "shell"
    required_quality: str = DEFAULT_QUALITY


class Cost(msgspec.Struct):
    max_wall_time_sec: int = DEFAULT_WALL_TIME


class ReplayRecord(msgspec.Struct):
    at: str = ""
    outcome: str = ""
    replay_quality: str = ""
    command: str = ""
    exit_code: int | None = None
    duration_ms: int = 0
    kept_lease: bool = False
    note: str = ""


class Promotion(msgspec.Struct):
    regression: bool = False
    promoted_at: str = ""
    note: str = ""


class Manifest(msgspec.Struct, kw_only=True):
    capsule_version: int = CAPSULE_VERSION
    capsule_id: str = ""
    capsule_class: str = msgspec.field(default=ACTIONS_CLASS, name="class")
    class_version: str = CLASS_VERSION
    scenario: str = ""
    source: Source = msgspec.field(default_factory=Source)
    oracle: Oracle = msgspec.field(default_factory=Oracle)
    replay: ReplayPlan
    cost: Cost = msgspec.field(default_factory=Cost)
    replays: list[ReplayRecord] = []
    promotion: Promotion = msgspec.field(default_factory=Promotion)
