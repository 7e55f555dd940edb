"""Writes new files: all of them or none, and never over another."""

from pathlib import Path

from faultbox.model.errors import OutputError


def save_new(files: dict[Path, str]) -> None:
    made: list[Path] = []
    for path, text in files.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("x", encoding="utf-8") as file:
                made.append(path)
                file.write(text)
        except OSError as error:
            for each in made:
                each.unlink()
            raise OutputError(
                f"cannot write {path}: {error.strerror}",
                "init never overwrites. Move what is there, or give --output another path.",
            ) from None
