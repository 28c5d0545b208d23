"""Debian's ImageJ, under Xvfb, opens and saves through a mount."""

import json
import shlex

import numpy as np
import pytest
import tifffile
from support.harness import BINARY, Mount, is_mounted, random_volume, read_volume, run, slicefs
from support.layouts import CHANNELS, calibrated, pyramid, sparse_past_4_gib
from support.programs import imagej_macro
from support.views import assert_same

SHAPE = (4, 20, 30)

# Prints what ImageJ makes of the open image, with the calibrated values of `rows` rows of each plane from `first` on.
REPORT = r"""
function report(label, first, rows) {
    getDimensions(width, height, channels, slices, frames);
    getVoxelSize(dx, dy, dz, unit);
    x = 0; y = 0; z = 0;
    toScaled(x, y, z);
    line = "{\"label\": \"" + label + "\", \"virtual\": " + is("Virtual Stack") + ", \"unit\": \"" + unit + "\"";
    line += ", \"shape\": [" + frames + "," + slices + "," + channels + "," + height + "," + width + "]";
    line += ", \"step\": [" + dx + "," + dy + "," + dz + "], \"origin\": [" + x + "," + y + "," + z + "]";
    line += ", \"interval\": " + Stack.getFrameInterval() + ", \"pixels\": [";
    for (plane = first; plane <= nSlices; plane++) {
        setSlice(plane);
        for (row = height - minOf(rows, height); row < height; row++) {
            values = "";
            for (column = 0; column < width; column++) {
                if (bitDepth == 24) value = getPixel(column, row) & 0xffffff; else value = getValue(column, row);
                values += d2s(value, 3) + ",";
            }
            line += values;
        }
    }
    print(substring(line, 0, lengthOf(line) - 1) + "]}");
    close();
}
function channel(label, number) {
    if (is("hyperstack")) Stack.setChannel(number);
    getMinAndMax(low, high);
    getLut(reds, greens, blues);
    line = "{\"label\": \"" + label + "\", \"name\": \"" + replace(getInfo("slice.label"), "\"", "'");
    line += "\", \"range\": [" + low + "," + high + "]";
    print(line + ", \"color\": [" + reds[255] + "," + greens[255] + "," + blues[255] + "]}");
}
function whole(label) { report(label, 1, getHeight); }
"""


@pytest.fixture
def imagej(tmp_path):
    """Runs a macro, and returns its reports by label."""

    def run_macro(macro):
        printed = imagej_macro(REPORT + macro, tmp_path)
        reports = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
        return {report["label"]: report for report in reports}

    return run_macro


def pixels(report):
    return np.reshape(report["pixels"], report["shape"]).squeeze()


def volumes(folder):
    """Calibrated images of each type that ImageJ has, with values that it prints exactly."""
    voxels = {dtype: random_volume(SHAPE, dtype) for dtype in ["uint8", "uint16", "int16"]}
    voxels["float32"] = voxels["int16"].astype("float32") / 8
    return voxels, {dtype: calibrated(folder / dtype, each) for dtype, each in voxels.items()}


def test_opens_volumes_and_folders_with_their_calibration(tmp_path, mount, imagej):
    voxels, _ = volumes(tmp_path / "stores")
    series = random_volume((2, 3, *SHAPE), "uint8")
    calibrated(tmp_path / "stores/series", series, "tczyx")
    last = random_volume((1000, 1030), "uint16")
    sparse_past_4_gib(tmp_path / "stores/large", last)
    for dtype in ["uint16", "int16"]:
        pyramid(tmp_path / f"stores/stained-{dtype}", [random_volume((3, *SHAPE), dtype)], "czyx", channels=CHANNELS)
    root = mount(tmp_path / "stores").path
    routes = {
        "volume": 'open("{}/volume.tif")',
        "virtual volume": 'run("TIFF Virtual Stack...", "open={}/volume.tif")',
        "virtual folder": 'File.openSequence("{}/tif/", "virtual")',
        "folder": 'File.openSequence("{}/menu/tif/")',
    }
    raw = "image=[16-bit Unsigned] width=30 height=20"
    reports = imagej(
        "".join(
            f'{command.format(root / dtype / "0")}; whole("{dtype} {route}");\n'
            for dtype in voxels
            for route, command in routes.items()
        )
        + f"""
        open("{root}/uint16/0/z0002.tif"); whole("slice");
        open("{root}/uint16/0/spacing_13.48A/volume.tif"); whole("declared");
        open("{root}/uint16/0/yz/volume.tif"); whole("side");
        run("Raw...", "open={root}/uint16/0/z0000.raw {raw} little-endian open"); whole("raw slices");
        run("Raw...", "open={root}/uint16/0/be/z0000.raw {raw} open use"); whole("virtual raw slices");
        run("Raw...", "open={root}/uint16/0/volume.raw {raw} number=4 little-endian use"); whole("raw volume");
        open("{root}/series/0/volume.tif"); whole("series");
        open("{root}/series/0/t_1+rgb/volume.tif"); whole("colour");
        run("TIFF Virtual Stack...", "open={root}/large/0/volume.imagej.tif"); report("large", 2100, 2);
        open("{root}/stained-uint16/0/volume.tif"); for (c = 0; c < 3; c++) channel("channel " + c, c + 1); close();
        open("{root}/stained-int16/0/volume.tif"); channel("signed", 2); close();
        open("{root}/stained-int16/0/c_1/volume.tif"); channel("alone", 1); close();
        """
    )
    for dtype, expected in voxels.items():
        for route in routes:
            report = reports[f"{dtype} {route}"]
            assert np.array_equal(pixels(report), expected), (dtype, route)
            assert report["virtual"] == ("virtual" in route)
            calibration = (report["step"], report["unit"], report["origin"])
            assert calibration == ([0.25, 0.5, 2], "µm", [1.5, -4, 10]), (dtype, route)
    assert np.array_equal(pixels(reports["slice"]), voxels["uint16"][2])
    assert (reports["slice"]["step"], reports["slice"]["origin"]) == ([0.25, 0.5, 2], [1.5, -4, 14])
    assert (reports["declared"]["step"], reports["declared"]["unit"]) == ([13.48] * 3, "Å")
    assert np.array_equal(pixels(reports["side"]), voxels["uint16"].transpose(2, 0, 1))
    assert reports["side"]["step"] == [0.5, 2, 0.25]
    for label in ["raw slices", "virtual raw slices", "raw volume"]:
        assert np.array_equal(pixels(reports[label]), voxels["uint16"]), label
    assert np.array_equal(pixels(reports["series"]), series.swapaxes(1, 2))
    assert reports["series"]["interval"] == 3
    assert np.array_equal(pixels(reports["colour"]), np.tensordot([65536, 256, 1], series[1], 1))
    assert (reports["large"]["shape"], reports["large"]["step"]) == ([1, 2100, 1, 1000, 1030], [0.25, 0.5, 2])
    assert reports["large"]["pixels"] == last[-2:].ravel().tolist()
    for number, (name, color, ends) in enumerate(CHANNELS):
        report = reports[f"channel {number}"]
        # ImageJ keeps only the low byte of a letter beyond Latin-1.
        assert report["name"] == name.replace('"', "'").replace("核", chr(ord("核") & 255))
        assert (bytes(report["color"]), tuple(report["range"])) == (bytes.fromhex(color), ends)
    for label in ["signed", "alone"]:
        assert (reports[label]["name"], tuple(reports[label]["range"])) == (
            reports["channel 1"]["name"],
            CHANNELS[1][2],
        )


