import io
import json
import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import Dataset, FileMetaDataset, uid

from stainops.archive import keys
from stainops.archive.listing import list_slides
from stainops.errors import SetupError, StorageError
from stainops.storage import Location, concurrently
from tests.support.s3 import MINIO

TIFF = b"II*\0" + bytes(60)
JPEG = b"\xff\xd8\xff\xe0" + bytes(60)


def dicom(series, width, kind="VOLUME", sop_class=uid.VLWholeSlideMicroscopyImageStorage):
    header = Dataset()
    header.file_meta = FileMetaDataset()
    header.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    header.SOPClassUID, header.SOPInstanceUID = sop_class, f"1.2.{series}.{width}"
    header.SeriesInstanceUID = f"1.2.826.{series}"
    header.ImageType = ["ORIGINAL", "PRIMARY", kind, "NONE"]
    header.TotalPixelMatrixColumns = width
    file = io.BytesIO()
    header.save_as(file, enforce_file_format=True)
    return file.getvalue()


class Archive:
    """A SOURCE, and the memo that runs on it pass on as JSON."""

    def __init__(self, url):
        self.root, self.memo = Location.parse(url), {}

    def put(self, files):
        files = files if isinstance(files, dict) else dict.fromkeys(files, TIFF)
        concurrently(lambda key: (self.root / key).write(files[key]), files)

    def slides(self, source=None, exclude=None):
        self.memo = json.loads(json.dumps(self.memo))
        return list_slides(self.root / source if source else self.root, exclude=exclude, memo=self.memo)

    def ids(self, **options):
        return [slide.id for slide in self.slides(**options)]

    def members(self, **options):
        return {slide.id: [file.location.name for file in slide.files] for slide in self.slides(**options)}


@pytest.fixture
def local(tmp_path):
    return Archive(tmp_path / "archive [2024]")


@pytest.fixture(params=["local", "s3"])
def archive(request):
    if request.param == "local":
        return request.getfixturevalue("local")
    return Archive(request.getfixturevalue("bucket") + "/archive [2024]")


@pytest.fixture
def reads(monkeypatch):
    """The names of the files that have been read."""
    names, read_range = set(), Location.read_range
    monkeypatch.setattr(Location, "read_range", lambda at, *span: names.add(at.name) or read_range(at, *span))
    return names


def test_awkward_names_are_ids_as_they_stand(archive, reads):
    names = ["A.SVS", "a/x.Ndpi", "b/x.Ndpi", "Zürich/é 1#2.tif", "50%25.svs", "why?.png", "*/[1]+.ome.tiff"]
    archive.put({name: TIFF + name.encode() for name in names})
    slides = archive.slides()
    assert [slide.id for slide in slides] == sorted(names)
    assert not reads
    for slide in slides:
        assert slide.fault is None
        assert Location.parse(slide.url).read() == TIFF + slide.id.encode()


def test_clutter_is_passed_over_unread(archive, reads):
    clutter = [
        "._a.svs",
        ".DS_Store",
        "Thumbs.db",
        "a.XML",
        "cohort.csv",
        "b.svs.part",
        "all.zip",
        "a.svs.gz",
    ]
    hidden = [".snapshot/a.svs", "__MACOSX/a.svs", "x/@eaDir/a.svs/SYNOPHOTO.jpg", "$RECYCLE.BIN/a.svs"]
    archive.put(["a.svs", *clutter, *hidden, "features.zarr/zarr.json", "features.zarr/c/0/0"])
    assert archive.ids() == ["a.svs"]
    assert not reads


