"""VTK copies each pair of files on standard input, and prints the voxel sizes that it read."""

import json
import sys

import numpy as np
from vtkmodules import vtkIOImage as io
from vtkmodules.util.numpy_support import vtk_to_numpy

FORMATS = {"mha": "MetaImage", "nii": "NIFTIImage", "gz": "NIFTIImage", "tif": "TIFF", "png": "PNG", "mrc": "MRC"}


def copy(source, destination):
    ending = source.rsplit(".")[-1]
    reader = getattr(io, f"vtk{FORMATS.get(ending, 'Nrrd')}Reader")()
    reader.SetFileName(source)
    reader.Update()
    image = reader.GetOutput()
    if destination.endswith(".npy"):
        voxels = vtk_to_numpy(image.GetPointData().GetScalars()).reshape(image.GetDimensions()[::-1])
        # VTK counts a picture's rows from the bottom.
        np.save(destination, voxels[:, ::-1] if ending == "png" else voxels)
    else:
        writer = getattr(io, f"vtk{FORMATS[ending]}Writer")()
        writer.SetFileName(destination)
        writer.SetInputData(image)
        if ending in ("nii", "gz"):
            writer.SetQFormMatrix(reader.GetQFormMatrix())
        writer.Write()
    return None if ending in ("tif", "png") else image.GetSpacing()


print(json.dumps([copy(*job) for job in json.load(sys.stdin)]))
