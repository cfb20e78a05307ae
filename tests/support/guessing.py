"""Programs that read made-up values: in a dry run, or here with plain objects for tensors."""

import re
import sys
import textwrap
import traceback
from unittest.mock import MagicMock

from jobs import COMMSAN, ROOT, execute, marked_lines
from ports import free_port

from commsan.analysis.shortfalls.spread import Spread
from commsan.model.frames import Frame
from commsan.model.python_source import as_of
from commsan.model.recording import MadeUpRead, RecordedException
from commsan.readers.python_source import read_python

PROGRAM = ROOT / "tests" / "dry_run" / "gaps" / "program.py"


def dry_run(name, folder, spawns=False, program=PROGRAM):
    ranks = ["--gpus-per-node" if spawns else "--ranks", "2"]
    job = [sys.executable, str(program), name, str(free_port())]
    options = ["--out", "out", "--allow-side-effects", *ranks]
    return execute([*COMMSAN, "dry-run", *options, "--", *job], folder)


def line_of(mark):
    (line,) = marked_lines(PROGRAM, mark)
    return line


class Guessed:
    """A program that has run: `made` is a made-up tensor to it, and `dist` does nothing."""

    def __init__(self, folder, text, value=1.0, **names):
        self.path = folder / f"train{len(list(folder.iterdir()))}.py"
        self.lines = textwrap.dedent(text).strip("\n").split("\n")
        self.path.write_text("\n".join(self.lines) + "\n")
        self.reads, self.failure = {}, None
        names = {"made": _Tensor(self._note, value), "dist": MagicMock(), "rank": 0, **names}
        try:
            exec(compile(self.path.read_text(), str(self.path), "exec"), names)
        except (Exception, SystemExit) as error:
            self.failure = self._recorded(error)
        self.spread = Spread(self.reads, as_of(read_python, None))

    def marked(self, mark):
        return {n for n, line in enumerate(self.lines, 1) if re.search(rf"# {mark}\b", line)}

    def frame(self, mark, function="<module>"):
        (line,) = self.marked(mark)
        return Frame(str(self.path), line, function, self.lines[line - 1].strip())

    def _note(self):
        self.reads[MadeUpRead(frames=self._frames(traceback.walk_stack(sys._getframe())))] = None

    def _frames(self, walked):
        own = ((f.f_code, line) for f, line in walked if f.f_code.co_filename == str(self.path))
        return tuple(
            Frame(str(self.path), line, code.co_name, self.lines[line - 1].strip())
            for code, line in own
        )

    def _recorded(self, error):
        earlier = error.__cause__ or error.__context__
        before = earlier and self._recorded(earlier)
        return RecordedException(
            type=type(error).__name__,
            message=str(error),
            frames=self._frames(traceback.walk_tb(error.__traceback__))[::-1],
            from_peers=False,
            earlier=(before, *before.earlier) if before else (),
        )


class _Tensor:
    def __init__(self, note, value):
        self._note, self._value = note, value

    def item(self):
        self._note()
        return self._value

    def tolist(self):
        return [self.item()] * 2

    def __bool__(self):
        return bool(self.item())

    def __float__(self):
        return float(self.item())

    def __index__(self):
        return int(self.item())

    def __gt__(self, other):
        return _Tensor(self._note, self._value > other)
