//! What the model knows of a file, and of one that is open for writing.

use crate::tree::tests::*;

/// A name in the tree, and the voxels that it shows.
#[derive(Clone)]
pub(super) struct File {
    pub(super) path: String,
    pub(super) header: Vec<u8>,
    pub(super) voxels: Vec<usize>,
}

impl File {
    pub(super) fn all(daemon: &Daemon) -> Vec<Self> {
        let mut files = Vec::new();
        let mut add = |path: String, voxels: Vec<usize>| {
            let mut header = daemon.read(&path, 0, 1024).unwrap();
            header.truncate(header.len() - 2 * voxels.len());
            files.push(Self {
                path,
                header,
                voxels,
            });
        };
        add("volume.raw".into(), voxels_at(ZS, YS, XS));
        for &z in ZS {
            add(format!("z{z:04}.raw"), voxels_at(&[z], YS, XS));
            add(format!("z{z:04}.npy"), voxels_at(&[z], YS, XS));
            add(format!("be/z{z:04}.raw"), voxels_at(&[z], YS, XS));
            let flipped = voxels_at(&[z], &[2, 1, 0], &[1, 3, 5]);
            add(format!("y_..by-1+x_1..by2/z{z:04}.raw"), flipped);
        }
        for &y in YS {
            add(format!("xz/y{y:04}.raw"), voxels_at(ZS, &[y], XS));
        }
        for &x in XS {
            add(format!("yz/x{x:04}.raw"), voxels_at(ZS, YS, &[x]));
        }
        files
    }

    pub(super) fn len(&self) -> usize {
        self.header.len() + 2 * self.voxels.len()
    }

    fn order(&self, value: u16) -> u16 {
        if self.path.starts_with("be/") {
            value.swap_bytes()
        } else {
            value
        }
    }

    pub(super) fn bytes(&self, array: &[u16]) -> Vec<u8> {
        let values = self.voxels.iter().map(|voxel| self.order(array[*voxel]));
        [self.header.clone(), bytes_of(&values.collect::<Vec<_>>())].concat()
    }

    pub(super) fn store(&self, bytes: &[u8], array: &mut [u16]) {
        let values = values_of(&bytes[self.header.len()..]);
        for (voxel, value) in self.voxels.iter().zip(values) {
            array[*voxel] = self.order(value);
        }
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.voxels.iter().any(|voxel| other.voxels.contains(voxel))
    }
}

pub(super) struct Writer {
    pub(super) file: File,
    pub(super) handle: HandleId,
    pub(super) is_save: bool,
    /// The file's bytes. `None` is one that was not written: a hole in a save, and otherwise the
    /// array's byte.
    pub(super) written: Vec<Option<u8>>,
    /// What comes back if a save turns out wrong after it was once whole.
    replaced: Option<Vec<u8>>,
}

impl Writer {
    /// A save has had its header written.
    pub(super) fn new(file: File, handle: HandleId, is_save: bool) -> Self {
        let written = if is_save {
            file.header.iter().copied().map(Some).collect()
        } else {
            vec![None; file.len()]
        };
        Self {
            file,
            handle,
            is_save,
            written,
            replaced: None,
        }
    }

    pub(super) fn write(&mut self, offset: usize, bytes: &[u8]) {
        let len = self.written.len().max(offset + bytes.len());
        self.written.resize(len, None);
        for (written, byte) in self.written[offset..].iter_mut().zip(bytes) {
            *written = Some(*byte);
        }
    }

    fn laid_over(&self, below: Vec<u8>) -> Vec<u8> {
        let pairs = self.written.iter().zip(below);
        pairs.map(|(new, old)| new.unwrap_or(old)).collect()
    }

    /// What a reader of the file sees.
    pub(super) fn bytes(&self, array: &[u16]) -> Vec<u8> {
        if self.is_save {
            self.laid_over(vec![0; self.file.len()])
        } else {
            self.laid_over(self.file.bytes(array))
        }
    }

    pub(super) fn is_whole(&self) -> bool {
        self.written.len() == self.file.len()
    }

    /// Whether it is more than a header, or than a size.
    pub(super) fn has_begun(&self) -> bool {
        self.written.len() > self.file.header.len() && self.written.iter().any(Option::is_some)
    }

    fn withdraw(&mut self, array: &mut [u16]) {
        if let Some(replaced) = self.replaced.take() {
            self.file.store(&replaced, array);
        }
    }

    /// What `close` does.
    pub(super) fn commit(&mut self, array: &mut [u16]) {
        if !self.is_whole() {
            return self.withdraw(array);
        }
        let bytes = self.bytes(array);
        if self.is_save {
            self.replaced.get_or_insert(self.file.bytes(array));
        } else {
            self.written.fill(None);
        }
        self.file.store(&bytes, array);
    }

    /// What a sync of the whole mount does. It takes a save that is whole for finished.
    pub(super) fn sync(&mut self, array: &mut [u16]) {
        self.commit(array);
        self.replaced = None;
    }

    /// The holes of a save keep their old voxels.
    pub(super) fn fsync(&mut self, array: &mut [u16]) {
        if !self.is_save {
            return self.commit(array);
        }
        self.withdraw(array);
        if self.is_whole() {
            let bytes = self.laid_over(self.file.bytes(array));
            self.file.store(&bytes, array);
        }
    }
}
