"""A recipe's shards, opened, checked, and cut into training windows and held-out windows."""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain
from typing import NamedTuple, TypeVar

from ...errors import InputError
from ...settings import suggestion
from ..config import DataConfig
from ..consumed import Consumed
from ..prefetch import map_ahead
from ..remote.facts import RemoteFacts
from ..remote.storage import THREADS
from ..tokenize.held_out import reduced_share
from .listing import find_manifests, held_out_files, manifest_folder, training_files
from .manifest import HELD_OUT_FOLDER, Manifest, is_held_out
from .shard import Shard, open_shard
from .vocabulary import Vocabulary, settle_vocabulary

#: Shards up to this size in all are read through at the start; of larger ones only the ends are.
READ_THROUGH_BYTES = 128 << 20
#: At most one window in this many is taken from the training shards to be held out.
HOLD_OUT_ONE_IN = 20
#: A split by document that gives fewer windows than this is too small to measure with.
FEWEST_SPLIT_WINDOWS = 8
#: A corpus that begins as an ancestor's did is a selection from it if it has at most this share of its windows.
LARGEST_SELECTION = 0.9
T = TypeVar("T")


class Window(NamedTuple):
    #: The index of its source, the file, and the first token's place in the file.
    source: int
    shard: Shard
    start: int


