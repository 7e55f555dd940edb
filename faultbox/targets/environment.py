"""The variables that Faultbox gives to a service."""

from collections.abc import Iterable

from faultbox.model.services import DATA_DIR_PLACEHOLDER, DATA_DIR_VARIABLE, Interface, Service


def expand(text: str, data_dir: str) -> str:
    return text.replace(DATA_DIR_PLACEHOLDER, data_dir)


def variables(service: Service, interfaces: Iterable[Interface], data_dir: str) -> dict[str, str]:
    """The spec's own `env` has the last word."""
    given = {DATA_DIR_VARIABLE: data_dir}
    for interface in interfaces:
        prefix = interface.variable
        given[f"{prefix}_ADDR"] = interface.address
        given[f"{prefix}_HOST"] = interface.host
        given[f"{prefix}_PORT"] = str(interface.outer_port)
    return given | {name: expand(value, data_dir) for name, value in service.env.items()}
