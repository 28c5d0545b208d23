"""3D Slicer's core copies each pair of files on standard input, and prints the voxel sizes that it read."""

import json
import sys

import numpy as np
from slicer_core.MRMLCore import vtkMRMLScalarVolumeNode, vtkMRMLScene, vtkMRMLVolumeArchetypeStorageNode
from vtkmodules.util.numpy_support import vtk_to_numpy

scene = vtkMRMLScene()


def copy(source, destination):
    volume, storage = scene.AddNode(vtkMRMLScalarVolumeNode()), scene.AddNode(vtkMRMLVolumeArchetypeStorageNode())
    storage.SetSingleFile(True)
    storage.SetFileName(source)
    assert storage.ReadData(volume), source
    image = volume.GetImageData()
    if destination.endswith(".npy"):
        np.save(destination, vtk_to_numpy(image.GetPointData().GetScalars()).reshape(image.GetDimensions()[::-1]))
    else:
        storage.SetFileName(destination)
        assert storage.WriteData(volume), destination
    return volume.GetSpacing()


print(json.dumps([copy(*job) for job in json.load(sys.stdin)]))
