"""faultbox init"""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from faultbox.model.errors import UsageError


def init(
    source: str | None = None,
    *,
    name: str | None = None,
    port: int | None = None,
    protocol: Literal["http", "redis", "postgres", "tcp", "udp"] | None = None,
    output: str = "faultbox.star",
    from_compose: bool = False,
    sidecar: bool = False,
    command: Sequence[str] = (),
) -> int:
    """Write a first spec, with a fault test, for a program or a Compose file.

    Args:
        source: The program, whose arguments follow "--". With --from-compose, the file.
        name: The service's name. With --sidecar, the Compose service to attach to.
        port: The port on which the program listens. Otherwise it is guessed.
        protocol: What the program speaks there. Otherwise it is guessed.
        output: The spec to write, or - for stdout. No file is ever overwritten.
        from_compose: Take the services from a Compose file, by default the one in this folder.
        sidecar: Attach to the running stack, and write the override that adds the sidecar.

    Example:
        faultbox init python3 -- -m http.server 8000
    """
    from faultbox.report.terminal import note, printable, say
    from faultbox.starter.compose import compose_drafts
    from faultbox.starter.compose_file import ComposeFile
    from faultbox.starter.literals import variables_in
    from faultbox.starter.program import program_draft
    from faultbox.starter.saving import save_new
    from faultbox.starter.sidecar import attach_drafts, override_text, sidecar_name
    from faultbox.starter.spec_text import spec_text

    spec = Path(output, "faultbox.star") if Path(output).is_dir() else Path(output)
    notes: list[str] = []
    files: dict[Path, str] = {}
    next_step = ["faultbox", "test", *([] if spec == Path("faultbox.star") else [str(spec)])]
    if not (from_compose or sidecar):
        words = [*([] if source is None else [source]), *command]
        if not words:
            raise UsageError(
                "init needs a program", 'Write "init PROGRAM" or "init --from-compose".'
            )
        drafts = [program_draft(words, name, port, protocol, spec.parent, notes)]
    else:
        if command or port is not None or protocol or (name and not sidecar):
            raise UsageError(
                "a Compose file sets its services' names, ports, protocols and arguments",
                'Leave out --name, --port, --protocol and what follows "--".',
            )
        if sidecar and output == "-":
            raise UsageError("--sidecar writes two files", "Give --output a path.")
        file = ComposeFile(Path(source or "."), notes)
        named = compose_drafts(file, spec.parent, notes, containers=not sidecar)
        if sidecar:
            target, named = attach_drafts(named, name, notes)
            override = file.path.with_name("compose.faultbox.yaml")
            if override.resolve() == spec.resolve():
                raise UsageError(f"{override} is the override's name", "Give --output another.")
            files[override] = override_text(file, target, named, spec)
            next_step = ["docker", "compose", "-f", str(file.path), "-f", str(override)]
            next_step += ["run", "--rm", sidecar_name(file)]
        drafts = list(named.values())
    secrets = {key for draft in drafts for key, known in variables_in(draft.keywords) if not known}
    if secrets:
        notes.append(f"secrets stay out of the spec, so export {', '.join(sorted(secrets))}")
    notes = list(dict.fromkeys(notes))
    text = spec_text(drafts, notes)
    if output == "-":
        sys.stdout.buffer.write(text.encode())
    else:
        files = {spec: text} | files
        save_new(files)
    for each in notes:
        note(each)
    if files:
        say(printable(f"Wrote {' and '.join(map(str, files))}. Next: {shlex.join(next_step)}"))
    return 0
