import bz2
import gzip
import io
import lzma
import os
import random
import socket
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from commsan import InputError, Report, render_report
from commsan.readers.inputs import limits
from commsan.readers.inputs.sources import open_sources
from commsan.readers.inputs.streams import ChunkStream
from commsan.readers.source import HEAD_BYTES, Unreadable

_random = random.Random(0)
LOG = b"".join(b"step %d loss %f\n" % (step, _random.random()) for step in range(30_000))
COMPRESSORS = {
    "gzip": gzip.compress,
    "zstd": zstandard.ZstdCompressor(write_checksum=True).compress,
    "bzip2": lambda data: bz2.compress(data, 1),
    "xz": lambda data: lzma.compress(data, preset=0),
}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tar(files, form=tarfile.PAX_FORMAT):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=form) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def zipped(files, method=zipfile.ZIP_DEFLATED):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", method) as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return packed.getvalue()


def write(files):
    for name, data in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data)


def read(*names, progress=None):
    """Return each source's bytes by name, and the faults."""
    gaps, faults, contents = [], [], {}
    for source in open_sources(names, gaps, progress):
        chunks = []
        try:
            while chunk := source.stream.read(1 << 20):
                chunks.append(chunk)
        except Unreadable as damage:
            faults.append(f"{source.name} {damage}")
        assert source.name not in contents
        contents[source.name] = b"".join(chunks)
        assert source.head == contents[source.name][:HEAD_BYTES]
        assert source.path is None or source.path.read_bytes() == contents[source.name]
    return contents, faults + [f"{gap.file} {gap.summary}" for gap in gaps]


def test_folder_is_read_in_natural_order():
    names = ["job/node2/rank9.log", "job/node2/rank10.log", "job/node10/a.log", "job/z.log"]
    write(dict.fromkeys(names, b"x"))
    assert list(read("job")[0]) == names


def test_file_reached_in_several_ways_is_read_once_under_its_own_name():
    write({"job/run7/a.log": b"x"})
    os.symlink("run7", "job/latest")
    os.symlink("..", "job/run7/loop")
    os.symlink("run7/a.log", "job/a-link.log")
    assert read("job", "job/run7/a.log", "./job/") == ({"job/run7/a.log": b"x"}, [])


def test_links_out_of_the_folder_are_followed_and_broken_ones_are_gaps():
    write({"pods/0.log": b"x", "job/a.log": b"y"})
    os.symlink("../pods/0.log", "job/b.log")
    os.symlink("gone", "job/c.log")
    os.symlink("d.log", "job/d.log")
    contents, faults = read("job")
    assert contents == {"job/a.log": b"y", "job/b.log": b"x"}
    assert [fault.split(":")[0] for fault in faults] == [
        "job/c.log cannot be read",
        "job/d.log cannot be read",
    ]


def test_pipes_and_sockets_in_a_folder_are_left_alone():
    write({"job/a.log": b"x"})
    os.mkfifo("job/trace_0.pipe")
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("job/agent.sock")
        assert read("job") == ({"job/a.log": b"x"}, [])
    assert read("job/a.log", "job/trace_0.pipe") == ({"job/a.log": b"x"}, [])


def test_endless_device_is_a_gap():
    assert read("/dev/zero") == ({}, ["/dev/zero is a device or a socket"])


def test_named_pipe_without_a_writer_is_a_gap(monkeypatch):
    monkeypatch.setattr("commsan.readers.inputs.pipes._WRITER_WAIT_S", 0.01)
    os.mkfifo("idle")
    assert read("idle") == ({}, ["idle is a pipe that nothing wrote to"])


def test_checkpoints_code_and_environments_beside_the_logs_are_skipped():
    checkpoint = zipped({"archive/data.pkl": b"x"}, zipfile.ZIP_STORED)
    beside = {
        "job/.git/packed-refs": b"x",
        "job/step100/__0_0.distcp": b"x",
        "job/weights": checkpoint,
        "job/train.py": b"raise RuntimeError('NCCL error')",
        "job/env/lib/site-packages/x/METADATA": b"x",
        "job/out.log": b"x",
    }
    write({**beside, "job/env/pyvenv.cfg": b"", "job/env/bin/torchrun": b"x", "t": tar(beside)})
    assert read("job") == ({"job/out.log": b"x"}, [])
    assert read("t") == ({"t/job/out.log": b"x"}, [])
    assert list(read("job/train.py")[0]) == ["job/train.py"]
    assert read("job/weights")[1] == ["job/weights is a PyTorch checkpoint, not a log or a dump"]


