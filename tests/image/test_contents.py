"""What is in the image, and what is not."""

import os
from pathlib import Path

from faultbox import __version__
from tests.image.containers import faultbox_image, run
from tests.images import docker
from tests.support import ROOT

COMPILERS = "cc gcc g++ c++ cpp cc1 clang clang-[0-9]* llc as ld ld.bfd *-gcc* *-ld make go rustc"


def test_it_is_at_most_600_mb():
    assert int(docker("image", "inspect", "--format", "{{.Size}}", faultbox_image())) <= 600e6


def test_it_has_its_programs_and_no_compiler_or_kernel_header(containers):
    wanted = {"faultbox", "faultbox-shim", "gh", "python3"}
    names = " -o ".join(f"-name '{name}'" for name in [*COMPILERS.split(), *wanted])
    programs = f"find / -xdev -xtype f -executable \\( {names} \\) -print"
    headers = "find / -xdev -path '*/include/linux/*' -print"
    found = containers.shell(f"{programs}; {headers}").expect(0).stdout
    assert {os.path.basename(path) for path in found.splitlines()} == wanted


def test_the_builders_certificates_are_not_in_it(containers):
    script = """
        find / -xdev -name 'ca-bundle*' -o -path '/usr/local/share/ca-certificates/*'
        env | grep -i cert || true
        cat /usr/share/ca-certificates/mozilla/* | sort -u >/tmp/debian
        sort -u /etc/ssl/certs/ca-certificates.crt | comm -23 - /tmp/debian
    """
    assert containers.shell(script).expect(0).stdout == ""


def test_it_holds_the_current_tree_byte_compiled(containers):
    script = "cd /opt/faultbox/app; faultbox --version; find faultbox -name '*.pyc'"
    version, *compiled = containers.shell(script).expect(0).stdout.splitlines()
    assert version == f"faultbox {__version__}"
    sources = {path.relative_to(ROOT) for path in (ROOT / "faultbox").rglob("*.py")}
    assert {Path(p).parents[1] / f"{Path(p).name.split('.')[0]}.py" for p in compiled} == sources


def test_base_says_so_when_no_engine_answers(tmp_path):
    faultbox_image()
    variables = os.environ | {"DOCKER_HOST": f"unix://{tmp_path}/no.sock"}
    done = run(ROOT / "image" / "base", env=variables).expect(1)
    assert "no container engine answers" in done.stderr
    assert done.stdout == ""
