"""`oidet download` against a server on loopback that stalls, truncates and fails."""

import errno
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from helpers import detector

from oidet.data.dataset import Dataset
from oidet.data.layouts.open_images import google_files
from oidet.downloading import fetch, open_images
from oidet.errors import InputError

BOXES = "oidv6-train-annotations-bbox.csv"
UNKNOWN = "challenge-2019-validation-detection-bbox.csv"
"""A file whose MD5 oidet does not know."""
CHALLENGE = ["download", "oi_challenge2019", "--splits=validation"]


class Mirror(BaseHTTPRequestHandler):
    """Serves `files` by name. Each request for a name uses up the first of its `faults`.

    A fault is a word, or a function that is called first and may return one.
    """

    def do_GET(self):
        name, server = self.path.rpartition("/")[2], self.server
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.requests.append((self.path, start))
        fault = server.faults[name].pop(0) if server.faults[name] else None
        fault = fault() if callable(fault) else fault
        if name not in server.files or fault == "fail":
            self.send_response(503 if fault else 404)
            return self.finish_headers(server.says)
        start = 0 if fault == "no ranges" or not server.ranges else start
        body = b"<html>" if fault == "garbage" else server.files[name][start:]
        self.send_response(206 if start else 200)
        self.finish_headers(server.says | {"Content-Length": len(body) if server.lengths else None})
        half, row = len(body) // 2, body.find(b"\n", len(body) // 2) + 1
        ends = {"stall": half, "truncate": half, "whole rows": row, "nibble": 900, "trickle": 0}
        self.wfile.write(body[: ends.get(fault)])
        if fault == "stall":
            time.sleep(1)
        with suppress(ConnectionError):
            for byte in body if fault == "trickle" else ():
                self.wfile.write(bytes([byte]))
                time.sleep(0.05)

    def finish_headers(self, headers):
        for key, value in headers.items():
            if value is not None:
                self.send_header(key, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(small, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("oidet.downloading.fetch.PIECE", 256)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Mirror)
    server.files = {path.name: path.read_bytes() for path in small.rglob("*.*")}
    for split in ("train", "validation"):
        for pair in zip(
            *(google_files(n, small, split) for n in ("oi_challenge2019", "oi_v6")), strict=True
        ):
            server.files[pair[0].name] = pair[1].read_bytes()
    server.faults, server.requests = defaultdict(list), []
    server.lengths, server.ranges, server.says = True, True, {}
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.options = [
        "--root=root",
        "--timeout=0.5",
        f"--annotations-url={server.url}/a",
        f"--photos-url={server.url}/p",
    ]
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def contents(root):
    return {path.relative_to(root): path.read_bytes() for path in Path(root).rglob("*.*")}


def fetched(name=UNKNOWN):
    return next(Path("root").rglob(name)).read_bytes()


def starts(mirror, name=UNKNOWN):
    return [start for path, start in mirror.requests if path.endswith(name)]


def photos_of(small):
    return sorted(path.name for path in (small / "OpenImages/validation").iterdir())


def test_a_whole_download_survives_faults_and_resumes(mirror, small, oidet_command, refusal):
    command = ["download", "oi_v6", *mirror.options, "--no-checksums"]
    train = Dataset("toy", str(small)).training()
    mirror.faults[BOXES] = ["truncate", "stall"]
    for image, faults in enumerate([["fail", "fail"], ["garbage"], ["truncate", "no ranges"]]):
        mirror.faults[train.file(image)] = faults
    withheld = mirror.files.pop(train.file(5))
    assert "1 photos could not be fetched" in refusal(*command)
    resumed = starts(mirror, f"/a/v6/{BOXES}")
    assert len(resumed) == 3 and resumed == sorted(set(resumed))
    mirror.files[train.file(5)], mirror.requests = withheld, []
    oidet_command(*command)
    assert mirror.requests == [(f"/p/train/{train.file(5)}", 0)]
    ours, theirs = contents("root"), contents(small)
    assert ours.items() <= theirs.items()
    assert all(path.parent.name == "train" for path in theirs.keys() - ours.keys())  # without a box
    assert "would replace" in refusal(*command, "--max-photos=3")


def test_the_size_comes_first(mirror, oidet_command):
    assert "1,743,042 photos (about 512.5 GB)" in oidet_command(
        "download", "oi_v6", *mirror.options, "--dry-run"
    )
    assert not mirror.requests and not Path("root").exists()


def test_a_wrong_checksum_leaves_no_file(mirror, refusal):
    assert "MD5" in refusal("download", "oi_v6", *mirror.options, "--retries=0")
    assert not contents("root")


@pytest.mark.parametrize("name", ["oi_v6", "oi_challenge2019"])
def test_a_subset_is_a_complete_dataset(name, mirror, small, oidet_command, refusal):
    command = ["download", name, *mirror.options, "--no-checksums", "--classes", "round"]
    assert "unknown class 'Rund'" in refusal(*command, "Rund")
    assert not any("bbox.csv" in path for path, _ in mirror.requests)
    oidet_command(*command, "--max-photos=9")
    subset = Dataset(name, "root").training(labels=True)
    assert len(subset) == len(list(Path("root/OpenImages/train").iterdir())) == 9
    assert len(subset.classes) == 9 and subset.box_counts.all()
    ours, theirs = (
        pd.read_csv(google_files(n, Path(r), "train").boxes, dtype=str)
        for n, r in ((name, "root"), ("oi_v6", small))
    )
    wanted = theirs[theirs.ImageID.isin(ours.ImageID) & theirs.LabelName.isin(subset.classes.ids)]
    assert ours.to_numpy().tolist() == wanted.to_numpy().tolist()
    assert "Missing photos" in oidet_command("check", f"dataset={name}", "dataset.root=root")
    assert "another subset" in refusal(*command, "--max-photos=4")


def test_an_image_id_cannot_leave_the_root(mirror, refusal):
    mirror.files[BOXES] += b"../../../escape,/toy/round,0,1,0,1,0\n"
    assert "no file name" in refusal("download", "oi_v6", *mirror.options, "--no-checksums")
    assert not any(path.startswith("/p/") for path, _ in mirror.requests)


def test_a_dead_server_ends_the_download_early(mirror, refusal, monkeypatch):
    monkeypatch.setattr(open_images, "GIVE_UP_AFTER", 5)
    mirror.files = {name: data for name, data in mirror.files.items() if not name.endswith(".jpg")}
    assert "5 photos could not" in refusal(
        "download", "oi_v6", *mirror.options, "--no-checksums", "--workers=1"
    )


def test_a_second_download_is_refused_but_a_killed_one_blocks_nothing(
    mirror, oidet_command, refusal
):
    command, reached, killed = [*CHALLENGE, *mirror.options], threading.Event(), threading.Event()

    def hang():
        reached.set()
        killed.wait(120)
        return "fail"

    mirror.faults[UNKNOWN] = ["truncate", hang]
    with subprocess.Popen([sys.executable, "-m", "oidet", *command, "--timeout=120"]) as first:
        try:
            assert reached.wait(120)
            assert "Another download is writing to root" in refusal(*command)
        finally:
            first.kill()
    oidet_command(*command)
    killed.set()
    assert fetched() == mirror.files[UNKNOWN]
    assert starts(mirror)[1] == starts(mirror)[2] > 0


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("fault", ["truncate", "whole rows"])
def test_without_a_stated_length_the_end_is_asked_for_again(fault, ranges, mirror, oidet_command):
    mirror.lengths, mirror.ranges, mirror.faults[UNKNOWN] = False, ranges, [fault]
    output = oidet_command(*CHALLENGE, *mirror.options, "--no-photos", "--retries=0")
    assert f"neither the length nor a checksum of {UNKNOWN}" in output
    assert fetched() == mirror.files[UNKNOWN]


@pytest.mark.parametrize(
    ("name", "cause"),
    [(UNKNOWN, "middle of a row"), ("challenge-2019-label500-hierarchy.json", "cut off")],
)
def test_a_file_that_is_always_cut_alike_is_refused(name, cause, mirror, refusal):
    mirror.lengths = False
    mirror.files[name] = mirror.files[name][:-5]
    assert cause in refusal(*CHALLENGE, *mirror.options, "--retries=0")
    assert not list(Path("root").rglob(f"*{name}*"))


def test_the_servers_own_checksum_is_heeded(mirror, refusal):
    mirror.says["x-goog-hash"] = f"crc32c=AAAAAA==, md5={'A' * 22}=="
    assert f"not {'0' * 32}" in refusal(*CHALLENGE, *mirror.options, "--retries=0")


def test_cuts_that_made_progress_use_no_retries(mirror, oidet_command):
    mirror.files[UNKNOWN] *= 3
    mirror.faults[UNKNOWN] = ["nibble"] * 999
    oidet_command(*CHALLENGE, *mirror.options, "--no-photos", "--retries=2")
    assert fetched() == mirror.files[UNKNOWN] and len(starts(mirror)) > 7


@pytest.mark.parametrize("sign", ["version", "length", "overlap"])
def test_pieces_of_two_versions_are_never_joined(sign, mirror, oidet_command, refusal):
    command, old = [*CHALLENGE, *mirror.options, "--no-photos"], mirror.files[UNKNOWN]
    mirror.says["ETag"], mirror.faults[UNKNOWN] = '"old"', ["truncate", "fail"]
    assert "The same command resumes" in refusal(*command, "--retries=0")
    changed = {"version": old.lower()[:9] + old[9:], "overlap": old.upper()}
    mirror.files[UNKNOWN] = changed.get(sign, changed["version"] + b"\n")
    mirror.says["ETag"] = '"new"' if sign == "version" else '"old"'
    oidet_command(*command)
    assert fetched() == mirror.files[UNKNOWN]
    assert not list(Path("root").rglob(".partial*"))


def test_a_stalled_photo_holds_up_no_other(mirror, small, oidet_command):
    first, *others = photos_of(small)
    asked, released = threading.Semaphore(0), []
    mirror.faults |= {name: [asked.release] for name in others}
    mirror.faults[first] = [lambda: released.append(all(asked.acquire(timeout=60) for _ in others))]
    oidet_command(*CHALLENGE, *mirror.options, "--workers=2", "--timeout=120")
    assert released == [True] and len(others) > 10


def test_a_trickle_is_dropped_and_is_no_progress(mirror, small, refusal):
    mirror.faults[photos_of(small)[0]] = ["trickle"] * 2
    assert "slower than" in refusal(*CHALLENGE, *mirror.options, "--retries=1")
    assert not list(Path("root").rglob(".partial*"))


@pytest.mark.parametrize(
    ("header", "least", "most"),
    [("40", 40, 40), ("99999", 300, 300), (200, 100, 200), (-9, 0, 0), ("soon", 0, 0)],
)
def test_retry_after_holds_back_other_files_too(header, least, most, mirror, monkeypatch):
    fetcher, now = fetch.Fetcher(retries=0), [0.0]
    monkeypatch.setattr(fetch, "time", SimpleNamespace(monotonic=lambda: now[-1]))
    monkeypatch.setattr(fetcher._stopped, "wait", lambda seconds: now.append(now[-1] + seconds))
    date = isinstance(header, int) and formatdate(time.time() + header, usegmt=True)
    mirror.says["Retry-After"], mirror.faults[BOXES] = date or header, ["fail"]
    with pytest.raises(fetch.FetchError, match="HTTP 503"):
        fetcher.fetch(f"{mirror.url}/{BOXES}", Path("one"), lambda *_: None)
    fetcher.fetch(f"{mirror.url}/{UNKNOWN}", Path("two"), lambda *_: None)
    assert least <= now[-1] <= most


@pytest.mark.parametrize("more", [[], ["--no-photos"]])
def test_a_full_disk_ends_the_download_and_it_resumes(more, mirror, oidet_command, refusal):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    command = [*CHALLENGE, *mirror.options, *more]
    if not more:
        oidet_command(*command, "--no-photos")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fetch.os, "fsync", full)
        assert "no room left in root" in refusal(*command)
    assert not list(Path("root").rglob("*.jpg"))
    assert "Done" in oidet_command(*command)


