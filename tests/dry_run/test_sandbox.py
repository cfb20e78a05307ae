"""The sandbox with plain commands, as root, as a container's root and as an ordinary user."""

import contextlib
import functools
import itertools
import os
import random
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from jobs import COMMSAN, execute

import commsan
from commsan.supervisor.job.process import is_alive
from commsan.supervisor.sandbox.box import sandbox
from commsan.supervisor.sandbox.mount_table import MountTable

USER, COLLEAGUE, PROJECT = 54321, 54322, 54323
BECOME = {
    "self": [],
    "container": ["setpriv", "--bounding-set=-sys_admin"],
    "user": ["setpriv", f"--reuid={USER}", f"--regid={USER}", f"--groups={PROJECT}"],
}
SUPERVISOR = """
import os, signal, subprocess, sys
from pathlib import Path
from commsan import InputError
from commsan.supervisor.sandbox.box import sandbox

out, accepts, *command = sys.argv[1:]
try:
    with sandbox(Path(out).absolute(), bool(accepts), command) as box:
        if box.missing:
            print("missing:", *box.missing, flush=True)
        status = subprocess.call(box.wrap(command), close_fds=False)
except InputError as error:
    sys.exit(f"refused: {error}")
sys.exit(status)
"""
CONNECT = """
import socket, sys
word = sys.argv[1]
where = ("127.0.0.1", int(word)) if word.isdigit() else word.replace("@", "\\0")
with socket.socket(socket.AF_UNIX if isinstance(where, str) else socket.AF_INET) as client:
    print("unreachable" if client.connect_ex(where) else "reached")
"""


@functools.cache
def works(*command):
    with contextlib.suppress(OSError):
        return not subprocess.run(command, capture_output=True, cwd="/").returncode
    return False


