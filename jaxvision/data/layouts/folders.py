"""A folder for each class, under or above a folder for each split."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from jaxvision.data.layouts.reading import Example, Options, Reading, doubt
from jaxvision.data.layouts.tree import Tree
from jaxvision.data.layouts.words import bare, folder_of, name_of, split_in, split_named
from jaxvision.errors import InputError, some

# Names that are hardly classes: parts of one collection, folders that only hold things, and images without labels.
_SHARD = re.compile(r".*(part|batch|shard|chunk|images|imgs|folder)(\d+|[a-c])")
_CONTAINER = re.compile(
    "images?|imgs?|jpe?g|png|jpegimages|data|dataset|raw|meta|thumb(nail)?s|masks|annotations|segmentations"
)
_AS_SPLITS = "train=NAME,test=NAME if they are splits"
_UNLABELLED = re.compile("unlabell?ed.*|unsorted|unclassified")


@dataclass
class Sorting:
    """What the folders' names say of the images in them."""

    tree: Tree
    insist: bool  # that a folder is a class, even where its name or its contents speak against that
    meanings: dict[str, str]  # the splits that the user gave for folders' names
    labels: dict[str, str] = field(default_factory=dict)  # by folder, as are
    splits: dict[str, str] = field(default_factory=dict)
    doubts: list[InputError] = field(default_factory=list)  # these stop a reading that uses the labels

    def __post_init__(self) -> None:
        self._visit(self.tree.root, "")
        self.doubts += [InputError(f"{path} may not be read. Change its permissions.") for path in self.tree.closed]

    @cached_property
    def examples(self) -> list[Example]:
        """Every image."""
        folders = map(folder_of, self.tree.images)
        return [
            Example(path, self.labels.get(folder, ""), self.splits[folder])
            for path, folder in zip(self.tree.images, folders, strict=True)
        ]

    def require_sure(self) -> None:
        if self.doubts:
            raise self.doubts[0]

    def _visit(self, folder: str, split: str) -> None:
        """Looks for the level of the splits, then for that of the classes."""
        tree, self.splits[folder] = self.tree, split
        for child in tree.children[folder]:
            self._mark(child, split, "")
        named = {} if split else self._split_folders(tree.filled(folder))
        for child, name in named.items():
            self._visit(child, name)
        sorted_splits = [child for child in named if any(self.labels.get(below) for below in tree.filled(child))]
        for name, count in Counter(named[child] for child in sorted_splits).items():
            if count > 1 and not self.insist:
                twins = some(child for child in sorted_splits if named[child] == name)
                self.doubts.append(doubt(f"{twins} could each be the {name} split.", ["layout=folders to join them"]))
        others = [child for child in tree.filled(folder) if child not in named]
        others = [child for child in others if not _UNLABELLED.fullmatch(bare(name_of(child)))]
        if "train" in named.values():
            self._doubt_strangers(others, list(named))
        elif all(_SHARD.fullmatch(bare(name_of(child))) for child in others) and not self.insist:
            for child in others:
                self._visit(child, split)
        elif len(others) == 1 and self._wraps(others[0], split):
            self._visit(others[0], split)
        else:
            self._classes(folder, others, split)

    def _mark(self, folder: str, split: str, label: str, *, is_class: bool = False) -> None:
        """Everything under `folder` gets this label, and the split of the nearest folder that names one."""
        self.labels[folder] = label
        own = "" if is_class else split_named(name_of(folder))
        self.splits[folder] = own if own and split in ("", "train") else split
        for child in self.tree.children[folder]:
            self._mark(child, self.splits[folder], label)

    def _split_folders(self, folders: list[str]) -> dict[str, str]:
        """`seg_train` is a split beside `seg_test`, or if it holds classes. `bullet train` may be a class."""
        mentions = {folder: split_in(self.meanings.get(name_of(folder), name_of(folder))) for folder in folders}
        mentions = {folder: mention for folder, mention in mentions.items() if mention[0]}
        partners = Counter(rest for _, rest in set(mentions.values()))
        named = {
            folder: split
            for folder, (split, rest) in mentions.items()
            if not rest or partners[rest] > 1 or (len(self._branches(folder)) > 1 and len(folders) <= 2 * len(mentions))
        }
        lone_train = list(named.values()) == ["train"] and not self.tree.filled(min(named))
        return {} if lone_train and len(folders) > (1 if self.insist else 2) else named

    def _branches(self, folder: str) -> list[str]:
        """The names of the subfolders at which `folder` first divides, other than into splits."""
        while len(inside := self.tree.filled(folder)) == 1:
            folder = inside[0]
        names = [name for name in map(name_of, inside) if not split_named(name)]
        return names if names or not inside else self._branches(inside[0])

    def _wraps(self, folder: str, split: str) -> bool:
        """Whether a lone folder only holds others, as when an archive unpacks, and so is no class."""
        name = bare(name_of(folder))
        says_nothing = _CONTAINER.fullmatch(name) or name == "unknown" or split_in(name_of(folder))[0]
        return bool(says_nothing or len(self.tree.filled(folder)) > (1 if split else 0))

    def _doubt_strangers(self, folders: list[str], splits: list[str]) -> None:
        """Class folders beside the splits belong to none of them, unless they are a second copy of those."""
        tree = self.tree
        for folder in [] if self.insist else filter(tree.filled, folders):
            known = {name_of(path) for split in splits for path in tree.images[tree.spans[split]]}
            is_copy = known.issuperset(map(name_of, tree.images[tree.spans[folder]]))
            is_copy &= any(split_in(name_of(child))[0] for child in tree.filled(folder))
            if not is_copy and (len(tree.filled(folder)) > 1 or self._branches(folder)):
                choices = f"test={name_of(folder)} or val={name_of(folder)}", "layout=folders to leave it out"
                self.doubts.append(doubt(f"{folder} lies beside {some(splits)}, but its name is no split's.", choices))

    def _classes(self, folder: str, classes: list[str], split: str) -> None:
        tree, branches = self.tree, {child: self._branches(child) for child in classes}
        containers = [child for child in classes if _CONTAINER.fullmatch(bare(name_of(child))) and not self.insist]
        for child in classes:
            self._mark(child, split, "" if child in containers else name_of(child), is_class=True)
        deep = [child for child in classes if len(branches[child]) > 1]
        shared = Counter(name for child in deep for name in branches[child])
        collections = [child for child in deep if sum(shared[name] > 1 for name in branches[child]) > 1]
        if len(deep) == 1 and 2 * sum(map(tree.count, tree.filled(deep[0]))) > tree.count(folder):
            collections = deep
        if suspects := [] if self.insist else containers or collections:
            choices = [
                f"images={tree.short(suspects[0])} to use that folder alone",
                "layout=folders if they are",
                _AS_SPLITS,
            ]
            problem = f"{some(map(name_of, classes))} in {folder} may not be classes: {suspects[0]} looks like a whole"
            self.doubts.append(doubt(f"{problem} collection of images.", choices))


def read_folders(sorting: Sorting, options: Options) -> Reading | None:
    examples = [example for example in sorting.examples if example.label]
    if examples or not any(sorting.labels.values()):
        sorting.require_sure()
    return Reading(examples, ["labels from the folders' names"]) if examples else None