def test_photos_that_the_server_lacks_do_not_end_the_next_run(mirror, small, refusal, monkeypatch):
    names, command = photos_of(small), [*CHALLENGE, *mirror.options, "--workers=1"]
    monkeypatch.setattr(open_images, "GIVE_UP_AFTER", 3)
    Path("root/OpenImages/validation").mkdir(parents=True)
    Path("root/OpenImages/validation", names[9]).write_bytes(mirror.files[names[9]])
    for name in names[:9]:
        del mirror.files[name]
    assert "3 photos could not" in refusal(*command)
    assert photos_of(Path("root")) == names[9:]


def test_kaggles_photos_come_from_their_own_folder(mirror, small, oidet_command, refusal):
    names = photos_of(small)[:3]
    rows = "".join(f"{name[:-4]},/m/05s2s 0.9 0.46 0.08 0.93 0.5\n" for name in names)
    Path("sample.csv").write_text(f"ImageId,PredictionString\n{rows}")
    command = ["download", "oi_challenge2019", *mirror.options, "--kaggle-ids=sample.csv"]
    assert "cannot go with" in refusal(*command, "--max-photos=1")
    assert "split=challenge2018" in oidet_command(*command)
    assert sorted(mirror.requests) == [(f"/p/challenge2018/{name}", 0) for name in names]
    dataset = Dataset("oi_challenge2019", "root", val_split="challenge2018")
    assert dataset.lacks_boxes and dataset.photos(training=False).files() == names
    Path("sample.csv").write_text("ImageId\n../up\n")
    assert "no file name" in refusal(*command)


def test_backbone_weights_from_an_address(mirror, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    model = detector("retinanet")
    with pytest.raises(InputError, match=r"cannot be downloaded.*model\.backbone_weights=FILE"):
        model.load_backbone(f"{mirror.url}/tiny.pth")
    weights = {key: value + 1 for key, value in model.network.backbone.body.state_dict().items()}
    torch.save(weights, "tiny.pth")
    mirror.files["tiny.pth"] = Path("tiny.pth").read_bytes()
    model.load_backbone(f"{mirror.url}/tiny.pth")
    torch.testing.assert_close(model.network.backbone.body.state_dict(), weights)
    with pytest.raises(InputError, match="not a resnet18"):
        detector("retinanet", "model.backbone=resnet18").load_backbone("tiny.pth")
