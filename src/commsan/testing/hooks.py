"""Has each test's child processes recorded, and fails the test by what the daemon says."""

import contextlib
import os
import signal
import threading
import traceback
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from commsan.model.errors import InputError
from commsan.readers.config import load_config
from commsan.recorder import options
from commsan.recorder.delegation import prepare_plugin
from commsan.recorder.nccl import setup
from commsan.simulation import options as simulation
from commsan.testing.client import INTERRUPT, DaemonClient, Settings
from commsan.testing.in_process import record_forked_child

_SECTION = "commsan"

_Wrapper = Generator[None, Any, Any]


class Sanitizer:
    """The pytest plugin that `--commsan` registers."""

    def __init__(self, config: pytest.Config) -> None:
        self._is_dry_run = config.getoption("commsan_dry_run")
        try:
            self._suppressions = load_config(None).suppressions
            self._recorder = options.choose_recorder(config.getoption("commsan_recorder"))
            mode = "off" if self._is_dry_run else config.getoption("commsan_nccl_plugin")
            self._nccl = setup.PluginSetup(setup.choose_mode(mode))
        except InputError as error:
            raise pytest.UsageError(f"commsan: {error}") from None
        self._config = config
        self._client: DaemonClient | None = None
        self._recording_in: int | None = None  # this process, while its children are recorded
        self._is_in_phase = False
        self._checked: set[str] = set()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> _Wrapper:
        """Only here are the variables set, so that xdist's workers do not pass for ranks."""
        if item.get_closest_marker("no_commsan"):
            return (yield)
        if self._is_dry_run:
            named = simulation.Options.read()._replace(test=item.nodeid[-200:])
            os.environ[simulation.VARIABLE] = named.encode()
        with self._recording(self._client or self._start()):
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> _Wrapper:
        return (yield from self._phase(item, "setup"))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> _Wrapper:
        return (yield from self._phase(item, "call"))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> _Wrapper:
        return (yield from self._phase(item, "teardown", is_last=nextitem is None))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if any(title.startswith(f"Captured {_SECTION} ") for title, _ in report.sections):
            self._checked.add(report.nodeid)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        count = len(self._checked)
        tests = f"{count} test{'s' * (count != 1)}"
        simulated = ", on simulated GPUs" * self._is_dry_run
        terminalreporter.write_line(f"commsan: checked the ranks of {tests}{simulated}")
        if self._nccl.notice:
            terminalreporter.write_line(f"commsan: {self._nccl.notice}")

    def pytest_unconfigure(self) -> None:
        if self._client:
            self._client.close()

    def _start(self) -> DaemonClient:
        self._nccl = prepare_plugin(self._nccl.mode)
        settings = Settings(
            out=str(self._config.invocation_params.dir / options.DEFAULT_OUT),
            stall_limit_s=self._config.getoption("commsan_stall_limit"),
            suppressions=self._suppressions,
            recorder=self._recorder,
            nccl=self._nccl,
            is_dry_run=self._is_dry_run,
        )
        if threading.current_thread() is threading.main_thread():
            signal.signal(INTERRUPT, self._interrupt)
            settings.may_interrupt = True
        self._client = DaemonClient(settings)
        os.register_at_fork(after_in_child=self._record_forked_child)
        return self._client

    @contextlib.contextmanager
    def _recording(self, client: DaemonClient) -> Iterator[None]:
        chosen = options.Options(
            client.spool,
            strict=self._config.getoption("commsan_strict"),
            check_training=self._config.getoption("commsan_check_training"),
            recorder=self._recorder,
            nccl_plugin=self._nccl.path,
        )
        before = os.environ.get(options.VARIABLE)
        os.environ[options.VARIABLE] = chosen.encode()
        _set_path([str(options.BOOT_FOLDER), *_path()])
        self._nccl.export(os.environ, client.spool)
        self._recording_in = os.getpid()
        try:
            yield
        finally:
            self._recording_in = None
            setup.withdraw(os.environ)
            os.environ.pop(options.VARIABLE, None)
            if before is not None:
                os.environ[options.VARIABLE] = before
            # A fixture of wider scope may have added to it meanwhile.
            _set_path([entry for entry in _path() if entry != str(options.BOOT_FOLDER)])

    def _record_forked_child(self) -> None:
        """It does not start Python anew, and so never meets our sitecustomize."""
        if self._recording_in == os.getppid() and options.VARIABLE in os.environ:
            if self._client:
                self._nccl.load_here(self._client.spool)
            record_forked_child()

    def _interrupt(self, number: int, frame: object) -> None:
        if self._is_in_phase:
            pytest.fail("the test went on waiting for ranks that commsan had ended")

    def _phase(self, item: pytest.Item, when: str, is_last: bool = False) -> _Wrapper:
        self._is_in_phase = True
        try:
            result = yield
        except (KeyboardInterrupt, pytest.exit.Exception):
            raise
        except BaseException as own:
            self._is_in_phase = False
            self._check(item, when, is_last, own)
            raise
        finally:
            self._is_in_phase = False
        self._check(item, when, is_last, None)
        return result

    def _check(
        self, item: pytest.Item, when: str, is_last: bool, own: BaseException | None
    ) -> None:
        answer = self._client.ask(item.nodeid, is_last) if self._client else None
        if answer is None:
            return
        # unittest reports its own failure in place of ours.
        is_hidden = bool(getattr(item, "_excinfo", None))
        if not answer.has_error or is_hidden:
            item.add_report_section(when, _SECTION, answer.text)
            return
        told = "".join(traceback.format_exception(own, limit=-4)) if own else ""
        told = told and f"The test also raised:\n{told}"
        item.add_report_section(when, _SECTION, told or "The test itself raised nothing.")
        raise pytest.fail.Exception(answer.text, pytrace=False) from None


def _path() -> list[str]:
    value = os.environ.get("PYTHONPATH")
    return value.split(os.pathsep) if value else []


def _set_path(entries: list[str]) -> None:
    os.environ.pop("PYTHONPATH", None)
    if entries:
        os.environ["PYTHONPATH"] = os.pathsep.join(entries)
