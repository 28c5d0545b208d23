"""Zarr through real mounts, against zarr-python and tensorstore."""

import errno
import json
import os
import struct
import warnings
import zipfile
import zlib
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import tensorstore as ts
import zarr
from support.harness import random_volume, read_volume, slicefs
from support.stores import assert_eio, info_of, peak_memory
from zarr import codecs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
warnings.filterwarnings("ignore", "Numcodecs codecs are not in the Zarr version 3")

SHAPE, CHUNKS = (7, 19, 29), (4, 10, 16)


def v2(dtype="<u2", compressor=None, **options):
    return {"zarr_format": 2, "dtype": dtype, "compressors": compressor, **options}


def v3(dtype="uint16", compressors=None, **options):
    return {"zarr_format": 3, "dtype": dtype, "compressors": compressors, **options}


def sharding(chunk_shape=(2, 5, 8), inner=None, **options):
    inner = inner or [codecs.BytesCodec(), codecs.ZstdCodec()]
    return codecs.ShardingCodec(chunk_shape=chunk_shape, codecs=inner, **options)


READ_BY_BOTH = {
    "2-raw": v2(),
    "2-zlib-big-endian": v2(">i4", numcodecs.Zlib(1), fill_value=-7),
    "2-gzip-nan": v2("<f4", numcodecs.GZip(5), fill_value=np.nan),
    "2-bz2-f-order": v2(">u2", numcodecs.BZ2(3), order="F"),
    "2-f-order": v2("<u2", numcodecs.Zstd(), order="F"),
    "2-zstd-nested": v2("<c8", numcodecs.Zstd(3), chunk_key_encoding={"name": "v2", "separator": "/"}),
    "2-blosc-bool": v2("|b1", numcodecs.Blosc("zstd", 3, -1)),
    **{f"2-blosc-{name}": v2("<u8", numcodecs.Blosc(name)) for name in ["blosclz", "lz4", "lz4hc", "zlib"]},
    "3-raw": v3("uint8", fill_value=255),
    "3-zstd": v3("float16", codecs.ZstdCodec(checksum=True)),
    "3-gzip-crc": v3("float64", [codecs.GzipCodec(), codecs.Crc32cCodec()], fill_value=1.5),
    "3-blosc": v3("int16", codecs.BloscCodec(cname="lz4", shuffle="bitshuffle")),
    "3-transposed": v3(filters=codecs.TransposeCodec(order=(2, 0, 1)), serializer=codecs.BytesCodec(endian="big")),
    "3-sharded": v3(serializer=sharding(), fill_value=9),
    "3-index-first": v3(serializer=sharding(index_location="start", index_codecs=[codecs.BytesCodec()])),
    "3-nested-shards": v3(serializer=sharding((4, 10, 8), [sharding((2, 5, 4))]), fill_value=9),
}
READ_BY_ZARR_PYTHON = {
    "2-lz4": v2("<u2", numcodecs.LZ4()),
    "2-lzma": v2("<u2", numcodecs.LZMA(preset=1)),
    "2-delta": v2(">i2", numcodecs.Zlib(), filters=numcodecs.Delta(">i2")),
    "2-shuffle-fletcher": v2("<u4", numcodecs.Fletcher32(), filters=[numcodecs.Shuffle(4), numcodecs.Zlib()]),
    "2-fletcher-odd": v2("u1", numcodecs.Fletcher32(), chunks=(3, 5, 7)),
    "3-delta-lz4": v3("int32", codecs.numcodecs.LZ4(), filters=codecs.numcodecs.Delta(dtype="<i4")),
    "3-compressed-shard": v3("uint16", codecs.GzipCodec(), serializer=sharding()),
}


def create(path, shape=SHAPE, chunks=CHUNKS, **options):
    """An array whose first chunks are written and whose last are absent, and its voxels."""
    array = zarr.create_array(path, shape=shape, chunks=chunks, **options)
    array[:, :, :16] = random_volume((*shape[:2], 16), array.dtype)
    return array[:].astype(array.dtype.newbyteorder("<"), order="C")


def open_tensorstore(path, **spec):
    driver = "zarr" if (path / ".zarray").exists() else "zarr3"
    return ts.open({"driver": driver, "kvstore": f"file://{path}", **spec}).result()


