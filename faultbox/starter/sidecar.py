"""An attach spec's services, and the Compose override that runs it beside a stack."""

from pathlib import Path
from typing import Any

import yaml

from faultbox.model.errors import UsageError, did_you_mean
from faultbox.starter.compose_file import ComposeFile
from faultbox.starter.draft import Draft, relative
from faultbox.starter.literals import variables_in

_CREDENTIALS = {
    "redis": ("REDIS_USER", "REDIS_PASSWORD"),
    "postgres": ("POSTGRES_USER", "POSTGRES_PASSWORD", "POSTGRES_DB"),
}


def attach_drafts(
    drafts: dict[str, Draft], target: str | None, notes: list[str]
) -> tuple[str, dict[str, Draft]]:
    """The target, and it with all that it depends on."""
    reachable = {name: draft for name, draft in drafts.items() if draft.ports}
    if target is None:
        target = max(reversed(reachable), key=lambda x: reachable[x].ports[0].protocol == "http")
        notes.append(f"the sidecar attaches to {target}; --name chooses another service")
    elif target not in reachable:
        raise UsageError(f'"{target}" is no service with a port', did_you_mean(target, reachable))
    needed = {drafts[target].name}
    for draft in reversed(drafts.values()):
        if draft.name in needed:
            needed.update(draft.depends_on)
    kept = {name: draft for name, draft in reachable.items() if draft.name in needed}
    for name in reachable:
        if name not in kept:
            notes.append(f"{name} is left out: {target} does not depend on it")
    names = {draft.name for draft in kept.values()}
    for name, draft in kept.items():
        allowed = _CREDENTIALS.get(draft.ports[0].protocol, ())
        env = {key: value for key, value in draft.keywords["env"].items() if key in allowed}
        draft.keywords = {"attach": True} if name == target else {"remote": name}
        draft.keywords["env"] = env
        draft.depends_on = [each for each in draft.depends_on if each in names]
    return target, kept


def sidecar_name(file: ComposeFile) -> str:
    name = "faultbox"
    while name in file.services:
        name += "-sidecar"
    return name


def override_text(file: ComposeFile, target: str, drafts: dict[str, Draft], spec: Path) -> str:
    check = file.services[target].get("healthcheck", dict) or {}
    is_checked = check.get("test") not in (None, ["NONE"]) and check.get("disable") != "true"
    folder = relative(spec.absolute().parent, file.folder)
    sidecar: dict[str, Any] = {
        "image": "${FAULTBOX_IMAGE:-faultbox}",
        "profiles": ["faultbox"],
        "command": ["test", f"./{spec.name}".replace("$", "$$")],
        "pid": f"service:{target}",
        "cap_add": ["SYS_ADMIN", "SYS_PTRACE"],
        "security_opt": ["apparmor=unconfined"],
        "volumes": [{"type": "bind", "source": folder.replace("$", "$$"), "target": "/workspace"}],
        "depends_on": {
            target: {"condition": "service_healthy" if is_checked else "service_started"}
        },
    }
    services = [file.services[name] for name in drafts]
    networks = {each for service in services for each in service.names("networks") or ["default"]}
    if networks != {"default"}:
        sidecar["networks"] = sorted(networks)
    if secrets := {name for draft in drafts.values() for name, _ in variables_in(draft.keywords)}:
        sidecar["environment"] = sorted(secrets)
    return yaml.safe_dump({"services": {sidecar_name(file): sidecar}}, sort_keys=False)
