"""Adds the native shim and the eBPF sources to the build. Everything else is in pyproject.toml."""

import runpy
from pathlib import Path

from setuptools import Command, Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build import build

ROOT = Path(__file__).resolve().parent
SHIM = "faultbox/linux/faultbox-shim"
EBPF_SOURCES = "faultbox/linux/ebpf/bpf"


class BuildShim(Command):
    description = "compile faultbox-shim"
    user_options = []

    def initialize_options(self) -> None:
        self.build_lib = ""
        self.editable_mode = False

    def finalize_options(self) -> None:
        self.build_lib = self.get_finalized_command("build_py").build_lib

    def run(self) -> None:
        build_shim = runpy.run_path(str(ROOT / "scripts" / "build_shim.py"))["build_shim"]
        build_shim(Path(ROOT if self.editable_mode else self.build_lib, SHIM))
        if not self.editable_mode:
            self.copy_tree(str(ROOT / "bpf"), str(Path(self.build_lib, EBPF_SOURCES)))

    def get_outputs(self) -> list[str]:
        return [str(Path(self.build_lib, SHIM))]

    def get_output_mapping(self) -> dict[str, str]:
        return dict.fromkeys(self.get_outputs(), SHIM) if self.editable_mode else {}


class Build(build):
    sub_commands = [*build.sub_commands, ("build_shim", None)]


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class AnyPythonWheel(bdist_wheel):
    """The shim ties a wheel to a platform, but not to a version of Python."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    distclass=NativeDistribution,
    cmdclass={"build": Build, "build_shim": BuildShim, "bdist_wheel": AnyPythonWheel},
)