def write_runs(folder, model):
    """Overwrites runs of voxels that cross chunk edges and leave some chunks alone."""
    with open(folder / "volume.raw", "r+b") as file:
        for start, count in [(3, 40), (500, 700), (model.size - 20, 20)]:
            values = random_volume(count, model.dtype, seed=start)
            model.reshape(-1)[start : start + count] = values
            file.seek(start * model.itemsize)
            file.write(values.tobytes())


def edit(document, **fields):
    document.write_text(json.dumps(json.loads(document.read_text()) | fields))


def names_in(folder):
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


def test_every_codec_is_read_and_written(tmp_path, mount):
    root = tmp_path / "stores"
    models = {name: create(root / name, **options) for name, options in (READ_BY_BOTH | READ_BY_ZARR_PYTHON).items()}
    documents = {path: path.read_bytes() for name in [".zarray", "zarr.json"] for path in root.glob(f"*/{name}")}
    mounted = mount(root, "--rw")
    for name, model in models.items():
        np.testing.assert_array_equal(read_volume(mounted / name), model, name)
        write_runs(mounted / name, model)
    mounted.unmount()
    for name, model in models.items():
        np.testing.assert_array_equal(zarr.open_array(root / name)[:], model, name)
        if name in READ_BY_BOTH:
            np.testing.assert_array_equal(open_tensorstore(root / name).read().result(), model, name)
    assert documents == {path: path.read_bytes() for path in documents}