@pytest.mark.parametrize("flags", [[], ["--buffered"]], ids=["direct", "buffered"])
def test_saves_reach_the_store(tmp_path, mount, imagej, flags):
    voxels, arrays = volumes(tmp_path / "stores")
    voxels["series"] = random_volume((2, 3, *SHAPE), "uint8")
    arrays["series"] = calibrated(tmp_path / "stores/series", voxels["series"], "tczyx")
    voxels["labels"] = voxels["uint16"].astype("uint64")
    arrays["labels"] = calibrated(tmp_path / "stores/labels", voxels["labels"])
    mounted = mount(tmp_path / "stores", "--rw", *flags)
    macro = f"""
    File.openSequence("{mounted.path}/uint16/0/tif/"); run("Flip Horizontally", "stack");
    run("Image Sequence... ", "dir={mounted.path}/uint16/0/tif/ format=TIFF use"); close();
    """
    voxels["uint16"] = voxels["uint16"][..., ::-1]
    for dtype in ["uint8", "uint16", "int16", "float32"]:
        folder, expected = mounted / dtype / "0", voxels[dtype]
        macro += f"""
        open("{folder}/volume.tif"); run("Flip Vertically", "stack"); run("Save"); close();
        open("{folder}/tif/z0001.tif"); makeRectangle(3, 2, 10, 5); run("Set...", "value=77"); run("Save"); close();
        open("{folder}/z0002.tif"); run("Flip Horizontally"); saveAs("Raw Data", "{folder}/be/z0002.raw"); close();
        File.openSequence("{folder}/tif/", "virtual"); setSlice(4); run("Duplicate...", " ");
        saveAs("Tiff", "{folder}/tif/z0000.tif"); close("*");
        """
        expected[:] = expected[:, ::-1].copy()
        expected[1, 2:7, 3:13] = 77
        expected[2] = expected[2, :, ::-1].copy()
        expected[0] = expected[3]
    macro += f"""
    open("{mounted.path}/series/0/volume.tif"); run("Flip Vertically", "stack"); run("Save"); close();
    open("{mounted.path}/series/0/rgb/t0001_z0002.tif"); run("Invert"); run("Save"); close();
    open("{mounted.path}/labels/0/as_uint16/z0003.tif"); setPixel(5, 6, 60000); run("Save"); close();
    """
    voxels["series"] = voxels["series"][..., ::-1, :]
    voxels["series"][1, :, 2] ^= 255
    voxels["labels"][3, 6, 5] = 60000
    imagej(macro)
    mounted.unmount()
    for name, expected in voxels.items():
        assert_same(arrays[name][...], expected, name)


def test_what_the_demo_suggests_works(tmp_path, monkeypatch, imagej):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    mounted = Mount(tmp_path / "my demo")
    try:
        advice = slicefs("demo", mounted.path).stdout
        mounted.pid = mounted.status()["pid"]
        voxels = read_volume(mounted / "0")
        commands = [line.strip() for line in advice.splitlines() if line.startswith("  ")]
        assert shlex.split(commands[-1]) == [BINARY, "unmount", str(mounted.path)]
        (viewer,) = [command for command in commands if command.startswith("imagej ")]
        report = imagej(f'open("{shlex.split(viewer)[-1]}"); report("demo", nSlices, 1);')["demo"]
        assert (report["pixels"], report["step"]) == (voxels[-1, -1].tolist(), [0.25, 0.25, 0.5])
        run("bash", "-ec", "\n".join(command for command in commands if command != viewer), cwd=tmp_path)
        assert not is_mounted(mounted.path)
    finally:
        mounted.destroy()
    assert_same(tifffile.imread(tmp_path / "side-view.tif"), voxels[:, 128])
    (sample,) = tmp_path.glob("slicefs-demo-*/cells.zarr")
    assert slicefs("cat", sample, "0/z0000.raw", text=False).stdout == voxels[32].tobytes()
