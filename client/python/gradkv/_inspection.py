"""A store's calls that look into jobs and keys, or administer them."""

from gradkv import _ops, info
from gradkv._ops import Key
from gradkv._session import _Session
from gradkv.errors import InvalidError


class _Inspection(_Session):
    def keys(self, glob: str | None = None) -> list[str]:
        """The names of the job's keys that match a shell pattern, sorted."""
        return [fields[0] for fields in self._connection.keys(glob)]

    def stats(self, glob: str | None = None) -> list[info.KeyInfo]:
        """Describes the job's keys that match a shell pattern, sorted by name."""
        return [info._key(fields) for fields in self._connection.keys(glob)]

    def stat(self, key: Key, *, summarize: bool = False) -> info.KeyInfo:
        """Describes a key. With `summarize`, the servers also read its values."""
        return info._key(self._connection.stat(_ops.name(key), summarize)[0])

    def set_counts(self, key: Key, *, version: int, steps: int) -> None:
        """Gives a key the counts that it had elsewhere.

        An observer does so between runs. A rank does so between its rounds of the key, and keeps
        the version as it is.
        """
        if not all(0 <= count < 2**64 for count in (version, steps)):
            raise InvalidError(f"version={version}, steps={steps}: counts are from 0 to 2**64 - 1")
        self._connection.set_counts(_ops.name(key), version, steps)

    def jobs(self) -> list[info.JobInfo]:
        """The servers' jobs that this credential may see, with who waits for whom."""
        return [info._job(fields) for fields in self._connection.jobs()]

    def drop(self) -> None:
        """For an observer: deletes its job, unless that has a live run."""
        self._connection.drop()

    def evict(self, rank: int, why: str = "evicted by an observer") -> None:
        """For an observer: treats a rank as lost."""
        self._connection.evict(rank, why)

    def abort_run(self, why: str = "aborted by an observer") -> None:
        """For an observer: fails the job's live run."""
        self._connection.abort_run(why)
