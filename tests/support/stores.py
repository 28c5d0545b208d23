"""Builds and reads stores of every format without slicefs.

`make_FORMAT(path, array, ...)` writes a store and returns the directory of its dataset, which is
also the dataset's place below a mount of the store. `read(directory)` gives that dataset's voxels.
Arrays and lists are slowest axis first, as a mount shows them.
"""

import errno
import gzip
import io
import itertools
import json
import pickle
import re
import struct
import zlib
from functools import partial
from pathlib import Path

import lz4.block
import lz4.frame
import numpy as np
import pytest
import tensorstore as ts
import wkw
import xxhash
from PIL import Image

PROPERTIES = "datasource-properties.json"


def load(path):
    return json.loads(path.read_text("utf-8-sig"))


def save(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))


def info_of(folder):
    return load(folder / ".info.json")


def assert_eio(file):
    with pytest.raises(OSError) as raised:
        file.read_bytes()
    assert raised.value.errno == errno.EIO, file


def peak_memory(mounted):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{mounted.pid}/status").read_text())[1]) << 10


def boxes(shape, chunks):
    """The index of each chunk, and its slices within the array."""
    for index in itertools.product(*(range(-(-size // chunk)) for size, chunk in zip(shape, chunks, strict=True))):
        yield index, tuple(slice(i * c, min(i * c + c, s)) for i, c, s in zip(index, chunks, shape, strict=True))


def chunk_files(directory):
    """The stored objects of a dataset: chunks, shards or cubes."""
    metadata = {"zarr.json", "attributes.json", "info.json", "header.wkw"}
    return sorted(
        file
        for file in directory.rglob("*")
        if file.is_file()
        and file.name not in metadata
        and not file.name.endswith(".__lock")
        and not any(part.startswith(".") for part in file.relative_to(directory).parts)
    )


def _tensorstore(driver, path, create=False, **spec):
    return ts.open(
        {"driver": driver, "kvstore": {"driver": "file", "path": f"{path}/"}, **spec}, create=create
    ).result()


def open_tensorstore(directory):
    """A Zarr, N5 or precomputed dataset as a writable TensorStore, with the axes of a mount."""
    if (directory / "zarr.json").exists():
        return _tensorstore("zarr3", directory)
    if (directory / ".zarray").exists():
        return _tensorstore("zarr", directory)
    if (directory / "attributes.json").exists():
        return _tensorstore("n5", directory).T
    store = _tensorstore("neuroglancer_precomputed", directory.parent, scale_metadata={"key": directory.name}).T
    return (store[0] if store.shape[0] == 1 else store).translate_to[0]


def make_zarr2(path, array, chunks=(4, 8, 8), compressor="zlib"):
    metadata = {"shape": array.shape, "chunks": chunks, "dtype": array.dtype.str, "fill_value": 0}
    metadata["compressor"] = compressor and {"id": compressor, "level": 1}
    _tensorstore("zarr", path, create=True, metadata=metadata).write(array).result()
    return path


def make_zarr3(path, array, chunks=(4, 8, 8), shards=None, compressor="zstd"):
    codecs = [{"name": "bytes", "configuration": {"endian": "little"}}]
    codecs += [{"name": compressor, "configuration": {"level": 1}}] if compressor else []
    if shards:
        codecs = [{"name": "sharding_indexed", "configuration": {"chunk_shape": chunks, "codecs": codecs}}]
    grid = {"name": "regular", "configuration": {"chunk_shape": shards or chunks}}
    metadata = {"shape": array.shape, "data_type": array.dtype.name, "chunk_grid": grid, "codecs": codecs}
    _tensorstore("zarr3", path, create=True, metadata=metadata).write(array).result()
    return path


def make_sharded_zarr3(path, array, chunks=(4, 8, 8)):
    return make_zarr3(path, array, chunks, shards=[2 * chunk for chunk in chunks])


def make_n5(path, array, chunks=(4, 8, 8), compression=None, **attributes):
    """Edge blocks are padded, as tensorstore writes them."""
    metadata = {"dimensions": array.shape[::-1], "blockSize": chunks[::-1], "dataType": array.dtype.name}
    metadata |= {"compression": compression or {"type": "gzip"}, **attributes}
    _tensorstore("n5", path, create=True, metadata=metadata).T.write(array).result()
    return path


def _java_checksum(raw):
    return xxhash.xxh32_intdigest(raw, 0x9747B28C) & 0x0FFFFFFF


def _java_lz4(raw, block_size):
    level = max(0, (block_size - 1).bit_length() - 10)
    records = []
    for start in range(0, len(raw), block_size):
        piece = raw[start : start + block_size]
        packed = lz4.block.compress(piece, store_size=False)
        records.append(struct.pack("<BIII", 0x20 | level, len(packed), len(piece), _java_checksum(piece)) + packed)
    return b"".join(b"LZ4Block" + record for record in [*records, struct.pack("<BIII", 0x10 | level, 0, 0, 0)])


def _expand_java_lz4(stream):
    raw = b""
    while True:
        magic, method, stored, size, checksum = struct.unpack_from("<8sBIII", stream)
        data, stream = stream[21 : 21 + stored], stream[21 + stored :]
        assert magic == b"LZ4Block" and size <= 1024 << (method & 15)
        if size == 0:
            assert (method >> 4, stored, checksum, stream) == (1, 0, 0, b"")
            return raw
        piece = data if method >> 4 == 1 else lz4.block.decompress(data, size)
        assert (len(piece), _java_checksum(piece)) == (size, checksum)
        raw += piece


def make_n5_lz4(path, array, chunks=(4, 8, 8), dialect="java", block_size=None):
    """`dialect` is `java` or `z5py`. Edge blocks are truncated, as both write them."""
    block_size = block_size or (256 if dialect == "java" else 6)
    attributes = {"dimensions": array.shape[::-1], "blockSize": chunks[::-1], "dataType": array.dtype.name}
    save(path / "attributes.json", attributes | {"compression": {"type": "lz4", "blockSize": block_size}})
    for index, box in boxes(array.shape, chunks):
        raw = array[box].astype(array.dtype.newbyteorder(">")).tobytes()
        payload = _java_lz4(raw, block_size) if dialect == "java" else lz4.block.compress(raw, store_size=False)
        file = path.joinpath(*map(str, index[::-1]))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(struct.pack(f">HH{array.ndim}I", 0, array.ndim, *array[box].shape[::-1]) + payload)
    return path


def read_n5_lz4(directory, dialect=None):
    """Every block has to be in `dialect`, which by default follows from the compression's `blockSize`."""
    attributes = load(directory / "attributes.json")
    dialect = dialect or ("java" if attributes["compression"]["blockSize"] >= 64 else "z5py")
    array = np.zeros(attributes["dimensions"][::-1], attributes["dataType"])
    for index, box in boxes(array.shape, attributes["blockSize"][::-1]):
        file = directory.joinpath(*map(str, index[::-1]))
        if file.exists():
            header = struct.pack(f">HH{array.ndim}I", 0, array.ndim, *array[box].shape[::-1])
            assert file.read_bytes().startswith(header)
            payload = file.read_bytes()[len(header) :]
            raw = _expand_java_lz4(payload) if dialect == "java" else lz4.block.decompress(payload, array[box].nbytes)
            array[box] = np.frombuffer(raw, array.dtype.newbyteorder(">")).reshape(array[box].shape)
    return array


def sharding(hash="murmurhash3_x86_128", encoding="gzip", preshift_bits=1, minishard_bits=1, shard_bits=1):
    return {
        "@type": "neuroglancer_uint64_sharded_v1",
        "hash": hash,
        "preshift_bits": preshift_bits,
        "minishard_bits": minishard_bits,
        "shard_bits": shard_bits,
        "minishard_index_encoding": encoding,
        "data_encoding": encoding,
    }


def make_precomputed(path, array, chunks=(4, 8, 8), encoding="raw", offset=(0, 0, 0), gz=False, **scale):
    """`array` is z, y, x or c, z, y, x. `gz` names and compresses chunks as cloud-volume does."""
    volume = {"type": "image", "data_type": array.dtype.name, "num_channels": len(array) if array.ndim == 4 else 1}
    scale = {"key": "s0", "resolution": [4, 6, 40], "encoding": encoding, "size": array.shape[:-4:-1], **scale}
    scale |= {"chunk_size": chunks[::-1], "voxel_offset": offset[::-1]}
    if encoding == "compressed_segmentation":
        scale.setdefault("compressed_segmentation_block_size", [4, 3, 2])
    _tensorstore("neuroglancer_precomputed", path, create=True, multiscale_metadata=volume, scale_metadata=scale)
    directory = path / scale["key"]
    open_tensorstore(directory).write(array).result()
    for file in chunk_files(directory) if gz else []:
        file.with_name(file.name + ".gz").write_bytes(gzip.compress(file.read_bytes()))
        file.unlink()
    return directory


def _read_precomputed_gz(directory):
    """tensorstore would take `.gz` chunks for absent ones, so it is given their content under bare names."""
    context = ts.Context()
    copy = ts.KvStore.open("memory://", context=context).result()
    copy["info"] = (directory.parent / "info").read_bytes()
    for file in chunk_files(directory):
        copy[f"{directory.name}/{file.stem}"] = gzip.decompress(file.read_bytes())
    spec = {"driver": "neuroglancer_precomputed", "kvstore": "memory://", "scale_metadata": {"key": directory.name}}
    array = ts.open(spec, context=context).result().T.read().result()
    return array[0] if len(array) == 1 else array


def make_wkw(path, array, block=4, blocks=4, block_type="raw", offset=(0, 0, 0), layer="color", **keys):
    """`array` is z, y, x or c, z, y, x. A cube has `blocks` blocks a side. `keys` go into the layer's properties."""
    voxels = array.reshape(-1, *array.shape[-3:])
    header = wkw.Header(
        array.dtype.type,
        num_channels=len(voxels),
        block_len=block,
        file_len=blocks,
        block_type=["raw", "lz4", "lz4hc"].index(block_type) + 1,
    )
    directory = path / layer / "1"
    # The library writes compressed cubes only whole.
    side = block * blocks
    padding = [(at % side, -(at + size) % side) for at, size in zip(offset, voxels.shape[1:], strict=True)]
    padded = np.pad(voxels, [(0, 0), *padding]).transpose(0, 3, 2, 1)
    with wkw.Dataset.create(str(directory), header) as dataset:
        dataset.write([at - at % side for at in offset[::-1]], np.asfortranarray(padded))
    box = {"topLeft": offset[::-1]} | dict(zip(["depth", "height", "width"], voxels.shape[1:], strict=True))
    entry = {"name": layer, "category": "color", "dataFormat": "wkw", "boundingBox": box, "mags": [{"mag": [1, 1, 1]}]}
    scale = {"factor": [4, 6, 40], "unit": "nanometer"}
    save(path / PROPERTIES, {"id": {"name": path.name, "team": ""}, "scale": scale, "dataLayers": [entry | keys]})
    return directory


def read_wkw(directory, offset=None, shape=None):
    """A box of mag 1, by default the layer's."""
    if offset is None:
        layers = load(directory.parent.parent / PROPERTIES)["dataLayers"]
        box = next(layer for layer in layers if layer["name"] == directory.parent.name)["boundingBox"]
        offset, shape = box["topLeft"][::-1], (box["depth"], box["height"], box["width"])
    with wkw.Dataset.open(str(directory)) as dataset:
        array = dataset.read(offset[::-1], shape[::-1]).transpose(0, 3, 2, 1)
    return np.ascontiguousarray(array[0] if len(array) == 1 else array)


HUB_CODECS = {
    "default": (bytes, bytes),
    "gzip": (gzip.compress, gzip.decompress),
    "zlib": (zlib.compress, zlib.decompress),
    "lz4": (lz4.frame.compress, lz4.frame.decompress),
}


def _hub_file(directory, box):
    return directory / "chunks" / "_".join(f"{axis.start}-{axis.stop}" for axis in box)


def _image_file(pixels, kind):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind)
    return file.getvalue()


def make_hub(path, array, chunks=(4, 8, 8), compress="zlib", protocol=4, **keys):
    info = {"shape": array.shape, "chunk_shape": chunks, "dtype": array.dtype.str, "compress": compress}
    save(path / "info.json", info | {"compresslevel": 0.5, **keys})
    (path / "chunks").mkdir()
    for _, box in boxes(array.shape, chunks):
        voxels = np.pad(array[box], [(0, full - size) for full, size in zip(chunks, array[box].shape, strict=True)])
        chunk = {"shape": voxels.shape, "dtype": str(array.dtype)}
        if compress in HUB_CODECS:
            chunk["data"] = HUB_CODECS[compress][0](voxels.tobytes())
        else:
            chunk["images"] = [_image_file(pixels, compress) for pixels in voxels.reshape(-1, *chunks[-3:])]
        _hub_file(path, box).write_bytes(pickle.dumps(chunk, protocol))
    return path


def read_hub(directory):
    info = load(directory / "info.json")
    array = np.zeros(info["shape"], info["dtype"])
    for _, box in boxes(array.shape, info["chunk_shape"]):
        if not _hub_file(directory, box).exists():
            continue
        chunk = pickle.loads(_hub_file(directory, box).read_bytes())
        assert (chunk["shape"], chunk["dtype"]) == (tuple(info["chunk_shape"]), str(array.dtype))
        if info["compress"] in HUB_CODECS:
            voxels = np.frombuffer(HUB_CODECS[info["compress"]][1](chunk["data"]), chunk["dtype"])
        else:
            voxels = np.stack([Image.open(io.BytesIO(file), formats=[info["compress"]]) for file in chunk["images"]])
        array[box] = voxels.reshape(chunk["shape"])[tuple(map(slice, array[box].shape))]
    return array


def read(directory):
    """A dataset of any format, by that format's own library where there is one."""
    if (directory / "header.wkw").exists():
        return read_wkw(directory)
    if (directory / "info.json").exists():
        return read_hub(directory)
    if (directory / "attributes.json").exists() and load(directory / "attributes.json")["compression"]["type"] == "lz4":
        return read_n5_lz4(directory)
    if any(directory.glob("*.gz")):
        return _read_precomputed_gz(directory)
    return open_tensorstore(directory).read().result()


# One builder for each way of storing objects. Each takes a path and a z, y, x array.
FORMATS = {
    "zarr2": make_zarr2,
    "zarr3": make_zarr3,
    "zarr3-sharded": make_sharded_zarr3,
    "n5": make_n5,
    "wkw-raw": make_wkw,
    "wkw-lz4": partial(make_wkw, block_type="lz4"),
    "precomputed": make_precomputed,
    "precomputed-gz": partial(make_precomputed, gz=True),
    "precomputed-sharded": partial(make_precomputed, sharding=sharding()),
    "hub": make_hub,
}