def test_companions_are_not_slides(archive):
    mirax = ["m.mrxs", "m/Slidedat.ini", "m/Index.dat", "m/Data0000.dat"]
    vsi = ["v.vsi", "_v_/stack1/frame_t.ets", "_v_/stack10000/blob_21_f_Frame#0.tif"]
    vms = ["h.vms", "h.jpg", "h(1,0).jpg", "h_macro.jpg", "h_map2.jpg", "h.opt"]
    labels = ["a.svs", "a_label.jpg", "a.svs.macro.png", "a-Thumbnail.png"]
    archive.put({f"site/{key}": JPEG for key in [*mirax, *vsi, *vms, *labels, "b_label.jpg", "m/other.svs"]})
    listed = ["a.svs", "b_label.jpg", "h.vms", "m.mrxs", "m/other.svs", "v.vsi"]
    assert archive.ids() == [f"site/{key}" for key in listed]


def test_slides_that_cannot_be_opened_as_they_lie_are_named(local):
    local.put(["m/Slidedat.ini", "m/Data0000.dat", "a.svs.gz"])
    packed, orphan = local.slides()
    assert "unpack" in packed.fault
    assert "MIRAX" in orphan.fault


def test_other_suffixes_are_recognised_by_content_once(archive, reads):
    archive.put({"scan": TIFF, "scan.001": b"ZISRAWFILE" + bytes(40), "README": b"Slides", "empty": b""})
    assert archive.ids() == ["scan", "scan.001"]
    reads.clear()
    assert archive.ids() == ["scan", "scan.001"]
    assert not reads
    archive.put({"README": TIFF})
    assert archive.ids() == ["README", "scan", "scan.001"]
    assert reads == {"README"}


def test_the_memo_forgets_what_has_vanished_and_names_nothing(local):
    local.put({"a.svs": TIFF, "Jane Doe/letter": b"Dear", "1.dcm": dicom(77, 100)})
    local.slides()
    assert "Jane" not in json.dumps(local.memo)
    assert "1.2.826.77" not in json.dumps(local.memo)
    (local.root / "Jane Doe/letter").delete()
    (local.root / "1.dcm").delete()
    local.slides()
    assert local.memo == {}


def test_a_file_that_cannot_be_read_fails_alone_and_is_tried_again(local, monkeypatch):
    def refuse(location, start, stop):
        raise StorageError(f"cannot read {location}: permission denied")

    local.put(["a.svs", "scan"])
    with monkeypatch.context() as patch:
        patch.setattr(Location, "read_range", refuse)
        good, refused = local.slides()
    assert good.fault is None
    assert "permission denied" in refused.fault
    assert [slide.fault for slide in local.slides()] == [None, None]


def test_the_version_follows_the_content(archive):
    archive.put(["a.svs"])
    [before], [again] = archive.slides(), archive.slides()
    archive.put({"a.svs": TIFF + b"rescanned"})
    assert before.version == again.version != archive.slides()[0].version


def test_dest_and_other_datasets_are_passed_over(archive):
    dataset = ["old/dataset.json", "old/ledger/slides/1/thumbnail.jpg"]
    archive.put(["out/ledger/masks.png", "outer/a.svs", "set/dataset.json", "set/b.svs", *dataset])
    assert archive.ids(exclude=archive.root / "out") == ["outer/a.svs", "set/b.svs"]
    assert archive.ids(source="set", exclude=archive.root) == ["b.svs"]
    with pytest.raises(SetupError, match="holds no slides"):
        archive.slides("old")
    with pytest.raises(SetupError, match="folder of its own"):
        archive.slides(exclude=archive.root)


def test_dest_is_passed_over_when_named_through_a_link(local, tmp_path):
    local.put(["a.svs", "out/picture.png"])
    (tmp_path / "link").symlink_to(local.root.path)
    assert local.ids(exclude=Location.parse(tmp_path / "link/out")) == ["a.svs"]


@pytest.mark.parametrize("name", ["a b.svs", "scan", ".hidden.tif", "misnamed.txt"])
def test_a_single_slide_is_known_by_its_name(archive, name):
    archive.put([f"site/{name}", f"site/{name}.2.svs"])
    assert archive.ids(source=f"site/{name}") == [name]


