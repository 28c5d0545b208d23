//! Keeps links from leading other users out of a source.
//!
//! With `--allow-other` the store is read and written as the user who mounted it, often root.
//! Whoever can put a link into the store could otherwise reach any file of that user's through it.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::error::{IoContext, Result, fail};
use crate::storage::outside_source;

pub(super) struct Boundary {
    /// The source: a folder or a file, with no link in its path.
    root: PathBuf,
    /// The stores in the source have different owners, who are kept apart as well.
    separates_owners: bool,
}

impl Boundary {
    pub(super) fn new(source: &Path, separates_owners: bool) -> Self {
        // A source may be a path inside a file, such as `scan.h5/exchange/data`.
        let file = source.ancestors().find(|place| place.is_file());
        Self {
            root: file.unwrap_or(source).to_owned(),
            separates_owners,
        }
    }

    /// For a path that a file in the source names.
    pub(super) fn check_target(&self, target: &Path) -> Result<()> {
        if !target.starts_with(&self.root) {
            return Err(outside_source(target.display()));
        }
        self.check(target)
    }

    /// Refuses a path that starts in the source and leaves it by a symbolic link. Other paths pass,
    /// because formats read the metadata of the folders above a source.
    pub(super) fn check(&self, path: &Path) -> Result<()> {
        self.resolve(path)?;
        Ok(())
    }

    /// A link may be put in place for just as long as it takes to open `path`. So this asks the
    /// kernel which file was really opened.
    pub(super) fn check_opened(&self, path: &Path, file: &File) -> Result<()> {
        let Some(expected) = self.resolve(path)? else {
            return Ok(());
        };
        let descriptor = format!("/proc/self/fd/{}", file.as_raw_fd());
        let opened = std::fs::read_link(&descriptor).at(descriptor)?;
        let mut replaced = expected.clone().into_os_string();
        replaced.push(" (deleted)");
        if opened != expected && opened != replaced {
            fail!(
                Conflict,
                "{}: it was moved while it was opened",
                path.display()
            );
        }
        Ok(())
    }

    /// The real place of a path in the source; `None` for a path elsewhere.
    fn resolve(&self, path: &Path) -> Result<Option<PathBuf>> {
        let Ok(inside) = path.strip_prefix(&self.root) else {
            return Ok(None);
        };
        let mut real = self.root.clone();
        for name in inside {
            real.push(name);
            // Whatever is missing, or a link that leads nowhere, fails later in its own words.
            if let Ok(link) = real.symlink_metadata()
                && link.is_symlink()
                && let Ok(target) = real.canonicalize()
            {
                self.check_link(&real, link.uid(), &target)?;
                real = target;
            }
        }
        Ok(Some(real))
    }

    fn check_link(&self, link: &Path, owner: u32, target: &Path) -> Result<()> {
        if !target.starts_with(&self.root) {
            return Err(outside_source(link.display()));
        }
        let stays_in_its_folder = link
            .parent()
            .is_some_and(|folder| target.starts_with(folder));
        if self.separates_owners
            && owner != 0
            && !stays_in_its_folder
            && target.metadata().at(target.display())?.uid() != owner
        {
            fail!(
                Denied,
                "{}: this link leads to another user's files, so --share does not follow it; \
                 have that user or root make the link",
                link.display()
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_stay_in_the_source() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().canonicalize().unwrap().join(name);
        std::fs::create_dir_all(at("source/a")).unwrap();
        for file in ["secret", "source/scan.h5", "source/data.h5"] {
            std::fs::write(at(file), "").unwrap();
        }
        symlink("../data.h5", at("source/a/near")).unwrap();
        symlink("../..", at("source/a/far")).unwrap();

        let boundary = Boundary::new(&at("source"), false);
        assert!(boundary.check_target(&at("source/a/near")).is_ok());
        assert!(boundary.check(&at("source/a/far/secret")).is_err());
        assert!(boundary.check(&at("secret")).is_ok());
        assert!(boundary.check_target(&at("secret")).is_err());
        let opened = |name: &str| File::open(at(name)).unwrap();
        let near = at("source/a/near");
        assert!(
            boundary
                .check_opened(&near, &opened("source/a/near"))
                .is_ok()
        );
        assert!(boundary.check_opened(&near, &opened("secret")).is_err());

        let one_file = Boundary::new(&at("source/scan.h5/exchange/data"), false);
        assert!(one_file.check_target(&at("source/scan.h5")).is_ok());
        assert!(one_file.check_target(&at("source/data.h5")).is_err());

        let owner = at("source/data.h5").metadata().unwrap().uid();
        let shared = Boundary::new(&at("source"), true);
        assert!(
            shared
                .check_link(&near, owner, &at("source/data.h5"))
                .is_ok()
        );
        assert!(
            shared
                .check_link(&near, owner + 1, &at("source/data.h5"))
                .is_err()
        );
    }
}
