"""Bio-Formats, given its jar. Each job on standard input is a request to `read` or to `convert`."""

import json
import sys

import jpype
import numpy as np

jpype.startJVM("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Djava.awt.headless=true", classpath=[sys.argv[1]])
formats = jpype.JPackage("loci").formats
jpype.JClass("loci.common.DebugTools").setRootLevel("ERROR")


def measure(quantity):
    return None if quantity is None else [float(quantity.value().doubleValue()), str(quantity.unit().getSymbol())]


def channel(metadata, index):
    name, color = metadata.getChannelName(0, index), metadata.getChannelColor(0, index)
    return [name and str(name), color and f"{color.getRed():02X}{color.getGreen():02X}{color.getBlue():02X}"]


def last_corner(reader, z, c, t, side):
    height, width = min(side, reader.getSizeY()), min(side, reader.getSizeX())
    index, samples = reader.getIndex(z, c, t), reader.getRGBChannelCount()
    pixels = reader.openBytes(index, reader.getSizeX() - width, reader.getSizeY() - height, width, height)
    name = str(formats.FormatTools.getPixelTypeString(reader.getPixelType())).replace("float", "float32")
    pixels = np.frombuffer(bytes(pixels), np.dtype(name).newbyteorder("<" if reader.isLittleEndian() else ">"))
    if reader.isInterleaved():
        return pixels.reshape(height, width, samples)
    return np.moveaxis(pixels.reshape(samples, height, width), 0, -1)


def read(path, out, side=10_000, last_plane_only=False):
    """Saves each level in `out` with the axes t c z y x and samples, cut to a corner of `side` pixels."""
    reader, metadata = formats.ImageReader(), formats.MetadataTools.createOMEXMLMetadata()
    reader.setFlattenedResolutions(False)
    reader.setMetadataStore(metadata)
    reader.setId(path)
    shapes, levels = [], []
    for level in range(reader.getResolutionCount()):
        reader.setResolution(level)
        planes = [int(reader.getSizeT()), int(reader.getEffectiveSizeC()), int(reader.getSizeZ())]
        shapes.append([*planes, int(reader.getSizeY()), int(reader.getSizeX()), int(reader.getRGBChannelCount())])
        wanted = [[length - 1 for length in planes]] if last_plane_only else np.ndindex(*planes)
        corners = np.array([last_corner(reader, z, c, t, side) for t, c, z in wanted])
        levels.append(corners if last_plane_only else corners.reshape(*planes, *corners.shape[1:]))
    np.savez(out, *levels)
    sizes = [getattr(metadata, f"getPixelsPhysicalSize{axis}")(0) for axis in "XYZ"]
    answer = {
        "format": str(reader.getFormat()),
        "shapes": shapes,
        "sizes": [measure(size) for size in sizes],
        "interval": measure(metadata.getPixelsTimeIncrement(0)),
        "channels": [channel(metadata, index) for index in range(metadata.getChannelCount(0))],
    }
    if metadata.getPlaneCount(0):
        answer["origin"] = [measure(getattr(metadata, f"getPlanePosition{axis}")(0, 0)) for axis in "XYZ"]
    reader.close()
    return answer


def convert(arguments):
    """What the command bfconvert does."""
    return bool(formats.tools.ImageConverter().testConvert(formats.ImageWriter(), ["-no-upgrade", *arguments]))


print(json.dumps([{"read": read, "convert": convert}[job.pop("do")](**job) for job in json.load(sys.stdin)]))
