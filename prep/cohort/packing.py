"""Assigns cases to folds, and packs them into shards whose names hash all that enters them.

A patient's scans, and copies of one scan, stay in one fold.
"""

import hashlib
import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice

import msgspec

from prep.cohort.cache import SurveyedCase
from prep.cohort.patients import patient_groups
from prep.cohort.split import shuffled
from prep.core.findings import Finding, UsageError, counted, first_few
from prep.core.grid import Shape
from prep.core.limits import record_bytes
from prep.core.manifest import NO_MASK, SHARD_FOLDER, Shard
from prep.core.plan import Plan
from prep.sources.case import TEST
from prep.sources.dataset_json import TRAIN_ONLY, Splits

# Part of every shard's name. Raise it when the same scans and plan would give other records, as
# after a new format or a corrected rule for cropping or resampling: a rerun then rebuilds them.
RECIPE_VERSION = 1
# Small enough to spread a small cohort over workers, and to lose little work to a crash.
_SHARD_BYTES = 128 << 20
_SHARD_CASES = 32
# A case takes so many fingerprints from its patient's scans, which bounds the manifest's size.
_GROUP_FINGERPRINTS = 16
FOLDS = 5


class Member(msgspec.Struct, frozen=True):
    """A case that will be stored, with its fold and its stored shape."""

    surveyed: SurveyedCase
    fold: int
    shape: Shape
    channels: int
    fingerprints: tuple[str, ...] = ()

    @property
    def record_bytes(self) -> int:
        return record_bytes(self.shape, self.channels)

    @property
    def id(self) -> str:
        return self.surveyed.case.id


class ShardTask(msgspec.Struct, frozen=True):
    """A shard to write. `finished` is the last manifest's entry for it, if it has one."""

    path: str
    members: tuple[Member, ...]
    finished: Shard | None

    @property
    def record_bytes(self) -> int:
        return sum(member.record_bytes for member in self.members)


def pack_shards(members: Sequence[Member], plan: Plan, earlier: Sequence[Shard]) -> list[ShardTask]:
    """Lists the shards, the largest first. Earlier ones keep their cases, and gain no new ones."""
    home = {(shard.fold, id): index for index, shard in enumerate(earlier) for id in shard.cases}
    kept: dict[int, list[Member]] = defaultdict(list)
    new: dict[int, list[Member]] = defaultdict(list)
    for member in sorted(_with_fingerprints(members), key=lambda member: member.id):
        index = home.get((member.fold, member.id))
        (new[member.fold] if index is None else kept[index]).append(member)
    groups = [*kept.values(), *(group for fold in new.values() for group in _balanced(fold))]
    finished = {shard.path: shard for shard in earlier}
    paths = {_path(group, plan): tuple(group) for group in groups}
    tasks = [ShardTask(path, group, finished.get(path)) for path, group in paths.items()]
    return sorted(
        tasks, key=lambda task: (task.finished is not None, -task.record_bytes, task.path)
    )


def assign_folds(
    cases: Sequence[SurveyedCase],
    splits: Splits | None,
    earlier: Mapping[str, int],
    earlier_count: int | None,
    strata: Mapping[str, str] | None = None,
) -> tuple[dict[str, int], int, list[Finding]]:
    """Returns the fold of each case, the number of folds, and warnings.

    A test case stays one. For the others `--splits` comes first, then the CSV's column, then the
    fold of an earlier conversion. New cases balance their `strata` first, and then the sizes.
    """
    listed = {surveyed.case.id: surveyed.case.fold for surveyed in cases}
    tests = {id for id, fold in listed.items() if fold == TEST}
    ids = [id for id in listed if id not in tests]
    declared = {id: fold for id, fold in listed.items() if fold is not None and fold != TEST}
    if splits:
        declared = splits.folds
    earlier = {id: fold for id, fold in earlier.items() if fold != TEST}
    if splits and not declared.keys() & ids:
        raise UsageError(
            f"--splits names {first_few(declared, 3)}, but the cases are {first_few(ids, 3)}. Use "
            "the cases' ids there."
        )
    standing = declared if splits else {**earlier, **declared}
    folds = {id: standing[id] for id in ids if id in standing}
    if splits:
        choices = list(range(splits.count))
    else:
        choices = sorted(set(declared.values())) or list(range(earlier_count or FOLDS))
    # A column that names one fold marks the cases to hold out, and the others must not join them.
    closed = bool(splits) or (bool(declared) and len(choices) == 1)
    groups, findings = patient_groups(cases)
    findings += [
        _test_leak(group, tests)
        for group in groups
        if 0 < len(tests.intersection(group)) < len(group)
    ]
    groups = [rest for group in groups if (rest := [id for id in group if id not in tests])]
    sizes = Counter(folds.values())
    stratum = defaultdict(str, strata or {})
    alike = Counter((stratum[id], fold) for id, fold in folds.items())
    unnamed = []
    # Large groups go first, to balance well. The hash keeps one site's ids out of one fold.
    for group in sorted(
        groups,
        key=lambda g: (not folds.keys() & g, -len(g), stratum[g[0]], shuffled(g)),
    ):
        taken = sorted({folds[id] for id in group if id in folds})
        if len(taken) > 1:
            findings.append(_fold_leak(group, taken))
        new = [id for id in group if id not in folds]
        if taken:
            fold = taken[-1]
        elif closed:
            fold = TRAIN_ONLY
            unnamed += new
        else:
            fold = min(choices, key=lambda fold: (alike[stratum[group[0]], fold], sizes[fold]))
        folds.update(dict.fromkeys(new, fold))
        sizes[fold] += len(new)
        alike.update((stratum[id], fold) for id in new)
    if unnamed:
        cause = (
            f"{'--splits' if splits else 'the fold column'} leaves out "
            f"{counted(len(unnamed), 'case')}, which every fold trains on and none scores: "
            f"{first_few(sorted(unnamed))}"
        )
        findings.append(
            Finding("not-in-splits", cause, "Add them to the file to have them scored.")
        )
    return folds | dict.fromkeys(tests, TEST), max([*choices, *folds.values()]) + 1, findings