def test_every_numeric_dtype_in_either_byte_order(tmp_path, mount):
    root, models = tmp_path / "stores", {}
    for code in ["b1", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16"]:
        for order, endian in {"<": "little", ">": "big"}.items():
            three = v3(code, serializer=codecs.BytesCodec(endian=endian), fill_value=1)
            for version, options in {2: v2(order + code, fill_value=1), 3: three}.items():
                name = f"{version}-{code}-{endian}"
                models[name] = create(root / name, chunks=(7, 19, 16), **options)
    mounted = mount(root, "--rw")
    for name, model in models.items():
        np.testing.assert_array_equal(read_volume(mounted / name), model, name, strict=True)
        write_runs(mounted / name, model)
    mounted.unmount()
    for name, model in models.items():
        np.testing.assert_array_equal(zarr.open_array(root / name)[:], model, name)


@pytest.mark.parametrize("codec", ["2-raw", "3-sharded", "2-f-order", "2-zlib-big-endian"])
def test_hundreds_of_random_writes_match_a_model(tmp_path, mount, codec):
    store, rng = tmp_path / "a.zarr", np.random.default_rng(2)
    model = create(store, shape=(18, 39, 45), **READ_BY_BOTH[codec])
    flat, plane = model.reshape(-1).view("u1"), model[0].nbytes
    mounted = mount(store, "--rw")

    def assert_stored():
        np.testing.assert_array_equal(zarr.open_array(store)[:], model)
        np.testing.assert_array_equal(open_tensorstore(store).read().result(), model)

    for step in range(1, 301):
        z = int(rng.integers(len(model)))
        path, shown = (
            (mounted / f"z{z:04}.raw", flat[z * plane :][:plane]) if step % 3 else (mounted / "volume.raw", flat)
        )
        # Offsets and lengths are in bytes, so most writes start or end inside a voxel.
        start = int(rng.integers(len(shown)))
        run = slice(start, start + int(rng.integers(1, rng.choice([8, 300, plane]))))
        shown[run] = rng.integers(256, size=len(shown[run]), dtype="u1")
        if step % 7 == 0:
            mapped = np.memmap(path, "u1", "r+")
            mapped[run] = shown[run]
            mapped.flush()
            del mapped
        elif step % 50 == 1:
            path.write_bytes(shown.tobytes())
        with open(path, "r+b", buffering=0) as file:
            if step % 7 and step % 50 != 1:
                os.pwrite(file.fileno(), shown[run].tobytes(), start)
            if step % 60 == 0:
                os.fsync(file.fileno())
                assert_stored()
        z = int(rng.integers(len(model)))
        assert (mounted / f"z{z:04}.raw").read_bytes() == model[z].tobytes(), step
    mounted.unmount()
    assert_stored()


def test_transposing_before_sharding_still_codes_single_inner_chunks(tmp_path, mount):
    store = tmp_path / "a.zarr"
    chain = [codecs.TransposeCodec(order=(2, 0, 1)).to_dict(), sharding((8, 2, 5)).to_dict()]
    grid = {"name": "regular", "configuration": {"chunk_shape": CHUNKS}}
    metadata = json.loads(json.dumps({"shape": SHAPE, "data_type": "uint16", "chunk_grid": grid, "codecs": chain}))
    model = random_volume(SHAPE, "uint16")
    open_tensorstore(store, metadata=metadata, create=True).write(model).result()
    mounted = mount(store, "--rw")
    with open(mounted / "z0001.raw", "r+b", buffering=0) as file:
        file.write(b"\x07\0")
    model[1, 0, 0] = 7
    mounted.sync()
    assert mounted.status()["chunks_encoded"] == 1
    write_runs(mounted.path, model)
    np.testing.assert_array_equal(read_volume(mounted.path), model)
    mounted.unmount()
    np.testing.assert_array_equal(open_tensorstore(store).read().result(), model)


def test_lossy_filters_are_read_only(tmp_path, mount):
    filters = {
        "fixedscaleoffset": numcodecs.FixedScaleOffset(offset=0.1, scale=10.3, dtype="<f8", astype="<i2"),
        "quantize": numcodecs.Quantize(1, "<f8", "<f4"),
        "bitround": numcodecs.BitRound(4),
        "astype": numcodecs.AsType("<f4", "<f8"),
        "delta": numcodecs.Delta("<f8"),
    }
    root = tmp_path / "stores"
    models = {name: create(root / name, **v2("<f8", filters=codec)) for name, codec in filters.items()}
    mounted = mount(root, "--rw")
    for name, model in models.items():
        np.testing.assert_array_equal(read_volume(mounted / name), model, name)
        with pytest.raises(OSError) as raised:
            (mounted / name / "z0000.raw").write_bytes(model[1].tobytes())
        assert raised.value.errno in (errno.EROFS, errno.EACCES)
        assert f"'{name}' filter is lossy" in (mounted / name / ".info.json").read_text()


def test_a_damaged_chunk_fails_only_the_reads_that_touch_it(tmp_path, mount):
    damages = {"empty": lambda _: b"", "cut": lambda old: old[: len(old) // 2], "garbled": lambda old: old[:0:-1]}
    root, cases = tmp_path / "stores", {}
    for codec in ["2-raw", "2-blosc-lz4", "2-lz4", "2-lzma", "2-delta", "3-zstd", "3-gzip-crc", "3-sharded"]:
        for damage, spoil in damages.items():
            store = root / f"{codec}-{damage}"
            cases[store.name] = create(store, **(READ_BY_BOTH | READ_BY_ZARR_PYTHON)[codec])
            chunk = store / ("0.0.0" if codec[0] == "2" else "c/0/0/0")
            chunk.write_bytes(spoil(chunk.read_bytes()))
    mounted = mount(root, "--rw")
    for name, model in cases.items():
        assert_eio(mounted / name / "z0000.raw")
        assert (mounted / name / "z0004.raw").read_bytes() == model[4].tobytes()
    assert "3-sharded-cut/c/0/0/0" in json.dumps(mounted.status()["errors"])

    for name in ["2-lz4-cut", "3-sharded-cut"]:
        with open(mounted / name / "volume.raw", "r+b") as file:
            file.write(cases[name].tobytes())
    mounted.sync()
    for name in ["2-lz4-cut", "3-sharded-cut"]:
        np.testing.assert_array_equal(zarr.open_array(root / name)[:], cases[name])


@pytest.mark.parametrize("entry", [(2**40, 10), (64, 2**62), (2**64 - 2, 10), (0, 160), (256, 0)])
def test_a_bad_index_entry_fails_one_inner_chunk(tmp_path, mount, entry):
    plain = [codecs.BytesCodec()]
    model = create(tmp_path / "a", **v3(serializer=sharding(inner=plain, index_codecs=plain, index_location="start")))
    with open(tmp_path / "a/c/0/0/0", "r+b") as shard:
        shard.write(struct.pack("<QQ", *entry))
    mounted = mount(tmp_path / "a")
    assert_eio(mounted / "z0000.raw")
    assert "a/c/0/0/0" in mounted.status()["errors"][0]
    assert (mounted / "z0002.raw").read_bytes() == model[2].tobytes()


def test_small_chunks_that_expand_to_a_gibibyte_are_refused(tmp_path, mount):
    zeros = bytes(1 << 24)
    deflater = zlib.compressobj()
    first, again = (deflater.compress(zeros) + deflater.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    blosc = numcodecs.Blosc().encode(zeros)
    bombs = {
        "zlib": (numcodecs.Zlib(), first + again * 63),
        "blosc": (numcodecs.Blosc(), blosc[:4] + struct.pack("<I", 1 << 30) + blosc[8:]),
        "lz4": (numcodecs.LZ4(), struct.pack("<I", 1 << 30) + b"\x1f\0\x01\0" + b"\xff" * (2**30 // 255) + b"\0\0"),
    }
    for codec in [numcodecs.Zstd(), numcodecs.GZip(), numcodecs.BZ2(), numcodecs.LZMA(preset=0)]:
        bombs[codec.codec_id] = (codec, codec.encode(zeros) * 64)
    root = tmp_path / "stores"
    for name, (codec, bomb) in bombs.items():
        # Chunks are large enough that no bomb is turned away for its stored size alone.
        for suffix, filters in [("", None), ("-outer", numcodecs.Zlib())]:
            zarr.create_array(
                root / (name + suffix), shape=(2, 2), chunks=(2048, 1024), **v2("u2", codec, filters=filters)
            )
            (root / (name + suffix) / "0.0").write_bytes(bomb)
    mounted = mount(root)
    assert len(names_in(mounted.path)) == 2 * len(bombs)
    for name in names_in(mounted.path):
        assert_eio(mounted / name / "slice.raw")
    assert peak_memory(mounted) < 300 << 20


def test_bad_metadata_names_its_cause_and_hides_no_sibling(tmp_path, mount):
    def grid(*chunk_shape):
        return {"name": "regular", "configuration": {"chunk_shape": chunk_shape}}

    cases = [
        (2, {"chunks": [4, 0, 16]}, "above zero"),
        (2, {"chunks": [4, 10]}, "for each axis"),
        (2, {"chunks": [2**20] * 3}, "limit of 2147483648 bytes"),
        (2, {"shape": [2**40] * 3}, "limit of 9223372036854775807 bytes"),
        (2, {"shape": [2**64, 1, -1]}, "its shape"),
        (2, {"shape": [1] * 33, "chunks": [1] * 33}, "limit of 32 axes"),
        (2, {"dtype": "<M8[s]"}, "<M8[s]"),
        (2, {"fill_value": 70000}, "fill_value 70000"),
        (2, {"compressor": {"id": "imagecodecs_jpegxl"}}, "imagecodecs_jpegxl"),
        (2, {"filters": [{"id": "zlib"}] * 100}, "limit of 16"),
        (2, {"padding": " " * (65 << 20)}, "limit of 67108864"),
        (2, {"padding": [0] * 2_100_000}, "limit of 2000000 values"),
        (3, {"data_type": "bfloat16"}, "bfloat16"),
        (3, {"codecs": [{"name": "zfp"}]}, "zfp"),
        (3, {"codecs": [{"name": "transpose", "configuration": {"order": [0, 0, 1]}}, {"name": "bytes"}]}, "order"),
        (3, {"codecs": [sharding((3, 5, 8)).to_dict()]}, "chunk_shape"),
        (3, {"codecs": [sharding((1, 1, 1)).to_dict()], "chunk_grid": grid(2**40, 2**40, 4)}, "limit of 16777216"),
        (3, {"chunk_grid": grid(0, 1, 1)}, "above zero"),
        (3, {"chunk_grid": {"name": "rectilinear"}}, "rectilinear"),
        (3, {"storage_transformers": [{"name": "manifest"}]}, "manifest"),
        (3, {"future": {"must_understand": True}}, "future"),
        (3, {"zarr_format": 4}, "zarr_format is 4"),
        (3, '{"zarr_format": 3, "sha', "not valid JSON"),
        (3, "[" * 100_000, "not valid JSON"),
    ]
    root = tmp_path / "stores"
    model = create(root / "good", **v3())
    for number, (version, change, _) in enumerate(cases):
        zarr.create_array(root / str(number), shape=SHAPE, chunks=CHUNKS, dtype="u2", zarr_format=version)
        document = root / str(number) / (".zarray" if version == 2 else "zarr.json")
        if isinstance(change, str):
            document.write_text(change)
        else:
            edit(document, **change)
    mounted = mount(root)
    assert len(names_in(mounted.path)) == len(cases) + 1
    for number, (_, _, cause) in enumerate(cases):
        error = info_of(mounted / str(number))["error"]
        assert cause in error and str(root / str(number)) in error
    np.testing.assert_array_equal(read_volume(mounted / "good"), model)


def multiscale(path, version):
    """A two-level image with nested level paths, and the voxels of its second level."""
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "ZYX"]
    transforms = [{"type": "scale", "scale": [2, 0.5, 0.25]}, {"type": "translation", "translation": [1, 2, 3]}]
    levels = [{"path": f"scale{level}/image", "coordinateTransformations": transforms} for level in range(2)]
    ome = {"multiscales": [{"axes": axes, "datasets": levels}]}
    zarr.create_group(path, zarr_format=version, attributes={"ome": ome} if version == 3 else ome)
    return [create(path / level["path"], dtype="u2", zarr_format=version) for level in levels][1]


@pytest.mark.parametrize("version", [2, 3])
def test_edited_metadata_and_a_source_inside_a_store_keep_the_calibration(tmp_path, mount, version):
    store = tmp_path / "mön 1.zarr"
    model = multiscale(store, version)
    for document in [*store.rglob(".z*"), *store.rglob("zarr.json")]:
        fields = dict(reversed(json.loads(document.read_text()).items()))
        fields.get("attributes", fields)["gain"] = [np.nan, -np.inf]
        document.write_text(json.dumps(fields, indent="\t"), encoding="utf-8-sig", newline="\r\n")
    mounted = mount(store / "scale1/image")
    info = info_of(mounted.path)
    assert (info["axes"], info["voxel_size"], info["origin"]) == (list("zyx"), [2, 0.5, 0.25], [1, 2, 3])
    np.testing.assert_array_equal(read_volume(mounted.path), model)


def test_calibration_that_cannot_be_used_is_a_warning(tmp_path, mount):
    mistakes = {"not valid JSON": ("]}]}", "],}]}"), "coordinateTransformations": ("0.25", '"0.25"')}
    for cause, (right, wrong) in mistakes.items():
        model = multiscale(tmp_path / "stores" / cause, 2)
        document = tmp_path / "stores" / cause / ".zattrs"
        document.write_text(json.dumps(json.loads(document.read_text())).replace(right, wrong))
    mounted = mount(tmp_path / "stores")
    for cause in mistakes:
        info = info_of(mounted / cause / "scale1/image")
        assert cause in info["warning"].replace(f"stores/{cause}", "") and info["voxel_size"] == [None] * 3
        np.testing.assert_array_equal(read_volume(mounted / cause / "scale1/image"), model)


def test_a_wrong_chunk_shape_is_quoted_as_it_is_stored(tmp_path):
    create(tmp_path / "a", dtype="u2", zarr_format=2)
    document = tmp_path / "a/.zarray"
    for chunks in ([0, 2, 2], [4, 4]):
        document.write_text(json.dumps(json.loads(document.read_text()) | {"chunks": chunks}))
        assert str(chunks) in slicefs("info", tmp_path).stdout


def test_axis_names_from_every_convention_are_safe_in_file_names(tmp_path, mount):
    root = tmp_path / "stores"
    create(root / "unsafe", **v3(dimension_names=["../Tilt Angle\n", "x", "X"]))
    create(root / "xarray", **v2(attributes={"_ARRAY_DIMENSIONS": ["time", "lat", "lon"]}))
    old = {"multiscales": [{"version": "0.3", "axes": ["t", "y", "x"], "datasets": [{"path": "0"}]}]}
    zarr.create_group(root / "ome03", zarr_format=2, attributes=old)
    create(root / "ome03/0", **v2())
    mounted = mount(root)
    assert info_of(mounted / "unsafe")["axes"] == ["tilt_angle", "x", "d0"]
    for path, first in [("unsafe", "tilt_angle0000.raw"), ("xarray", "time0000.raw"), ("ome03/0", "t0000.raw")]:
        assert names_in(mounted / path)[0] == first
        assert len((mounted / path / first).read_bytes()) == 19 * 29 * 2


def zip_up(folder, target, method):
    with zipfile.ZipFile(target, "w", method) as archive:
        for path in sorted(folder.rglob("*")):
            archive.write(path, path.relative_to(folder))


def test_a_plain_folder_of_mixed_stores_zips_links_and_strays(tmp_path, mount):
    root = tmp_path / "disk"
    image = multiscale(root / "2019/image.zarr", 2)
    sharded = create(tmp_path / "loose/vol", **v3(serializer=sharding()))
    zip_up(tmp_path / "loose", root / "stored.zarr.zip", zipfile.ZIP_STORED)
    zip_up(tmp_path / "loose", root / "Deflated.ZIP", zipfile.ZIP_DEFLATED)
    with zipfile.ZipFile(root / "papers.zip", "w") as archive:
        archive.writestr("paper.txt", "no store")
    (root / "cut.zarr.zip").write_bytes((root / "stored.zarr.zip").read_bytes()[:2000])
    n5 = {"driver": "n5", "kvstore": f"file://{root}/old.n5"}
    ts.open(n5, create=True, dtype="uint16", shape=SHAPE[::-1]).result().write(image.T).result()
    for stray in ["notes.txt", ".DS_Store", "._old.n5", "info", "attributes.json", "2019/image.zarr/Thumbs.db"]:
        (root / stray).write_text("stray")
    (root / "2019/up").symlink_to(root)
    (root / "linked").symlink_to(tmp_path / "loose")
    (root / "dangling").symlink_to(tmp_path / "nowhere")

    mounted = mount(root, "--rw")
    assert names_in(mounted.path) == ["2019", "Deflated.ZIP", "cut.zarr.zip", "linked", "old.n5", "stored.zarr.zip"]
    assert names_in(mounted / "2019") == ["image.zarr"]
    assert names_in(mounted / "2019/image.zarr") == ["scale0", "scale1"]
    for path in ["2019/image.zarr/scale1/image", "old.n5"]:
        np.testing.assert_array_equal(read_volume(mounted / path), image)
    for path in ["stored.zarr.zip/vol", "Deflated.ZIP/vol", "linked/vol"]:
        np.testing.assert_array_equal(read_volume(mounted / path), sharded)
    assert "cut.zarr.zip" in info_of(mounted / "cut.zarr.zip")["error"]
    with pytest.raises(OSError) as raised:
        (mounted / "stored.zarr.zip/vol/z0000.raw").write_bytes(sharded[1].tobytes())
    assert raised.value.errno in (errno.EROFS, errno.EACCES)
    assert slicefs("cat", root / "stored.zarr.zip/vol", "z0003.raw", text=False).stdout == sharded[3].tobytes()


def test_a_flipped_bit_in_a_zip_is_an_error(tmp_path, mount):
    create(tmp_path / "a", **v2())
    zip_up(tmp_path / "a", tmp_path / "a.zip", zipfile.ZIP_STORED)
    data = bytearray((tmp_path / "a.zip").read_bytes())
    data[data.index((tmp_path / "a/0.0.0").read_bytes())] ^= 1
    (tmp_path / "a.zip").write_bytes(data)
    assert_eio(mount(tmp_path / "a.zip") / "z0000.raw")


def test_nesting_has_a_limit(tmp_path, mount):
    deep = Path(*["g"] * 63)
    model = create(tmp_path / "store" / deep / "a", **v3())
    create(tmp_path / "store" / deep / "g/a", **v3())
    mounted = mount(tmp_path / "store")
    np.testing.assert_array_equal(read_volume(mounted / deep / "a"), model)
    assert "limit of 64" in info_of(mounted / deep / "g/a")["error"]


def test_a_source_without_a_store_says_so(tmp_path):
    (tmp_path / "images/day1").mkdir(parents=True)
    (tmp_path / "images/day1/a.tif").touch()
    for source, cause in [("missing", "no such store"), ("images", "slicefs import"), ("images/day1/a.tif", "a file")]:
        message = slicefs("info", tmp_path / source, status=1).stderr
        assert cause in message and source in message and message.count("\n") == 1