@pytest.mark.parametrize("form", ["json", "html", "markdown"])
def test_own_report_is_not_evidence(form):
    write({"job/saved": render_report(Report(), form).encode()})
    for name in ("job", "job/saved"):
        with pytest.raises(InputError, match="job/saved is a report that commsan wrote"):
            read(name)
    write({"job/report.json": b'{"loss": 1}'})
    assert read("job") == ({"job/report.json": b'{"loss": 1}'}, [])


def test_missing_path_is_refused_before_anything_is_read():
    write({"a.log": b"x"})
    with pytest.raises(InputError, match=r"b\.log: no such file or folder"):
        next(open_sources(["a.log", "b.log"], []))


def test_name_that_is_not_utf8_can_be_reported():
    write({os.fsdecode(b"job/caf\xe9.log"): b"x"})
    assert read("job")[0] == {"job/caf\ufffd.log": b"x"}


@pytest.mark.parametrize("kind", COMPRESSORS)
def test_compression_is_told_by_content_and_streams_may_be_joined(kind):
    compress = COMPRESSORS[kind]
    write({"a.log": compress(LOG) + compress(b"") + compress(b"end\n"), "plain.gz": b"x"})
    assert read("a.log", "plain.gz") == ({"a.log": LOG + b"end\n", "plain.gz": b"x"}, [])


