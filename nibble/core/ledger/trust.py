"""Makes every decision about whether to trust a ledger. Nothing here touches a file.

1. The checkpoint is signed by the key in the first entry, and its origin is that entry's run.
2. Its root is that of exactly the first `size` entries, each in canonical form and at its own index.
3. Entries come in a valid order, no id is used twice, and a seal's totals are the sum of the batches.
4. A data file has the digest that it is named by, before it is parsed.
5. A batch's rows are what its entry declares, and obey the outcome rules.
6. Text matches the commitments in the facts, before any of it is shown.
7. Only text is ever withheld, and only by a disclosure that the same key signed for this root.
8. A sealed ledger holds no other file, but for the timestamps that timestamp_list.py accepts.
9. A compaction holds exactly the records that the entries which it replaces were signed for.

No file is trusted on the strength of an earlier read: whoever reads one again checks its digest again.
A broken rule raises DamageError, which names the file. Rules 5 and 6 work on arrays, in rows.py. Rule 9 is in
bundles.py: it matters only to someone who holds an earlier checkpoint, and is checked then, or in a deep inspection.
"""

import bisect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple

from nibble.core.ledger import chain, layout, merkle
from nibble.core.ledger.chain import Link
from nibble.core.ledger.layout import CHECKPOINT, DISCLOSURE, DamageError, entry_file
from nibble.core.ledger.manifests import (
    Batch,
    Compacted,
    Counts,
    Disclosure,
    Entry,
    MergedBatch,
    Records,
    Resumed,
    Seal,
    SessionStart,
    SmallBatch,
    Start,
    parse_disclosure,
    parse_entry,
)
from nibble.core.ledger.notes import Checkpoint, Note, PublicKey


def origin(run: str) -> str:
    """Returns the line that is signed with each Merkle root, to tie that root to the run whose id is `run`."""
    return f"nibble/{run}"


def disclosure_text(run: str, disclosure: bytes) -> str:
    """Returns the text to sign for `disclosure`, the JSON list of files that a published copy of `run` leaves out.

    The text has two lines, so that its signature cannot pass for that of a Merkle root, whose text has three.
    """
    return f"nibble-disclosure/{run}\n{sha256(disclosure).hexdigest()}\n"


@dataclass
class LedgerSession:
    """The part of a run from one start or resume up to the next resume."""

    start: SessionStart
    floor: int  # every record id of this session is at least this, and every id of an earlier session is lower
    last_ids: dict[int, int] = field(default_factory=dict)  # by rank
    first_step: int | None = None

    def admits(self, batch: Batch) -> bool:
        """Returns whether `batch` may be appended next: its ranks are the run's, and its record ids are new.

        The ids must be above all that their rank has used, and above all from before the run was last resumed.
        """
        return len({ids.rank for ids in batch.id_ranges}) == len(batch.id_ranges) and all(
            ids.rank < self.start.world_size
            and self.last_ids.get(ids.rank, self.floor - 1) < ids.first_id <= ids.last_id
            for ids in batch.id_ranges
        )


class _Before(NamedTuple):
    """What a history was before it took in a small batch, so that a compaction can take that batch out again."""

    totals: Counts
    next_id: int
    first_step: int | None
    last_id: int  # of the batch's rank


Bundle = Callable[[Compacted], list[bytes]]  # returns the checked manifests of the entries that a compaction replaced


