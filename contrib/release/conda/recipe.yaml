# Packages the release's archive, whose program needs nothing but glibc 2.28.
# `contrib/release/build --conda` runs rattler-build on this, with the two variables set.
#
# It does not depend on conda's libfuse: fusermount3 has to be the system's, which is setuid root.

package:
  name: slicefs
  version: ${{ env.get("SLICEFS_VERSION") }}

source:
  path: ${{ env.get("SLICEFS_ARCHIVE") }}

build:
  number: 0
  script: cp -R bin share "$PREFIX"
  dynamic_linking:
    # The program stays byte for byte that of the other packages.
    binary_relocation: false

requirements:
  run:
    - __glibc >=2.28

tests:
  - script:
      - slicefs create scan.zarr --shape 2,3,4 --dtype uint8
      - test "$(slicefs cat scan.zarr 0/volume.raw | wc -c)" = 24
  - package_contents:
      bin:
        - slicefs
      files:
        - share/man/man1/slicefs-mount.1
        - share/doc/slicefs/THIRD-PARTY-LICENSES.txt

about:
  summary: Mount chunked microscopy and tomography volumes as folders of slice files