def test_a_single_slide_on_a_web_server(tmp_path):
    (tmp_path / "a b.svs").write_bytes(TIFF)
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}"
        try:
            [slide] = Archive(f"{site}/a%20b.svs").slides()
            assert (slide.id, slide.files[0].location.read()) == ("a b.svs", TIFF)
            with pytest.raises(SetupError, match="does not exist"):
                Archive(f"{site}/b.svs").slides()
            with pytest.raises(SetupError, match="is not a slide"):
                Archive(site).slides()
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("nowhere", "does not exist"),
        ("notes", "no slides among its 1 file"),
        ("notes/a.txt", "is not a slide"),
    ],
)
def test_a_source_without_slides_is_refused(archive, source, message):
    archive.put({"notes/a.txt": b"text"})
    with pytest.raises(SetupError, match=message):
        archive.slides(source)


def test_a_wrong_bucket_is_refused(bucket):
    with pytest.raises(SetupError, match="does not exist"):
        Archive(f"{bucket}-typo/slides").slides()


def test_a_whole_bucket_of_several_pages_with_folder_markers(bucket, s3):
    names = [f"site/{number:04}.svs" for number in range(1010)]
    put = partial(s3.client().put_object, Bucket=bucket.removeprefix("s3://"))
    concurrently(lambda key: put(Key=key), ["site/", "empty.svs/", "site_$folder$", *names])
    assert Archive(bucket).ids() == Archive(f"{bucket}/").ids() == names


@pytest.mark.skipif(not MINIO, reason="moto enforces no policy on anonymous listings")
def test_a_bucket_that_opens_only_one_prefix_or_key(bucket, s3, monkeypatch):
    name = bucket.removeprefix("s3://")
    Archive(bucket).put({"open/a.svs": TIFF, "closed/b.dcm": dicom(1, 100)})
    anyone = {"Effect": "Allow", "Principal": "*"}
    readable = [f"arn:aws:s3:::{name}/open/*", f"arn:aws:s3:::{name}/closed/b.dcm"]
    only_open = {"StringLike": {"s3:prefix": "open/*"}}
    statements = [
        anyone | {"Action": "s3:GetObject", "Resource": readable},
        anyone | {"Action": "s3:ListBucket", "Resource": f"arn:aws:s3:::{name}", "Condition": only_open},
    ]
    s3.client().put_bucket_policy(
        Bucket=name, Policy=json.dumps({"Version": "2012-10-17", "Statement": statements})
    )
    monkeypatch.setenv("STAINOPS_SOURCE_ANONYMOUS", "1")
    assert Archive(f"{bucket}/open").ids() == ["a.svs"]
    assert Archive(f"{bucket}/closed/b.dcm").ids() == ["b.dcm"]
    with pytest.raises(StorageError, match="permission denied"):
        Archive(f"{bucket}/closed").slides()


