"""Writes the layouts of Imaris and BigDataViewer with h5py, and looks at what a mount shows."""

import errno
import json

import h5py
import numpy as np
import pytest


def info_of(folder):
    return json.loads((folder / ".info.json").read_text())


def assert_unreadable(path, code=errno.EIO):
    with pytest.raises(OSError) as caught:
        path.read_bytes()
    assert caught.value.errno == code


def set_texts(group, **values):
    for name, value in values.items():
        group.attrs[name] = np.frombuffer(str(value).encode(), "S1")


def write_imaris(path, levels, channels=()):
    """`levels` are t,c,z,y,x arrays. The image spans 0..40, 0..30 and 10..30 um along x, y and z."""
    with h5py.File(path, "w") as file:
        for number, level in enumerate(levels):
            for t, c in np.ndindex(level.shape[:2]):
                group = file.create_group(f"DataSet/ResolutionLevel {number}/TimePoint {t}/Channel {c}")
                padded = np.pad(level[t, c], [(0, 8 - length % 8) for length in level.shape[2:]], constant_values=9)
                group.create_dataset("Data", data=padded, chunks=(4, 8, 8), compression="gzip")
                set_texts(group, **dict(zip(["ImageSizeZ", "ImageSizeY", "ImageSizeX"], level.shape[2:], strict=True)))
        image = file.create_group("DataSetInfo/Image")
        set_texts(image, Unit="um", ExtMin0=0, ExtMax0=40, ExtMin1=0, ExtMax1=30, ExtMin2=10, ExtMax2=30)
        for number, texts in enumerate(channels):
            set_texts(file.create_group(f"DataSetInfo/Channel {number}"), **texts)


def write_big_data_viewer(stem, views, time_points):
    """`views` maps time points to the z,y,x arrays of setup 0. Gives the path of the XML file."""
    with h5py.File(stem.with_suffix(".h5"), "w") as file:
        file["s00/resolutions"] = [[1.0, 1.0, 1.0]]
        for t, view in views.items():
            file.create_dataset(f"t{t:05}/s00/0/cells", data=view.view("i2"), chunks=(2, 4, 4), scaleoffset=0)
    stem.with_suffix(".xml").write_text(
        f"""<?xml version="1.0" encoding="UTF-8"?>
<SpimData version="0.2"><BasePath type="relative">.</BasePath><SequenceDescription>
<ImageLoader format="bdv.hdf5"><hdf5 type="relative">{stem.name}.h5</hdf5></ImageLoader>
<ViewSetups><ViewSetup><id>0</id><name>GFP &amp; more</name>
<voxelSize><unit>µm</unit><size>0.25 0.5 2</size></voxelSize></ViewSetup></ViewSetups>
<Timepoints type="pattern"><integerpattern>{time_points}</integerpattern></Timepoints>
</SequenceDescription></SpimData>""",
        encoding="utf-8-sig",
    )
    return stem.with_suffix(".xml")