def evenly_spaced(total: int, count: int) -> list[int]:
    """Up to `count` of the indices below `total`: the middles of equal parts."""
    count = min(count, total)
    return [(2 * index + 1) * total // (2 * count) for index in range(count)]


class Source:
    """Shards cut into consecutive windows. Each drops its tail, and its `withheld` windows before that."""

    def __init__(self, shards: list[Shard], seq_len: int, withheld: Counter[str] | None = None) -> None:
        withheld = withheld or Counter()
        self.shards = shards
        self.seq_len = seq_len
        self.counts = [shard.tokens // seq_len - withheld[shard.fingerprint] for shard in shards]
        self._starts = [0, *accumulate(self.counts)]
        self.windows = self._starts[-1]

    @property
    def contents(self) -> list[tuple[str, int]]:
        """The content id and the number of windows of each shard."""
        return [(shard.content_id, count) for shard, count in zip(self.shards, self.counts, strict=True)]

    def locate(self, window: int) -> tuple[Shard, int]:
        index = bisect_right(self._starts, window) - 1
        return self.shards[index], (window - self._starts[index]) * self.seq_len

    def spread(self, count: int) -> list[tuple[Shard, int]]:
        """Up to `count` evenly spaced windows."""
        return list(map(self.locate, evenly_spaced(self.windows, count)))


@dataclass
class Sources:
    vocabulary: Vocabulary
    training: dict[str, Source]
    held_out: dict[str, list[tuple[Shard, int]]]
    #: The tokens in a held-out window. It is below `seq_len` only if no longer text is new to the model.
    held_out_length: int
    #: As `Consumed.splits`, for the training shards.
    splits: dict[str, float] = field(default_factory=dict)


def open_sources(config: DataConfig, vocab_size: int | None, facts: RemoteFacts, inherited: Consumed) -> Sources:
    """Hold out no text that is in `inherited`, and train on no end of a shard that an ancestor held out."""
    training = weighted(training_files(config, facts), config.weights)
    named = held_out_files(config, facts) if config.held_out.windows else {}
    manifests = find_manifests(chain(*training.values(), *named.values()), facts)
    vocabulary = settle_vocabulary(config.tokenizer, manifests, vocab_size)

    splits = {name: _split_files(paths, manifests) for name, paths in training.items()}
    split_paths = set(chain(*splits.values()))
    training = {name: [path for path in paths if path not in split_paths] for name, paths in training.items()}
    held_out = named or splits
    paths = list(dict.fromkeys(chain(*training.values(), *held_out.values())))
    shards = open_shards(paths, manifests, config.dtype, vocabulary.size, facts)
    vocabulary = vocabulary.agreed_with(shards.values())

    def cut(files: dict[str, list[str]], withheld: Counter[str] | None = None) -> dict[str, Source]:
        return {name: Source([shards[p] for p in files[name]], config.seq_len, withheld) for name in files}

    whole, apart = cut(training), cut(held_out)
    _check_windows(whole, "source")
    if named:
        _check_apart(whole, apart)
        apart = {name: _without_trained_shards(name, source, inherited) for name, source in apart.items()}
        _check_windows(apart, "held-out source")
    each = config.held_out.windows and max(1, config.held_out.windows // len(apart))
    chosen = {name: source.spread(each) for name, source in apart.items()}
    withheld, length = _reserved_windows(whole, inherited), config.seq_len
    of_held_out = set(map(manifest_folder, chain(*held_out.values()))) & manifests.keys()
    if each and (resplit := resplit_among({folder: manifests[folder] for folder in of_held_out}, inherited)):
        raise resplit_error(resplit, inherited.splits[_split_of(manifests[resplit])[0]])
    _refuse_retokenized(whole, manifests, inherited)
    if each and not named:
        _refuse_larger_shares({folder: manifests[folder] for folder in sorted(of_held_out)}, inherited)
        # It is not known which windows of text that was tokenized again are new, so only its split can be held out.
        traceable = {
            name: source for name, source in whole.items() if not _was_retokenized(source, manifests, inherited)
        }
        withheld |= _withhold(traceable, chosen, each, inherited)
        is_known = traceable != whole or any(_was_trained_on(source, inherited) for source in whole.values())
        if is_known and not any(chosen.values()):
            length, chosen = _shorter_windows(whole, apart, each, inherited)
    chosen = {name: windows for name, windows in chosen.items() if windows}
    if each and not chosen:
        raise InputError(
            f"the shards give too few windows of data.seq_len={config.seq_len} tokens to hold one out: "
            "add data, shorten data.seq_len, or set data.held_out.windows=0"
        )
    remaining = cut(training, withheld)
    _check_windows(remaining, "source")
    folders = dict.fromkeys(map(manifest_folder, chain(*training.values())))
    shares = sorted((_split_of(manifests[folder]) for folder in folders if folder in manifests), reverse=True)
    return Sources(vocabulary, remaining, chosen, length, {corpus: share for corpus, share in shares if corpus})


def _split_of(manifest: Manifest) -> tuple[str, float]:
    """Return the hash of the corpus's first document, and the share of the documents that was held out."""
    return manifest.bookmark.get("first_document", ""), manifest.settings.get("held_out", 0)


def resplit_among(manifests: dict[str, Manifest], consumed: Consumed) -> str | None:
    """Return a folder that holds out a larger share of a corpus than was held out when the model trained on it.

    `ncp tokenize` holds out the documents whose hashes lie below the share, so a smaller share is safe.
    """
    splits = ((folder, *_split_of(manifests[folder])) for folder in sorted(manifests))
    return next((folder for folder, corpus, share in splits if share > consumed.splits.get(corpus, share)), None)


def resplit_error(folder: str, share: float | None = None) -> InputError:
    option = "the earlier --held-out" if share is None else f"--held-out {share:g}"
    return InputError(
        f"the text in {folder} was tokenized again since the model was trained on it, and its held-out documents are "
        f"no longer new to the model. Tokenize it with {option}, or name other text in data.held_out.paths"
    )


def _refuse_larger_shares(manifests: dict[str, Manifest], inherited: Consumed) -> None:
    """Refuse the split of a new corpus that would have been trained on if it is a part of an ancestor's large one."""
    limit = reduced_share(inherited.splits.values())
    for folder, manifest in manifests.items():
        corpus, share = _split_of(manifest)
        if limit and share > limit and corpus not in inherited.splits:
            raise InputError(
                f"{folder} holds out {share:g} of its documents, but the model was trained on a corpus that held out "
                f"only {limit:g}, so it may have been trained on them. Tokenize the text with --held-out {limit:g}. "
                f"If the two share no text, set data.held_out.paths={folder}/{HELD_OUT_FOLDER} instead"
            )


def _refuse_retokenized(training: dict[str, Source], manifests: dict[str, Manifest], inherited: Consumed) -> None:
    """Refuse a new copy of an ancestor's corpus, whose windows would be read again. A selection from it passes."""
    for name, source in training.items():
        sizes = [cursor.rows for cursor in inherited.cursors if cursor.shards and cursor.seq_len == source.seq_len]
        if sizes and source.windows > LARGEST_SELECTION * min(sizes) and _was_retokenized(source, manifests, inherited):
            raise InputError(
                f"source {name} ({manifest_folder(source.shards[0].path)}) has text that the model was trained on, "
                "tokenized again into other shards, so the run would repeat it. Tokenize only the new files into a "
                "folder of their own, and name that beside the earlier shards"
            )


def open_held_out(config: DataConfig, vocab_size: int) -> Sources:
    """The shards that `config.held_out` names, with no training beside them. Of an `ncp tokenize` folder, its split."""
    files = held_out_files(config)
    manifests = find_manifests(chain(*files.values()))
    vocabulary = settle_vocabulary(None, manifests, vocab_size)
    files = {name: sorted(set(_split_files(paths, manifests)) & set(paths)) or paths for name, paths in files.items()}
    shards = open_shards(list(dict.fromkeys(chain(*files.values()))), manifests, config.dtype, vocab_size)
    sources = {name: Source([shards[path] for path in paths], config.seq_len) for name, paths in files.items()}
    _check_windows(sources, "held-out source")
    each = max(1, config.held_out.windows // len(sources))
    return Sources(vocabulary, {}, {name: source.spread(each) for name, source in sources.items()}, config.seq_len)


def weighted(files: dict[str, T], weights: dict[str, float]) -> dict[str, T]:
    """The sources that will be read: with weights, those whose weight is not 0."""
    for name in weights.keys() - files.keys():
        raise InputError(f"data.weights.{name} names none of {', '.join(list(files)[:10])}{suggestion(name, files)}")
    if weights and (unweighted := [name for name in files if name not in weights]):
        raise InputError(f"data.weights needs every source or none, and lacks {', '.join(unweighted[:10])}")
    return {name: paths for name, paths in files.items() if weights.get(name, 1)}


def _split_files(paths: list[str], manifests: dict[str, Manifest]) -> list[str]:
    """The files that `ncp tokenize` held out beside these shards."""
    folders = [folder for folder in dict.fromkeys(map(manifest_folder, paths)) if folder in manifests]
    return [f"{folder}/{name}" for folder in folders for name in manifests[folder].shards if is_held_out(name)]


def open_shards(
    paths: list[str],
    manifests: dict[str, Manifest],
    dtype: str | None,
    vocab_size: int,
    facts: RemoteFacts | None = None,
) -> dict[str, Shard]:
    recall = (facts or RemoteFacts()).recall

    def probe(path: str, raw_dtype: str, is_certain: bool = False) -> Shard:
        given = (raw_dtype, vocab_size, is_certain)
        found = recall(path, ["ends", *given], lambda: open_shard(path, *given).to_list(), is_shard=True)
        return Shard.from_list(path, found)

    def read_through(shard: Shard) -> Shard:
        question = ["whole", shard.fingerprint, vocab_size]
        return replace(
            shard, whole_digest=recall(shard.path, question, lambda: shard.read_through(vocab_size), is_shard=True)
        )

    def open_one(path: str) -> Shard:
        folder = manifest_folder(path)
        manifest = manifests.get(folder)
        listed = manifest.shards.get(path[len(folder) + 1 :]) if manifest else None
        if manifest is None or listed is None:
            return probe(path, dtype or ("uint16" if vocab_size <= 1 << 16 else "uint32"))
        if dtype not in (None, manifest.dtype):
            raise InputError(f"data.dtype is {dtype}, but {path} holds {manifest.dtype} ids by its manifest")
        shard = probe(path, manifest.dtype, is_certain=True)
        if shard.tokens != listed:
            raise InputError(f"{path} has {shard.tokens:,} tokens, but its manifest lists {listed:,}")
        return shard

    shards = list(map_ahead(open_one, paths, THREADS, 16 * THREADS))
    if sum(shard.size for shard in shards) <= READ_THROUGH_BYTES:
        shards = list(map_ahead(read_through, shards, 16, 64))
    return dict(zip(paths, shards, strict=True))


def _check_windows(sources: dict[str, Source], kind: str) -> None:
    for name, source in sources.items():
        if not source.shards:
            raise InputError(f"{kind} {name} has only shards that `ncp tokenize` held out")
        if not source.windows:
            longest = max(source.shards, key=lambda shard: shard.tokens)
            raise InputError(
                f"{kind} {name} gives no window of data.seq_len={source.seq_len} tokens: "
                f"its longest shard, {longest.path}, has {longest.tokens:,}"
            )


def _check_apart(training: dict[str, Source], held_out: dict[str, Source]) -> None:
    trained = {shard.fingerprint: shard for source in training.values() for shard in source.shards}
    for shard in chain.from_iterable(source.shards for source in held_out.values()):
        if twin := trained.get(shard.fingerprint):
            also = "among the training shards" if twin.path == shard.path else f"trained on as {twin.path}"
            raise InputError(f"the held-out shard {shard.path} is also {also}")


def _was_trained_on(source: Source, inherited: Consumed) -> bool:
    return any(shard.content_id in inherited.shard_places for shard in source.shards)


def _was_retokenized(source: Source, manifests: dict[str, Manifest], inherited: Consumed) -> bool:
    """Return True if an ancestor trained on this source's text, but in other shards."""
    beside = filter(None, (manifests.get(manifest_folder(shard.path)) for shard in source.shards))
    return not _was_trained_on(source, inherited) and any(_split_of(each)[0] in inherited.splits for each in beside)


def _without_trained_shards(name: str, held_out: Source, inherited: Consumed) -> Source:
    shards = [shard for shard in held_out.shards if shard.content_id not in inherited.shard_places]
    if not shards:
        raise InputError(
            f"the model was trained on all the shards of held-out source {name}, such as {held_out.shards[0].path}: "
            "name other text in data.held_out"
        )
    return Source(shards, held_out.seq_len)


def _reserved_windows(training: dict[str, Source], inherited: Consumed) -> Counter[str]:
    """Count, by fingerprint, the last windows of each shard that reach into the end that an ancestor held out."""
    return Counter(
        {
            shard.fingerprint: shard.tokens // source.seq_len - inherited.reserved[shard.content_id] // source.seq_len
            for source in training.values()
            for shard in source.shards
            if shard.content_id in inherited.reserved
        }
    )


def _shorter_windows(
    training: dict[str, Source], splits: dict[str, Source], each: int, inherited: Consumed
) -> tuple[int, dict[str, list[tuple[Shard, int]]]]:
    """Cut what the ancestors held out into windows of the longest length of theirs that gives any, and return both."""
    seq_len = next(iter(training.values())).seq_len
    for length in sorted({min(cursor.seq_len, seq_len) for cursor in inherited.cursors} - {0}, reverse=True):
        chosen = {}
        for name, source in training.items():
            windows = Source(splits[name].shards, length).spread(each)
            for shard in dict.fromkeys(source.shards):
                first = inherited.reserved.get(shard.content_id, shard.tokens) // length
                windows += [(shard, window * length) for window in range(first, shard.tokens // length)]
            windows = _new_windows(windows, length, inherited)
            chosen[name] = [windows[index] for index in evenly_spaced(len(windows), each)]
        if any(chosen.values()):
            return length, chosen
    raise InputError(
        "the model was trained on the text that this run would hold out of its shards: "
        "name other text in data.held_out.paths, or set data.held_out.windows=0"
    )


def _withhold(
    training: dict[str, Source], chosen: dict[str, list[tuple[Shard, int]]], each: int, inherited: Consumed
) -> Counter[str]:
    """Put the last windows of shards into `chosen`, for each source that has no usable split of its own.

    Windows at an end share at most one document with training, where scattered ones would share two each.
    They are counted by fingerprint, so that every copy of a file loses them. None that an ancestor trained on is
    chosen, and if the ancestors held no ends out, the split is used however few windows it gives.
    """
    withheld = Counter[str]()
    for name, source in training.items():
        length, count = source.seq_len, min(each, max(1, source.windows // HOLD_OUT_ONE_IN), source.windows - 1)
        chosen[name] = _new_windows(chosen[name], length, inherited)
        has_reserved_ends = any(shard.content_id in inherited.reserved for shard in source.shards)
        may_be_known = _was_trained_on(source, inherited) or reduced_share(inherited.splits.values())
        enough = 1 if may_be_known and not has_reserved_ends else FEWEST_SPLIT_WINDOWS
        if len(chosen[name]) >= min(count, enough):
            continue
        ends = []
        for shard, times in Counter(shard for shard, _ in source.spread(count)).items():
            end = shard.tokens // length
            last = min(times, end)
            ends += [(shard, window * length) for window in range(end - last, end)]
            withheld[shard.fingerprint] = max(withheld[shard.fingerprint], last)
        chosen[name] = _new_windows(ends, length, inherited) or chosen[name]
    return withheld


def _new_windows(windows: list[tuple[Shard, int]], length: int, inherited: Consumed) -> list[tuple[Shard, int]]:
    return [(shard, start) for shard, start in windows if not inherited.has_tokens(shard.content_id, start, length)]
