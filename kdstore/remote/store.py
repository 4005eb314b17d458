"""An index that lives at a URL."""

from kdstore.errors import StaleIndexError
from kdstore.remote.address import Address
from kdstore.remote.commit import Commit
from kdstore.remote.mirror import Mirror
from kdstore.remote.transport import Transport
from kdstore.store import manifest
from kdstore.store.groups import Snapshot
from kdstore.store.stores import MemoryStore


class RemoteStore(MemoryStore):
    """Like memory, it has no folder, lock or permissions of its own. Its index is never open for writing."""

    def __init__(self, address: Address, timeout: float) -> None:
        self.path, self._address, self._transport = address.name, address, Transport(address, timeout)

    def newest(self, known: Snapshot | None = None) -> Snapshot:
        name = self._address.name
        commit = Commit(self._transport, name)
        state, entries = manifest.decode(commit.manifest, name)
        if known and state.uuid != known.state.uuid:
            raise StaleIndexError(f"{name} now holds another index; open it again")
        if known and (known.state, known.superblock) == (state, commit.trailer.superblock):
            return known
        mirror = Mirror(commit, name, self._address.caching)
        groups = {group: mirror.group(group, entry) for group, entry in entries.items()}
        return Snapshot(state, groups, commit.end, None, commit.trailer.superblock)
