"""The examples of the README and the manual, as the tests find them."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from helpers import ROOT

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"(<!-- run -->\n)?^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
STARTS = re.compile(
    r"^(?:\w+=\S+ )*(?:srun (?:--\S+ )*)?oidet |python train\.py\b|^torchrun .* -m oidet "
)


class Block(NamedTuple):
    runs: bool
    """Whether it follows a line `<!-- run -->`, which asks for it to be run."""
    language: str
    text: str


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    return [Block(bool(mark), *rest) for mark, *rest in FENCE.findall(text_of(page))]


def save(block):
    """Write a block whose first line names a file to that file, and say whether it was one."""
    if named := re.match(r"# (\S+\.(py|yaml))\n", block.text):
        Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
        Path(named[1]).write_text(block.text, encoding="utf-8")
    return bool(named)


def spans(page):
    """The code within sentences and tables."""
    return [" ".join(x.split()) for x in re.findall(r"`([^`]+)`", FENCE.sub("", text_of(page)))]


def commands(script):
    """The words of each command of a shell script, without comments, pipes and redirections."""
    for line in script.replace("\\\n", " ").splitlines():
        for command in re.split(r" && |; ", re.sub(r"(^|\s)#.*", "", line)):
            if words := shlex.split(re.split(r" [|>] ", command)[0]):
                yield words


def oidet_arguments(words):
    """What a command gives to oidet, through whichever launcher, or None if it is not ours."""
    if not (start := STARTS.search(" ".join([*words, ""]))):
        return None
    rest = words[len(start.string[: start.end()].split()) :]
    return ["train", *rest] if "train.py" in start[0] else rest