def files_in(folder):
    return {
        str(path): (path.lstat().st_mode, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }


class Person:
    """Someone who starts dry runs from `work`, a folder of their own in `top`."""

    def __init__(self, kind, top, source):
        self.kind, self.top, self.work = kind, top, top / "my work, a:b\\c"
        self.uid = USER if kind == "user" else os.geteuid()
        self.environ = {"PATH": os.environ["PATH"], "HOME": str(top / "home"), "PYTHONPATH": source}
        check = ("-c", "import ctypes, sys; assert sys.version_info >= (3, 10)")
        # setpriv itself may still start a Python that the user may not, but env may not.
        self.become = [*BECOME[kind], "env"]
        pythons = (sys.executable, "/usr/bin/python3")
        self.python = next((each for each in pythons if works(*self.become, each, *check)), None)
        mounting = ("--user", "--map-root-user") * bool(self.uid or kind != "self")
        if not self.python or not works(*self.become, "unshare", *mounting, "-mni", "true"):
            pytest.skip(f"needs a Python and namespaces for the identity {kind!r}")
        for folder in (self.work, top / "home"):
            self.make(folder)

    def make(self, path, text=None, owner=None, mode=None):
        path = self.work / path
        path.mkdir() if text is None else path.write_text(text)
        if self.kind == "user" or owner:
            os.chown(path, *(owner or (USER, USER)))
        if mode is not None:
            path.chmod(mode)
        return path

    def command(self, job, out="out", accepts=False, mounts="", within=()):
        """`mounts` is a script that root runs first, in a mount namespace of the test's own."""
        job = ["sh", "-ec", job] if isinstance(job, str) else job
        supervisor = [self.python, "-c", SUPERVISOR, out, "yes" * accepts, *job]
        if mounts and (os.geteuid() or not works("unshare", "--mount", "true")):
            pytest.skip("needs root to mount")
        before = ["unshare", "--mount", "sh", "-ec", f'{mounts}\nexec "$@"', "sh"] if mounts else []
        return [*before, *self.become, *within, *map(str, supervisor)]

    def start(self, job, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            self.command(job), cwd=self.work, env=self.environ, text=True, **pipes, **options
        )

    def run(self, job, pass_fds=(), **options):
        return subprocess.run(
            self.command(job, **options),
            cwd=self.work,
            env=self.environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            pass_fds=pass_fds,
            timeout=120,
        )

    def without_trace(self, job, **options):
        """Return the words that the job printed."""
        before = files_in(self.top)
        done = self.run(job, **options)
        assert (done.returncode, done.stderr) == (0, "")
        assert files_in(self.top) == before
        return done.stdout.split()


@pytest.fixture(scope="module")
def source():
    """Return a copy of the package that any user may read."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(Path(commsan.__file__).parent, Path(folder, "commsan"))
        subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
        yield folder


@pytest.fixture
def top():
    # pytest's own folders are closed to others, and a crowded /tmp is slow with a mount below it.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.fixture(params=BECOME)
def anyone(request, top, source):
    return Person(request.param, top, source)


@pytest.fixture
def user(top, source):
    return Person("user", top, source)


@pytest.fixture
def me(top, source):
    return Person("self", top, source)


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


def test_files_can_be_written_and_read_back_but_nothing_changes(anyone):
    for name in ("log", "stale"):
        anyone.make(name, "old\n")
    anyone.make("old")
    anyone.make("old/weights", "real\n")
    places = [f"{each}/{anyone.top.name}-file" for each in ("/tmp", "/var/tmp", "/dev/shm")]

    printed = anyone.without_trace(f"""
        id -u
        for file in new ~/new {" ".join(places)}; do sh -c "echo written >$file"; cat $file; done
        echo new >>log; chmod 600 log; cat log
        rm stale; mv old older; cat older/weights; mkdir old; ls old
        mkdir -p closed/deep; chmod 0 closed/deep closed
    """)

    assert printed == [str(anyone.uid), *["written"] * 5, "old", "new", "real"]
    assert not any(map(os.path.exists, places))


def test_a_new_folder_can_be_renamed_and_for_root_an_old_one(anyone):
    anyone.make("old")
    anyone.make("old/weights", "real")
    is_root = anyone.kind == "self" and "4294967295" in Path("/proc/self/uid_map").read_text()
    is_root = is_root and works("unshare", "--mount", "true")
    program = f"""
import os, shutil
os.mkdir("partial")
os.rename("partial", "step-1")
{"os.rename" if is_root else "shutil.move"}("old", "older")
print(*sorted(os.listdir()), open("older/weights").read())
"""
    printed = anyone.without_trace([anyone.python, "-c", program])

    assert printed == ["older", "out", "step-1", "real"]


def test_shared_memory_locks_sockets_and_terminals_work_between_processes(anyone):
    program = """
import multiprocessing, os, pty
from multiprocessing import connection, shared_memory
memory, lock = shared_memory.SharedMemory(create=True, size=1), multiprocessing.Semaphore(0)
with connection.Listener() as server:
    if not os.fork():
        again = shared_memory.SharedMemory(memory.name)
        again.buf[0] = 7
        lock.release()
        connection.Client(server.address).send("sent")
        os._exit(0)
    lock.acquire()
    print(memory.buf[0], server.accept().recv(), os.isatty(pty.openpty()[1]))
memory.unlink()
"""
    assert anyone.without_trace([anyone.python, "-c", program]) == ["7", "sent", "True"]


def test_a_projects_folders_and_files_stay_writable_and_others_closed(user):
    project = {"owner": (COLLEAGUE, PROJECT)}
    user.make(user.top / "scratch", mode=0o2775, **project)
    user.make(user.top / "scratch/runs", owner=(USER, PROJECT), mode=0o2755)
    user.make(user.top / "linked", mode=0o2775, **project)
    user.make(user.top / "linked/deep", mode=0o2775, **project)
    (user.work / "link").symlink_to("../linked")
    user.make("shared.log", "old\n", mode=0o664, **project)
    user.make("theirs", mode=0o755, **project)
    user.make("theirs/mine")

    printed = user.without_trace(f"""
        for folder in {user.top}/scratch/runs link/dee? theirs/min?; do
            echo written >$folder/file; cat $folder/file
        done
        echo new >>shared.log; cat shared.log
        touch theirs/file 2>/dev/null || echo closed
    """)

    assert printed == [*["written"] * 3, "old", "new", "closed"]


def test_a_projects_cache_that_a_variable_names_can_be_locked(user):
    folder = user.top
    for name in ("project", "cache", "hub", "locks", "model"):
        folder = user.make(folder / name, owner=(USER, PROJECT), mode=0o2770)
    user.make(folder / "lock", "", owner=(USER, PROJECT))
    user.environ["CACHE"] = str(user.top / "project/cache")

    job = "cd $CACHE/*/*/*; echo taken >lock; touch new; cat lock"
    assert user.without_trace(job) == ["taken"]


def test_other_mounts_take_writes_as_they_did(anyone):
    for name in ("real", "real/inner", "a disk, b:c", "fixed", "beside"):
        anyone.make(name)
    for name in ("source", "single", "note"):
        anyone.make(name, f"{name}\n")
    mounts = """
        mount --bind real 'a disk, b:c'; mount -t tmpfs none 'a disk, b:c/inner'
        mount --bind -o ro real fixed; mount --bind source single
    """

    printed = anyone.without_trace(
        """
        for folder in a*/ a*/inner beside .; do echo written >"$folder/f"; cat "$folder/f"; done
        for file in single note; do echo new >>$file; cat $file; done
        touch fixed/file 2>/dev/null || echo read-only
        """,
        mounts=mounts,
    )

    assert printed == [*["written"] * 4, "source", "new", "note", "new", "read-only"]


def stacked_overlays(person, *names):
    """Return a script that mounts each on the one before, with its upper layer in `NAME-upper`."""
    lines = [f"cd {person.top}"]
    person.make(person.top / names[0])
    for lower, name in itertools.pairwise(names):
        for folder in (name, f"{name}-upper", f"{name}-work"):
            person.make(person.top / folder)
        layers = f"lowerdir={lower},upperdir={name}-upper,workdir={name}-work"
        lines.append(f"mount -t overlay -o {layers} none {name}")
    if os.geteuid() or not works("unshare", "-m", "sh", "-ec", "\n".join(lines)):
        pytest.skip("needs root, and a temporary folder that can be an upper layer")
    return "\n".join([*lines, f"cd {shlex.quote(str(person.work))}"])


def test_an_overlay_is_overlaid_and_what_cannot_be_is_read_only(anyone):
    mounts = stacked_overlays(anyone, "base", "image", "deepest")
    job = """
        echo written >../image/file; cat ../image/file
        touch ../deepest/file 2>/dev/null || ls ../deepest
    """
    anyone.make(anyone.top / "base/readable", "")

    assert anyone.without_trace(job, mounts=mounts) == ["written", "readable"]


def test_a_socket_in_a_read_only_place_is_out_of_reach(anyone):
    mounts = stacked_overlays(anyone, "base", "image", "deepest")
    path = anyone.top / "deepest/agent"
    # The server must bind through the mount, so it becomes the supervisor, and keeps the socket.
    serve = f"""
import os, socket, sys
server = socket.socket(socket.AF_UNIX)
server.bind({str(path)!r})
server.listen()
server.set_inheritable(True)
os.execvp(sys.argv[1], sys.argv[1:])
"""
    job, within = [anyone.python, "-c", CONNECT, path], [anyone.python, "-c", serve]

    assert anyone.run(job, mounts=mounts, within=within).stdout == "unreachable\n"


def test_an_out_that_cannot_be_an_upper_layer_does_no_harm(anyone):
    mounts = stacked_overlays(anyone, "base", "image")

    done = anyone.run("echo kept >../image/out/f; echo lost >f", out="../image/out", mounts=mounts)

    assert (done.returncode, done.stderr) == (0, "")
    assert [each.name for each in (anyone.top / "image-upper/out").iterdir()] == ["f"]
    assert not list(anyone.work.iterdir())


def test_inherited_descriptors_do_not_lead_outside(anyone):
    log, (ours, theirs), (reader, writer) = (
        anyone.make("log", "old\n"),
        socket.socketpair(),
        os.pipe(),
    )
    folder = os.open(anyone.work, os.O_RDONLY)
    program = """
import os, sys
log, folder, connection, pipe = map(int, sys.argv[1:])
for each in (log, connection, pipe):
    os.write(each, b"new")
os.mkdir("made", dir_fd=folder)
print(open("log").read(), os.path.isdir("made"))
"""
    with ours, theirs, log.open("a") as file:
        numbers = [file.fileno(), folder, theirs.fileno(), writer]
        printed = anyone.without_trace([anyone.python, "-c", program, *numbers], pass_fds=numbers)
        theirs.close()
        assert (printed, ours.recv(9), os.read(reader, 9)) == (["old", "new", "True"], b"", b"new")
    for number in (folder, reader, writer):
        os.close(number)


def test_the_hosts_servers_are_out_of_reach(anyone, listener):
    with contextlib.ExitStack() as servers:
        addresses = [str(anyone.top / "agent"), f"@{anyone.top.name}"]
        for address in addresses:
            server = servers.enter_context(socket.socket(socket.AF_UNIX))
            server.bind(address.replace("@", "\0"))
            server.listen()
        os.chmod(addresses[0], 0o777)
        script = "\n".join(
            shlex.join([anyone.python, "-c", CONNECT, str(each)]) for each in (listener, *addresses)
        )
        outside = subprocess.check_output([*anyone.become, "sh", "-ec", script], text=True, cwd="/")

        assert outside.split() == ["reached"] * 3
        assert anyone.without_trace(script) == ["unreachable"] * 3


def test_a_socket_that_is_mounted_in_is_out_of_reach(anyone):
    anyone.make("daemon.sock", "")
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(anyone.top / "agent"))
        server.listen()
        os.chmod(anyone.top / "agent", 0o777)
        job, mounts = [anyone.python, "-c", CONNECT, "daemon.sock"], "mount -B ../agent daemon.sock"

        assert anyone.without_trace(job, mounts=mounts) == ["unreachable"]


def test_it_has_only_a_loopback_on_which_its_own_name_is(anyone):
    program = """
import socket, sys
name = socket.gethostname()
print(socket.gethostbyname(name))
for host in sys.argv[1:] + [name, "localhost"]:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as server:
        socket.create_connection((host, server.getsockname()[1])).close()
print(len(open("/proc/net/route").readlines()[1:]))
"""
    hosts = ["127.0.0.1"]
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        hosts.append("::1")

    printed = anyone.without_trace([anyone.python, "-c", program, *hosts])

    assert printed == ["127.0.0.1", "0"]


def test_real_devices_and_the_kernels_settings_are_closed(anyone):
    printed = anyone.without_trace(
        "ls /dev; test -w /proc/sys/kernel/hostname || test -w /sys/kernel || echo closed"
    )

    harmless = "fd full null ptmx pts random shm stderr stdin stdout tty urandom zero closed"
    assert {"null", "shm", "closed"} <= set(printed) <= set(harmless.split())


def test_the_job_starts_as_it_would_outside(me):
    # The last seven digits leave out the signals that the C library keeps for itself.
    signals = "grep SigIgn /proc/self/status | tail -c 8"
    script = f"env | sort; {signals}; ls /proc/self/fd; umask; pwd"
    me.environ |= {"LC_CTYPE": "C", "PYTHONCOERCECLOCALE": "0", "ODD": "a=b \udcff"}
    job = ["sh", "-c", f"({script}) | cat -v; exit 7"]

    plain = subprocess.run(job, cwd=me.work, env=me.environ, capture_output=True, text=True)
    done = me.run(job)

    assert (done.returncode, done.stderr) == (7, "")
    assert done.stdout.splitlines() == plain.stdout.splitlines()


def test_the_job_keeps_its_pid_and_the_spool_and_out_are_real(me, monkeypatch):
    monkeypatch.chdir(me.work)
    spool = me.make(me.top / "spool")
    os.mkfifo(spool / "fifo")
    job = ["sh", "-ec", "echo kept >out/file; echo $$ >../spool/fifo; kill -TERM $$"]

    with sandbox(me.work / "out", accept_missing=False) as box:
        reader = os.open(spool / "fifo", os.O_RDWR | os.O_NONBLOCK)
        with subprocess.Popen(box.wrap(job, passed_through=[spool])) as process:
            assert process.wait() == -signal.SIGTERM

    assert int(os.read(reader, 99)) == process.pid
    os.close(reader)
    assert [(each.name, each.read_text()) for each in Path("out").iterdir()] == [("file", "kept\n")]


def test_an_out_that_holds_the_working_directory_keeps_no_checkpoint(anyone):
    assert anyone.without_trace("echo 1 >checkpoint; find . -name checkpoint", out=".") == [
        "./checkpoint"
    ]


@pytest.mark.parametrize("ending", ["exit", "ctrl-c", "kill"])
def test_writes_lie_on_disk_and_nothing_is_left_however_it_ends(anyone, ending):
    job = "echo 1 >checkpoint; setsid sleep 900 <&- >&- 2>&- & echo $!; read line"
    with anyone.start(job, start_new_session=True) as supervisor:
        daemon = psutil.Process(int(supervisor.stdout.readline()))
        children = psutil.Process(supervisor.pid).children()
        (keeper,) = (each for each in children if "sandbox.keeper" in " ".join(each.cmdline()))
        if MountTable.read().kind_at(str(anyone.top)) in ("ext4", "xfs", "btrfs"):
            assert len(list(anyone.work.glob("out/.*/disk/**/checkpoint"))) == 1
        if ending == "ctrl-c":
            os.killpg(supervisor.pid, signal.SIGINT)
        elif ending == "kill":
            supervisor.kill()
        else:
            print(file=supervisor.stdin, flush=True)
        supervisor.wait()
        while is_alive(keeper) or is_alive(daemon):  # the test's own timeout ends this
            time.sleep(0.02)

    assert list(files_in(anyone.work)) == [str(anyone.work / "out")] * (ending == "kill")


@pytest.mark.parametrize("name", ["absent", "./text", "./folder", "./garbled", "./lost"])
def test_a_command_that_cannot_start_gives_the_error_of_run(me, name, monkeypatch):
    monkeypatch.chdir(me.work)
    me.make("text", "")
    me.make("folder")
    me.make("garbled", "\1\2", mode=0o755)
    me.make("lost", "#!/absent\n", mode=0o755)
    errors = []

    for function in (commsan.run, commsan.dry_run):
        with pytest.raises(commsan.InputError) as caught:
            function([name])
        errors.append(str(caught.value))

    assert errors[0] == errors[1]


def lacking(*namespaces):
    """Return the start of a command that runs where no more of these namespaces can be made."""
    script = "".join(f"echo 0 >/proc/sys/user/max_{each}_namespaces; " for each in namespaces)
    command = ["unshare", "--user", "--map-root-user", "sh", "-ec", f'{script}exec "$@"', "sh"]
    if "user" in namespaces:
        command += BECOME["container"]
    if not works(*command, "true"):
        pytest.skip("needs user namespaces, with limits that can be set")
    return command


@pytest.mark.parametrize(
    ("namespace", "harms"),
    [("user", "changing your files or reaching the network"), ("net", "reaching the network")],
)
def test_it_refuses_where_a_means_is_missing(me, namespace, harms):
    done = me.run("touch started", within=lacking(namespace))

    assert done.stderr.startswith(f"refused: cannot keep the job from {harms} (a new {namespace} ")
    assert f"sysctl user.max_{namespace}_namespaces=" in done.stderr
    assert "--allow-side-effects" in done.stderr
    assert not list(me.work.iterdir())


def test_once_that_is_accepted_it_uses_what_there_is(me, listener):
    job = f"touch file; {shlex.join([me.python, '-c', CONNECT, str(listener)])}"

    printed = me.without_trace(job, accepts=True, within=lacking("net"))

    assert printed == ["missing:", "network", "reached"]


def test_the_command_refuses_and_then_reports_what_was_not_isolated(me):
    start, job = [*lacking("user"), *COMMSAN, "dry-run"], ["--", "touch", "checkpoint"]

    refused = execute([*start, *job], me.work)
    assert (refused.status, list(me.work.iterdir())) == (2, [])
    assert "--allow-side-effects" in refused.stderr

    execute([*start, "--allow-side-effects", *job], me.work)
    assert (me.work / "checkpoint").exists()
    for report in (
        commsan.load_report(me.work / "commsan-out/report.json"),
        commsan.diagnose([me.work / "commsan-out"]),
    ):
        assert any("was not isolated" in gap.summary for gap in report.gaps)


def test_the_command_isolates_its_job(me):
    job = execute([*COMMSAN, "dry-run", "--", "sh", "-c", "echo 1 >file; cat file"], me.work)

    assert job.stdout.startswith("1\n")
    assert [each.name for each in me.work.iterdir()] == ["commsan-out"]
    assert not list(me.work.glob("commsan-out/.commsan-*"))
    assert "isolated" not in (me.work / "commsan-out/report.json").read_text()


def test_any_mount_point_is_read_back_from_the_table():
    choose = random.Random(0)
    for _ in range(300):
        point = b"/" + bytes(choose.choices(b" \t\n\r\\-,:0134a\xff", k=choose.randint(1, 9)))
        escaped = b"".join(b"\\%03o" % c if c in b" \t\n\\" else bytes([c]) for c in point)
        tags = b"shared:1 " * choose.randint(0, 2)
        table = MountTable(b"2 1 0:3 / " + escaped + b" rw " + tags + b"- nfs - rw\n")

        assert list(table.next_below("/")) == [os.fsdecode(point)]
        assert table.kind_at(os.fsdecode(point) + "/file") == "nfs"