class History:
    """A ledger's verified entries in order, with their Merkle tree. Discard it once it has raised DamageError.

    `entries` leaves out those that a compaction has replaced, so an entry's place in it need not be its index.
    """

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.leaves: list[bytes] = []  # of `entries`
        self.tree = merkle.Tree()
        self.sessions: list[LedgerSession] = []
        self.totals = Counts.total([])
        self.next_id = 0
        self._tail: list[tuple[merkle.Tree, _Before]] = []  # for each small batch at the end of `entries`

    @property
    def start(self) -> Start:
        assert isinstance(self.entries[0], Start)
        return self.entries[0]

    @property
    def key(self) -> PublicKey:
        return PublicKey.parse(self.start.key)

    @property
    def seal(self) -> Seal | None:
        return self.entries[-1] if isinstance(self.entries[-1], Seal) else None

    @property
    def status(self) -> str:
        """The status that the run was sealed with, or "open". Nothing may follow the status "finished"."""
        return self.seal.status if self.seal else "open"

    def place_of(self, index: int) -> int:
        """Returns the place in `entries` of the entry `index`, or of the compaction that has replaced it."""
        return bisect.bisect_left(self.entries, index, key=lambda entry: entry.index)

    def session_of(self, id: int) -> int:
        """Returns the place in `sessions` of the start or resume during which the record `id` was logged."""
        return max(0, bisect.bisect(self.sessions, id, key=lambda session: session.floor) - 1)

    def advance(self, signed: bytes, manifest: Callable[[int], bytes], bundle: Bundle) -> None:
        """Appends the new entries covered by `signed`, the bytes of a ledger's signed size and Merkle root.

        `manifest` returns the bytes of the entry at an index, and is called at most once for each index. If it or
        `bundle` raises, nothing has changed. Raises DamageError if the signature, the root or the order of the entries
        is wrong.
        """
        # The first entry is read once, so that the key comes from the same bytes that are hashed.
        first = b"" if self.entries else manifest(0)
        start = self.entries[0] if self.entries else parse_entry(entry_file(0), first)
        if not isinstance(start, Start):
            raise DamageError(entry_file(0), f"holds entry {start.index}, not the start of a run")
        head = open_checkpoint(signed, start)
        if head.size < max(self.tree.size, 1):
            raise DamageError(CHECKPOINT, f"was rolled back to {head.size} entries")
        links = chain.read_back(lambda index: manifest(index) if index else first, start.run, self.tree.size, head.size)
        replaced = self._replaced_by(links[0].entry) if links else 0
        kept = len(self.entries) - replaced
        if chain.extended(self._tail[-replaced][0] if replaced else self.tree, links).root != head.root:
            raise chain.find_changed([*map(Link, self.entries[:kept], self.leaves), *links], head.root)
        if replaced and isinstance(compacted := links[0].entry, Compacted):
            seen = self.leaves[kept:]
            if compacted.index > self.tree.size:  # it also replaces entries that were never seen here
                seen += map(merkle.leaf_hash, bundle(compacted)[replaced:])
            if [node.hex() for node in merkle.subtrees(compacted.first, seen)] != compacted.subtrees:
                raise DamageError(entry_file(compacted.index), "replaces other entries than were read before")
        for link in links:
            self.append(*link)

    def append(self, entry: Entry, leaf: bytes) -> None:
        """Adds one entry with its Merkle `leaf` hash. Raises DamageError if the entry may not follow the last one.

        The writer calls this too, so it cannot sign what a verifier would refuse.
        """
        name = entry_file(entry.index)
        if isinstance(entry, Start) != (not self.entries):
            raise DamageError(name, "starts a run that has already started")
        for _ in range(self._replaced_by(entry)):
            self._take_back()
        if entry.follows != (self.leaves[-1].hex() if self.leaves else None):
            raise DamageError(name, "does not follow from the entry before it")
        if self.entries and self.seal and (self.seal.status == "finished" or not isinstance(entry, Resumed)):
            raise DamageError(name, f"follows the seal of a {self.seal.status} run")
        if isinstance(entry, Records) and isinstance(entry.batch, SmallBatch):
            session = self.sessions[-1]
            last_id = session.last_ids.get(entry.batch.rank, session.floor - 1)
            self._tail.append((self.tree, _Before(self.totals, self.next_id, session.first_step, last_id)))
        else:
            self._tail = []
        if isinstance(entry, SessionStart):
            self.sessions.append(LedgerSession(entry, self.next_id))
        else:
            self._count(name, entry.batch)
        if isinstance(entry, Seal) and entry.totals != self.totals:
            raise DamageError(name, "has totals that differ from the count of the run's records")
        self.entries.append(entry)
        self.leaves.append(leaf)
        self.tree = chain.extended(self.tree, [Link(entry, leaf)])

    def _replaced_by(self, entry: Entry) -> int:
        """Returns how many of `entries` the next entry replaces. Raises DamageError if one may not be replaced."""
        count = self.tree.size - entry.first_index
        if count > len(self._tail):
            raise DamageError(entry_file(entry.index), "replaces an entry that is no small batch of records")
        return count

    def _take_back(self) -> None:
        entry, session, _ = self.entries.pop(), self.sessions[-1], self.leaves.pop()
        assert isinstance(entry, Records)
        self.tree, before = self._tail.pop()
        self.totals, self.next_id, session.first_step, session.last_ids[entry.batch.rank] = before

    def _count(self, name: str, batch: Batch) -> None:
        session = self.sessions[-1]
        if isinstance(batch, SmallBatch | MergedBatch) and self.start.format < 2:
            raise DamageError(name, "has a sort of batch that format 1 lacks")
        if not session.admits(batch):
            raise DamageError(name, "has a rank or ids that are out of range or used already")
        if sum(map(len, batch.fields.values())) > layout.MAX_FIELDS:
            raise DamageError(name, f"declares more fields than the limit of {layout.MAX_FIELDS:,}")
        for ids in batch.id_ranges:
            session.last_ids[ids.rank] = ids.last_id
            self.next_id = max(self.next_id, ids.last_id + 1)
        steps = [step for step in (session.first_step, batch.first_step) if step is not None]
        session.first_step = min(steps, default=None)
        self.totals = Counts.total([self.totals, batch.counts])

    def starts_with(self, size: int, root: bytes, bundle: Bundle) -> bool:
        """Returns whether this history's first `size` entries have the given Merkle root.

        If a later compaction has replaced some of them, `bundle` is called for it, and must check rule 9.
        """
        if size >= self.tree.size:
            return size == self.tree.size and self.tree.root == root
        place = self.place_of(size)
        tree, following = (
            chain.extended(merkle.Tree(), map(Link, self.entries[:place], self.leaves)),
            self.entries[place],
        )
        if tree.size < size and isinstance(following, Compacted):
            tree = tree.extended(map(merkle.leaf_hash, bundle(following)[: size - tree.size]))
        return tree.root == root

    def withholdable(self) -> set[str]:
        """Returns the files that a published copy may leave out: text and source code, but never settings."""
        text = {entry.batch.text_file for entry in self.entries if not isinstance(entry, SessionStart)}
        env = {session.start.env.file for session in self.sessions}
        config = {session.start.config.file for session in self.sessions}
        return {name for name in text | env if name} - config


