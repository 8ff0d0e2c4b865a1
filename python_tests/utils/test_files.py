import os
import stat
from pathlib import Path

import pytest

from lagkernels.utils import files, plotting


def test_check_outputs_rejects_aliases_and_invalid_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = tmp_path / "in.csv"
    source.write_text("rows")
    Path("soft").symlink_to(source)
    Path("hard").hardlink_to(source)
    Path("here").symlink_to(tmp_path)
    for name in "in.csv", "soft", "hard", "here/in.csv":
        with pytest.raises(ValueError, match="is an input"):
            files.check_outputs([None, Path(name)], [source, None])
    with pytest.raises(ValueError, match="another output"):
        files.check_outputs([Path("new"), Path("here/new")])
    with pytest.raises(ValueError, match="it is a directory"):
        files.check_outputs([Path("here")])
    with pytest.raises(ValueError, match="there is no directory"):
        files.check_outputs([Path("nowhere/new")])
    files.check_outputs([Path("new"), Path(os.devnull), Path(os.devnull)], [source])


def test_atomic_write_preserves_links_permissions_and_pipes(tmp_path):
    file, link, pipe = tmp_path / "file", tmp_path / "link", tmp_path / "pipe"
    file.touch(0o600)
    link.symlink_to(file)
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        files.write_files_atomically({link: b"new", pipe: b"piped"})
        assert reader.read() == b"piped"
    assert (link.is_symlink(), pipe.is_fifo(), file.read_bytes()) == (True, True, b"new")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


@pytest.mark.parametrize("exception", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_atomic_write_failure_leaves_every_file_unchanged(tmp_path, monkeypatch, exception):
    paths = [tmp_path / "a", tmp_path / "b"]
    files.write_files_atomically(dict.fromkeys(paths, b"old"))
    exceptions = [exception, None]

    def fake_fsync(_):
        if error := exceptions.pop():
            raise error

    monkeypatch.setattr(os, "fsync", fake_fsync)
    with pytest.raises(type(exception)):
        files.write_files_atomically(dict.fromkeys(paths, b"new"))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == dict.fromkeys(paths, b"old")


def test_render_figure_treats_names_as_plain_text(caplog):
    name = plotting.format_label("$\\nosuch{$ 销售\n\0额")
    assert (
        name in plotting.render_figure(lambda figure: figure.suptitle(name), Path("a.SVG")).decode()
    )
    assert len(caplog.records) == 1
    with pytest.raises(ValueError, match=r"ending in \.png"):
        plotting.check_image_format(Path("a.csv"))