@pytest.mark.parametrize("kind", COMPRESSORS)
def test_cut_file_gives_its_good_bytes_and_then_says_so(kind):
    packed = COMPRESSORS[kind](LOG)
    write({"a": packed[: len(packed) * 3 // 4], "b": packed[:12]})
    contents, faults = read("a", "b")
    assert len(contents["a"]) > len(LOG) // 2
    assert LOG.startswith(contents["a"])
    assert faults == ["a is cut short", "b is cut short"]


def test_damage_is_a_gap_even_for_a_reader_that_reads_only_once():
    write({"a": gzip.compress(LOG)[:-100]})
    gaps = []
    for source in open_sources(["a"], gaps):
        assert LOG.startswith(source.stream.read())
    assert [(gap.file, gap.summary) for gap in gaps] == [("a", "is cut short")]


def test_nested_archives_are_read_without_touching_the_disk():
    inner = zipped({"r10.log.gz": gzip.compress(LOG), "r2.log": b"two", "../../up": b"up"})
    write({"all": COMPRESSORS["zstd"](tar({"./n1/logs.zip": inner, "/abs.log": b"abs"}))})
    contents, faults = read("all")
    assert list(contents.items()) == [
        ("all/n1/logs.zip/up", b"up"),
        ("all/n1/logs.zip/r2.log", b"two"),
        ("all/n1/logs.zip/r10.log.gz", LOG),
        ("all/abs.log", b"abs"),
    ]
    assert (faults, os.listdir()) == ([], ["all"])


def test_archive_from_the_tar_program_with_links_holes_and_long_names():
    long = "job/" + "n" * 150
    write({long: LOG})
    os.symlink("/etc/hostname", "job/link")
    with open("job/ring", "wb") as ring:
        ring.write(b"head")
        ring.truncate(1 << 20)
    subprocess.run(["tar", "-Sczf", "t", "job"], check=True)
    assert read("t") == ({f"t/{long}": LOG, "t/job/ring": Path("job/ring").read_bytes()}, [])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_cut_tar_keeps_the_members_before_the_cut(pack):
    packed = pack(tar({"a": b"first", "b": LOG, "c": b"lost"}))
    write({"t": packed[: len(packed) // 2]})
    contents, faults = read("t")
    assert contents["t/a"] == b"first"
    assert len(contents["t/b"]) > len(LOG) // 3
    assert faults == ["t/b is cut short", "t is cut short"]


def test_tar_that_ends_or_breaks_between_members_is_not_taken_for_whole():
    packed = tar({"a": b"first", "b": b"second"})
    write({"cut": packed[:1024], "bad": packed[:1024] + b"\xff" * 20 + packed[1044:]})
    assert read("cut", "bad") == (
        {"cut/a": b"first", "bad/a": b"first"},
        ["cut is cut short", "bad is damaged (a member has a bad header)"],
    )


def test_bad_member_of_a_zip_spares_the_others():
    packed = zipped({"a": b"first", "b": b"second"}, zipfile.ZIP_STORED)
    write({"z": packed.replace(b"first", b"fIrst")})
    contents, [fault] = read("z")
    assert contents == {"z/b": b"second"}
    assert fault.startswith("z/a is damaged")


@pytest.mark.parametrize(
    ("limit", "value", "data", "fault"),
    [
        ("RATIO_APPLIES_FROM", 1 << 20, gzip.compress(b"a" * (16 << 20)), "500 times its size"),
        ("RATIO_APPLIES_FROM", 1 << 20, zstandard.compress(b"a" * (16 << 20)), "500 times"),
        ("RATIO_APPLIES_FROM", 1 << 20, zipped({"a": b"a" * (16 << 20)}), "500 times its size"),
        ("MAX_UNPACKED", 1000, gzip.compress(LOG), "unpacks to more than"),
        ("MAX_FILES", 2, tar({"a": b"", "b": tar({"c": b""})}), "more than 2 files"),
        ("MAX_LAYERS", 2, gzip.compress(tar({"a": gzip.compress(b"x")})), "2 layers deep"),
        ("MAX_BUFFERED_ZIP", 10, gzip.compress(zipped({"a": b"x"})), "piped or nested zip"),
        ("MAX_TAR_HEADER", 1 << 18, tar({"n" * (1 << 19): b""}), "has a header of more than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits_stop_the_read(monkeypatch, limit, value, data, fault):
    monkeypatch.setattr(limits, limit, value)
    write({"big": data, "good": b"x"})
    contents, faults = read("big", "good")
    assert fault in faults[0]
    assert contents["good"] == b"x"
    assert sum(map(len, contents.values())) < 10 << 20


def test_folder_past_the_limit_still_gives_its_top_files(monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILES", 5)
    write({f"job/data/{n}": b"" for n in range(20)} | {"job/out.log": b"x"})
    contents, faults = read("job")
    assert contents["job/out.log"] == b"x"
    assert faults == ["job holds more than 5 files, which is the limit"]


def test_progress_counts_stored_bytes_up_to_the_total():
    write({"a": LOG, "b": gzip.compress(LOG)})
    calls = []
    read("a", "b", progress=lambda done, total: calls.append((done, total)))
    total = os.path.getsize("a") + os.path.getsize("b")
    assert calls == sorted(calls)
    assert calls[0][0] < total
    assert calls[-1] == (total, total)


def test_stdin_and_process_substitution():
    write({"t": gzip.compress(tar({"a": LOG})), "z": zipped({"b": b"zip"})})
    script = (
        "import sys; from commsan.readers.inputs.sources import open_sources\n"
        "for s in open_sources(sys.argv[1:], []): print(s.name[-2:], len(s.stream.read()))"
    )
    command = ["bash", "-c", 'cat t | "$0" -c "$1" - <(cat z) -', sys.executable, script]
    assert subprocess.check_output(command, text=True) == f"/a {len(LOG)}\n/b 3\n"


SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=300)
_SMALL = {"a.log": LOG[:900], "n" * 120: gzip.compress(LOG[:300])}
_ARCHIVES = [
    tar(_SMALL)[:4608],
    tar(_SMALL, tarfile.GNU_FORMAT)[:4608],
    zipped(_SMALL),
    *(compress(tar(_SMALL)) for compress in COMPRESSORS.values()),
]


@SEEDED
@given(st.sampled_from(_ARCHIVES), st.data())
def test_any_damage_is_reported_and_nothing_else_is_raised(archive, data):
    damaged = bytearray(archive)
    for _ in range(data.draw(st.integers(1, 3))):
        damaged[data.draw(st.integers(0, len(archive) - 1))] = data.draw(st.integers(0, 255))
    write({"t": bytes(damaged)})
    contents, faults = read("t")
    assert contents or faults or archive.startswith(b"PK")
    if not faults and not archive.startswith(b"a.log"):  # a bare tar has no checksum of its data
        assert contents.get("t/a.log", LOG[:900]) == LOG[:900]


@SEEDED
@given(
    st.lists(st.text("ab\n", max_size=9).map(lambda text: text.encode() * 700)),
    st.lists(st.integers(-1, 9000)),
)
def test_chunks_read_like_a_file(chunks, sizes):
    ours, plain = ChunkStream(iter(chunks)), io.BytesIO(b"".join(chunks))
    for size in sizes:
        assert ours.read(size) == plain.read(size)
    assert ours.tell() == plain.tell()