def open_checkpoint(signed: bytes, start: Start, name: str = CHECKPOINT) -> Checkpoint:
    """Verifies and returns a ledger's signed size and Merkle root, given the bytes `signed` of the file `name`.

    Raises DamageError unless it was signed for the run whose first entry is `start`, by the key in that entry.
    """
    try:
        note = Note.parse(signed)
        head = Checkpoint.parse(note.text)
    except ValueError as error:
        raise DamageError(name, f"is not a signed checkpoint: {error}") from None
    key = PublicKey.parse(start.key)
    if note.names(key) and not note.signed_by(key):
        raise DamageError(name, "has a signature that does not match its text")
    if head.origin != origin(start.run):
        raise DamageError(name, f"belongs to another run than {entry_file(0)} does")
    if not note.signed_by(key):
        raise DamageError(name, f"is signed by another key than the one in {entry_file(0)}")
    return head


def check_signer(history: History, key: PublicKey) -> None:
    if history.key != key:
        raise DamageError(CHECKPOINT, f"is signed by {history.key}, not by the expected key {key}")


def check_extends(history: History, earlier: bytes, name: str, bundle: Bundle) -> None:
    """Raises DamageError unless `history` starts with the entries that were signed in `earlier`.

    `earlier` is a saved copy of the ledger's `checkpoint` file, its signed size and root. Errors call it `name`.
    """
    old = open_checkpoint(earlier, history.start, name)
    size = history.tree.size
    if old.size > size:
        raise DamageError(CHECKPOINT, f"was rolled back: it covers {size} entries and {name} {old.size}")
    if not old.size or not history.starts_with(old.size, old.root, bundle):
        raise DamageError(CHECKPOINT, f"does not extend {name}: the key's holder has rewritten history")


def check_digest(name: str, data: bytes) -> None:
    """Raises DamageError unless `data` has the SHA-256 that is part of its file's `name`."""
    if sha256(data).hexdigest() != layout.digest_in(name):
        raise DamageError(name, "was changed: its SHA-256 is not the one that was signed")


def open_disclosure(history: History, data: bytes, signed: bytes) -> Disclosure:
    """Verifies and returns a published copy's list of withheld files, from its JSON `data` and its signature `signed`.

    Raises DamageError unless the run's key signed the list for exactly this `history`, and it withholds only text or
    source code.
    """
    try:
        note = Note.parse(signed)
    except ValueError as error:
        raise DamageError(layout.DISCLOSURE_SIGNATURE, f"is not a signed note: {error}") from None
    if not note.signed_by(history.key):
        raise DamageError(layout.DISCLOSURE_SIGNATURE, "is not a valid signature by the run's key")
    if note.text != disclosure_text(history.start.run, data):
        raise DamageError(DISCLOSURE, f"is not what {layout.DISCLOSURE_SIGNATURE} signs for this run")
    disclosure = parse_disclosure(data)
    this = (history.start.run, history.tree.size, history.tree.root.hex())
    if (disclosure.run, disclosure.size, disclosure.root) != this:
        raise DamageError(DISCLOSURE, f"was made for another {CHECKPOINT}")
    if "challenge" in disclosure.model_fields_set and history.start.format < 2:
        raise DamageError(DISCLOSURE, "has a challenge, which format 1 lacks")
    withheld = set(disclosure.withheld)
    if not withheld <= history.withholdable():
        raise DamageError(DISCLOSURE, "withholds a file that is not text of this run")
    if not {layout.text_file(digest) for digest in disclosure.excerpts} <= withheld:
        raise DamageError(DISCLOSURE, "has an excerpt of a file that it does not withhold")
    return disclosure


def is_resuming(history: History, following: bytes) -> bool:
    """Returns whether the entry `following` validly resumes the run in `history`, which must not have finished.

    `following` is the bytes of the first entry that is not signed yet, as a resume in progress leaves it.
    """
    try:
        entry = parse_entry("", following)
    except DamageError:
        return False
    return history.status != "finished" and isinstance(entry, Resumed) and entry.previous == history.leaves[-1].hex()


def unlisted(present: Collection[str], listed: Collection[str], *, sealed: bool) -> list[str]:
    """Returns the file names in `present` that are not in `listed`, sorted.

    If there are any and the run has ended (`sealed`), it raises DamageError instead.
    """
    others = sorted(name for name in present if name not in listed)
    if sealed and others:
        more = f" (nor are {len(others) - 1:,} more: {', '.join(others[1:4])})" if others[1:] else ""
        raise DamageError(others[0], f"was added: it is not listed in this sealed ledger{more}")
    return others
