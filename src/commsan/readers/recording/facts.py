"""What a recording's events say about the rank itself: who it is, its settings and how it ended."""

import msgspec
from msgspec import Struct, field
from msgspec.structs import asdict, replace

from commsan.model.finding import Gap
from commsan.model.frames import Frame
from commsan.model.recording import (
    Caught,
    Hold,
    IgnoredTimeout,
    MadeUpRead,
    RankSummary,
    RecordedException,
    world_name,
)
from commsan.readers.recording.slots import Decoder, Event

_MAKINGS_KEPT = 64


class WorldEvent(Struct, frozen=True):
    """Which rank of which world this is. The fields are those of RankSummary."""

    rank: int = -1
    size: int = 0
    address: str = ""
    nth: int = 0

    @property
    def name(self) -> str:
        return world_name(self.address, self.nth)


class ProcessEvent(Struct, frozen=True):
    """The process, its host, and what its launcher has told it."""

    pid: int = 0
    host: str = ""
    node_name: str = ""  # of the Kubernetes node, where `host` names a pod
    in_pod: bool = False
    restart: int = 0
    max_restarts: int = 0
    local_size: int = 0


class _SettingsEvent(Struct, frozen=True):
    """The fields are those of RankSummary."""

    variables: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    arguments: tuple[str, ...] = ()
    wants_torchcomms: bool = False


class _HeldEvent(Struct, frozen=True):
    device: Hold | None = None
    after: int = 0


class _MakingEvent(Struct, frozen=True):
    """When a library made an NCCL communicator, by the monotonic clock."""

    traffic: str
    name: str
    began_ns: int
    ended_ns: int


class RankFacts:
    """Collects the fields of a rank's summary that do not come from its operations."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self.world, self.process, self._settings = WorldEvent(), ProcessEvent(), _SettingsEvent()
        self.has_rank = self.has_settings = False
        self.has_left = self.has_exited = self.is_superseded = self.is_leaving = False
        self.failure: RecordedException | None = None
        self.broken = self._recorder = self._recorder_reason = ""
        self.uncounted: dict[str, int] = {}
        self._exit_code: int | None = None
        self._exit_frames: tuple[Frame, ...] = ()
        self._ignored_timeouts: list[IgnoredTimeout] = []
        self._world_timeout_s: float | None = None
        self._unseen: dict[str, bool] = {}  # whether each library is only known to be loaded
        self.communicators_made: dict[_MakingEvent, None] = {}
        self._gaps: dict[Gap, None] = {}
        self._made_up: dict[MadeUpRead, None] = {}
        self._caught: dict[tuple[Frame, ...], Caught] = {}
        self._held = _HeldEvent()

    def take(self, event: Event, position: int) -> None:
        """`position` is the slot of the rank's last issue or completion."""
        match event["event"]:
            case "world":
                self.world, self.has_rank = msgspec.convert(event, WorldEvent), True
            case "process":
                self.process = msgspec.convert(event, ProcessEvent)
            case "settings":
                self._settings, self.has_settings = msgspec.convert(event, _SettingsEvent), True
            case "world_timeout":
                self._world_timeout_s = event["seconds"]
            case "timeout_ignored":
                fields = {key: event[key] for key in ("group", "backend", "seconds")}
                frames = self._decoder.frames(event["stack"])
                self._ignored_timeouts.append(IgnoredTimeout(frames=frames, **fields))
            case "unseen":
                self._unseen[event["traffic"]] = bool(event.get("only_loaded"))
            case "communicator_made":
                self._unseen[event["traffic"]] = False  # unless the plugin turns out to see it
                self.communicators_made[msgspec.convert(event, _MakingEvent)] = None
                if len(self.communicators_made) > _MAKINGS_KEPT:
                    del self.communicators_made[next(iter(self.communicators_made))]
            case "uncounted":
                self.uncounted.setdefault(event["group"], position)
            case "gap":
                self._gaps[Gap(summary=event["summary"], remedy=event["remedy"])] = None
            case "made_up":
                frames = self._decoder.frames(event["stack"])
                self._made_up[MadeUpRead(frames=frames, raised=bool(event["raised"]))] = None
            case "caught":
                error = self._decoder.exception(event["error"])
                self._caught[error.frames] = Caught(error=error, position=position)
            case "left":
                self.has_left, self.is_leaving = True, event.get("is_waiting", False)
                self._exit_frames = self._decoder.frames(event["stack"])
            case "destroyed":
                self.is_leaving = False
            case "exiting":
                self._exit_code = int(event["code"])  # sys.exit() also takes a bool
                if not self.has_left:
                    self._exit_frames = self._decoder.frames(event["stack"])
                self.failure = self.failure or self._decoder.failure_of(event)
            case "raised":
                self.failure = self.failure or self._decoder.failure_of(event)
            case "exited":
                self.has_exited = True
            case "superseded":
                self.is_superseded = True
            case "recorder":
                self._recorder, self._recorder_reason = str(event["kind"]), str(event["reason"])
            case "held":
                self._held = msgspec.convert(event, _HeldEvent)
            case "broken":
                self.broken = event["reason"]

    def identity(self, recording: str) -> RankSummary:
        """Return a summary that only says which rank this is."""
        return RankSummary(recording=recording, **asdict(self.world))

    def summary(self, recording: str) -> RankSummary:
        process = self.process
        return replace(
            self.identity(recording),
            host=process.node_name or process.host,
            pod=process.host if process.in_pod else "",
            pid=process.pid,
            restart=process.restart,
            max_restarts=process.max_restarts,
            ignored_timeouts=tuple(self._ignored_timeouts),
            world_timeout_s=self._world_timeout_s,
            has_left=self.has_left,
            is_leaving=self.is_leaving,
            exit_code=self._exit_code,
            exit_frames=self._exit_frames,
            failure=self.failure,
            unseen=tuple(self._unseen),
            only_loaded=tuple(name for name, only in self._unseen.items() if only),
            uncounted=dict(self.uncounted),
            gaps=tuple(self._gaps),
            made_up=tuple(self._made_up),
            caught=tuple(self._caught.values()),
            broken=self.broken,
            recorder=self._recorder,
            recorder_reason=self._recorder_reason,
            held=self._held.device,
            held_after=self._held.after,
            **asdict(self._settings),
        )