def _with_fingerprints(members: Sequence[Member]) -> Iterator[Member]:
    """Gives each case its fingerprints and those of its patient's scans, which need no secret."""
    by_id = {member.id: member for member in members}
    groups, _ = patient_groups([member.surveyed for member in members])
    pooled = [
        dict.fromkeys(chain.from_iterable(by_id[id].surveyed.fingerprints for id in group))
        for group in groups
    ]
    holders = Counter(chain.from_iterable(pooled))
    most = min(2, max(1, len(groups) - 1))
    for group, shared in zip(groups, pooled, strict=True):
        for member in map(by_id.__getitem__, group):
            known = (*member.surveyed.fingerprints, *islice(shared, _GROUP_FINGERPRINTS))
            # A channel that many patients share, such as an atlas, tells nobody apart.
            telling = dict.fromkeys(entry for entry in known if holders[entry] <= most)
            yield msgspec.structs.replace(member, fingerprints=tuple(telling))


def _balanced(members: list[Member]) -> list[list[Member]]:
    """Splits a fold's new cases into shards of about equal size."""
    by_bytes = math.ceil(sum(member.record_bytes for member in members) / _SHARD_BYTES)
    count = min(len(members), max(by_bytes, math.ceil(len(members) / _SHARD_CASES)))
    # The largest case first, and each into the shard that is lightest so far.
    shards: list[tuple[int, int, list[Member]]] = [(0, number, []) for number in range(count)]
    for member in sorted(members, key=lambda member: -member.record_bytes):
        size, number, group = shards[0]
        heapq.heapreplace(shards, (size + member.record_bytes, number, [*group, member]))
    return [sorted(group, key=lambda member: member.id) for _, _, group in shards]


def _path(members: list[Member], plan: Plan) -> str:
    if members[0].fold == NO_MASK:  # A new label changes nothing in them.
        plan = msgspec.structs.replace(plan, labels=plan.labels[:1])
    digest = hashlib.sha256(msgspec.json.encode(RECIPE_VERSION) + plan.voxel_settings)
    for member in members:
        case, summary = member.surveyed.case, member.surveyed.summary
        assert summary is not None
        content = [case.id, member.fold, case.patient, case.covariates, summary.content_digest]
        digest.update(msgspec.json.encode(content, order="sorted"))
    names = {TRAIN_ONLY: "train", TEST: "test", NO_MASK: "unlabelled"}
    fold = names.get(members[0].fold, f"fold{members[0].fold}")
    return f"{SHARD_FOLDER}/{fold}-{digest.hexdigest()[:24]}.tfrecord.gz"


def _fold_leak(group: Sequence[str], folds: Sequence[int]) -> Finding:
    cause = (
        f"{first_few(group)} are one patient or one scan, but their folds are "
        f"{first_few(folds)}, so a model that trains on one leaves the others unscored"
    )
    remedy = "Give them one fold, by --splits or a fold column."
    return Finding("fold-leak", cause, remedy, case=group[0])


def _test_leak(group: Sequence[str], tests: set[str]) -> Finding:
    tested = [id for id in group if id in tests]
    trained = [id for id in group if id not in tests]
    cause = (
        f"this test case is one patient or one scan with {first_few(trained)}, outside the test "
        "set, so it counts in no test score of a model that trains on those"
    )
    return Finding("fold-leak", cause, "Put all of them in the test set, or none.", case=tested[0])