@pytest.mark.skipif(bool(MINIO), reason="MinIO refuses such keys")
@pytest.mark.parametrize(
    "key", ["../up.svs", "a/../../up.svs", "./a.svs", "a//b.svs", "/a.svs", "..\\up.svs"]
)
def test_keys_that_are_no_plain_path_fail_by_name(bucket, s3, key):
    s3.client().put_object(Bucket=bucket.removeprefix("s3://"), Key=f"slides/{key}", Body=TIFF)
    [slide] = Archive(f"{bucket}/slides").slides()
    assert slide.id == key.replace("\\", "\\x5c")
    assert "rename it" in slide.fault


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        (b"caf\xe9.svs", "UTF-8"),
        (b"two\nlines.svs", "control character"),
        (b"a\\b.svs", "backslash"),
        ("é".encode() * 124 + b".svs", "too long"),
        (b"/".join([b"x" * 200] * 4) + b".svs", "longer than 768"),
        (b"a.svs.ZARR/b.svs", ".zarr"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_names_that_no_output_can_take_fail_by_name(local, name, fault):
    local.put([os.fsdecode(name)])
    [slide] = local.slides()
    assert fault in slide.fault
    assert slide.id.isprintable()
    assert slide.url.encode().startswith(local.root.url.encode())


@given(st.lists(st.sampled_from(["/", ".", "..", "a", "\\", "\\x0a", "\n", ".zarr", "\udce9"])).map("".join))
def test_a_key_without_a_fault_stays_inside_dest(key):
    assert keys.printable(key).isprintable()
    if keys.fault_of(key) is None:
        assert keys.printable(key) == key
        assert os.path.normpath(f"/dest/{key}.zarr") == f"/dest/{key}.zarr"


def test_a_dicom_series_is_one_slide_whatever_its_folder_holds(archive):
    archive.put(
        {
            "d/1.dcm": dicom(1, 250),
            "d/2.DCM": dicom(1, 1000),
            "d/3.dcm": dicom(1, 4000, "OVERVIEW"),
            "d/1.2.840.4": dicom(2, 500),
            "d/IM5": dicom(2, 125),
            "d/label.dcm": dicom(3, 300, "LABEL"),
            "d/ct.dcm": dicom(4, 512, sop_class=uid.CTImageStorage),
            "d/DICOMDIR": dicom(5, 1, sop_class=uid.MediaStorageDirectoryStorage),
            "d/cut.dcm": dicom(1, 60)[:150],
            "d/empty.dcm": b"",
            "d/other.svs": TIFF,
        }
    )
    assert archive.members() == {
        "d/2.DCM": ["2.DCM", "1.dcm"],
        "d/1.2.840.4": ["1.2.840.4", "IM5"],
        "d/cut.dcm": ["cut.dcm"],
        "d/empty.dcm": ["empty.dcm"],
        "d/other.svs": ["other.svs"],
    }
    assert archive.members(source="d/1.dcm") == {"2.DCM": ["2.DCM", "1.dcm"]}


def test_a_series_keeps_its_id_as_instances_arrive(local):
    versions = set()
    for name, width in [("b.dcm", 500), ("a.dcm", 1000), ("c.dcm", 250)]:
        local.put({name: dicom(1, width)})
        [slide] = local.slides()
        assert (slide.id, slide.url) == ("b.dcm", (local.root / "b.dcm").url)
        versions.add(slide.version)
    assert len(versions) == len(slide.files) == 3


def test_a_level_that_goes_bad_does_not_leave_a_coarser_slide_behind(local):
    local.put({"0.dcm": dicom(1, 1000), "1.dcm": dicom(1, 250)})
    [before] = local.slides()
    local.put({"0.dcm": b""})
    for _ in range(2):
        assert local.members() == {"0.dcm": ["0.dcm", "1.dcm"]}
    assert local.slides()[0].version != before.version


def test_a_series_may_span_folders_but_a_copy_is_another_slide(local):
    local.put({"s/0/i.dcm": dicom(1, 1000), "s/1/i.dcm": dicom(1, 250)})
    local.put({f"{folder}/{width}.dcm": dicom(2, width) for folder in ("t", "copy") for width in (800, 200)})
    assert local.members() == {
        "s/0/i.dcm": ["i.dcm", "i.dcm"],
        "t/800.dcm": ["800.dcm", "200.dcm"],
        "copy/800.dcm": ["800.dcm", "200.dcm"],
    }


def test_a_series_without_levels_is_named(local):
    local.put({"d/1.dcm": dicom(1, 300, "LABEL"), "d/2.dcm": dicom(1, 900, "OVERVIEW")})
    [slide] = local.slides()
    assert "only a label" in slide.fault


def test_real_slides(data):
    slides = Archive(data / "slides").slides()
    files = {path.name for path in (data / "slides").iterdir() if path.is_file()}
    assert {slide.id for slide in slides} == files | {"CMU-1-Small-Region_dicom/694709.dcm"}
    assert not any(slide.fault for slide in slides)
