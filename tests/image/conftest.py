import os

import pytest

from tests.image.containers import OWNER, Containers, faultbox_image


@pytest.fixture
def containers():
    with Containers(faultbox_image()) as made:
        yield made


@pytest.fixture
def folder(tmp_path):
    """Makes a folder that belongs to an ordinary user."""

    def make(name, owner=OWNER):
        path = tmp_path / name
        path.mkdir()
        os.chown(path, *owner)
        return path

    return make
