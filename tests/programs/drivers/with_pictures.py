"""OpenCV or scikit-image, as the argument says, copies each pair of files on standard input."""

import json
import sys

import numpy as np

if sys.argv[1] == "opencv":
    import cv2

    def read(path):
        return np.squeeze(cv2.imreadmulti(path, flags=cv2.IMREAD_UNCHANGED)[1])

    def write(path, voxels):
        assert cv2.imwritemulti(path, list(voxels)) if voxels.ndim == 3 else cv2.imwrite(path, voxels)
else:
    from skimage.io import imread as read
    from skimage.io import imsave as write

jobs = json.load(sys.stdin)
for source, destination in jobs:
    (np.save if destination.endswith(".npy") else write)(destination, read(source))
print(json.dumps([None] * len(jobs)))
