"""Say how a job that is being recorded stands."""

import time
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from commsan.analysis.recordings.status import has_ended, status_of
from commsan.analysis.verdict.action import with_action
from commsan.api.paths import StrPath
from commsan.knowledge.masking import without_secrets
from commsan.model.collector import without_collector
from commsan.model.errors import InputError
from commsan.model.news import RunNews
from commsan.model.progress import Progress
from commsan.model.report import Report
from commsan.readers.inputs.files import shown_name
from commsan.readers.recording.live import LiveFolder, NoRun
from commsan.readers.recording.reader import Recorded
from commsan.recorder.options import DEFAULT_OUT


def status(path: StrPath = DEFAULT_OUT) -> Report:
    """Report on the newest run in an `out` folder, or on the run whose own folder this is.

    `report.progress.phase` says whether the job runs, stalls or has ended. This only reads, and
    takes 5 s longer where a node seems to have stopped writing. Raises `InputError` where the
    folder is missing or holds no readable run.
    """
    return _report(LiveFolder(Path(path)))


def follow(path: StrPath, interval_s: float) -> Iterator[Report]:
    """Yield a report every so often, from before the job begins until it has ended."""
    folder = LiveFolder(Path(path))
    while True:
        try:
            report = _report(folder)
        except NoRun as why:
            progress = Progress(
                phase="absent", detail=str(why), folder=shown_name(str(folder.path))
            )
            report = Report(command="status", progress=progress)
        yield report
        if has_ended(report):
            return
        time.sleep(interval_s)


def status_if_changing(recorded: Recorded, within_s: float) -> Report | None:
    """Return how a run stands if it has gone on since it was read, which takes seconds to rule out.

    A run that last wrote longer than `within_s` ago is not watched.
    """
    finished = {node.node for node in recorded.nodes if node.is_finished}
    if recorded.folder is None or len(finished) == len(recorded.nodes):
        return None
    folder = LiveFolder(Path(recorded.folder), trusts_times=False)
    try:
        news = folder.news(within_s)
    except InputError:  # it lies in an archive
        return None
    has_changed = news.is_live or any(n.is_finished and n.node not in finished for n in news.nodes)
    return _report(folder, news) if has_changed else None


@without_collector()
def _report(folder: LiveFolder, news: RunNews | None = None) -> Report:
    news = news or folder.news()
    report = status_of(news)
    if has_ended(report) and not (news.is_concluded and news.report):
        report = _concluded(report, news, folder)
    return without_secrets(with_action(replace(report, command="status")))


def _concluded(report: Report, news: RunNews, folder: LiveFolder) -> Report:
    """The leader is still writing its last report, or never did."""
    from commsan.supervisor.final_report import final_report  # seldom needed, and slow to load

    final = final_report(Recorded(news.nodes, [*filter(None, [news.message])], folder.files))
    gaps = (*news.gaps, *final.gaps)
    return replace(final, gaps=gaps, progress=report.progress, job_status=report.job_status)
