//! The compile cache's folder. No failure here is an error: the source is then compiled again.
//!
//! An entry is a file named by its key. It holds a SHA-256 of the key and of the rest, and then its
//! parts, each after its length. It is written under another name and renamed, so a reader sees all
//! of it or none. Entries are code that will run, so only the user's own private files are read.

use sha2::{Digest, Sha256};
use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// Beyond this total size, the least recently used entries are deleted.
const MAX_BYTES: u64 = 256 << 20;
/// Each file counts as at least this large, since even an empty one takes up space.
const MIN_FILE_BYTES: u64 = 16 << 10;
const SUFFIX: &str = ".devsession";

pub(super) type Key = [u8; 32];

pub(super) fn digest(parts: &[&[u8]]) -> Key {
    let with_length = |digest: Sha256, part: &&[u8]| {
        digest.chain_update(part.len().to_le_bytes()).chain_update(part)
    };
    parts.iter().fold(Sha256::new(), with_length).finalize().into()
}

/// The folder that `DEVSESSION_CACHE` names, or the usual one.
pub(crate) fn default_folder() -> Option<PathBuf> {
    match std::env::var_os("DEVSESSION_CACHE").filter(|named| !named.is_empty()) {
        Some(named) if named.eq_ignore_ascii_case("off") || named == "0" => None,
        Some(named) => Some(named.into()),
        None => Some(dirs::cache_dir()?.join("devsession")),
    }
}

pub(super) struct Disk {
    folder: PathBuf,
    max_bytes: u64,
}

fn is_private(metadata: &Metadata) -> bool {
    metadata.uid() == rustix::process::geteuid().as_raw() && metadata.mode() & 0o022 == 0
}

impl Disk {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), max_bytes: MAX_BYTES }
    }

    fn path(&self, key: &Key) -> PathBuf {
        self.folder.join(key.iter().map(|byte| format!("{byte:02x}")).collect::<String>() + SUFFIX)
    }

    pub fn read(&self, key: &Key) -> Option<Vec<Vec<u8>>> {
        // Opening a pipe would block.
        let flags = rustix::fs::OFlags::NONBLOCK
            | rustix::fs::OFlags::NOFOLLOW
            | rustix::fs::OFlags::CLOEXEC;
        let mut file =
            File::from(rustix::fs::open(self.path(key), flags, rustix::fs::Mode::empty()).ok()?);
        file.metadata().ok().filter(|found| {
            found.is_file() && is_private(found) && found.len() <= self.max_bytes
        })?;
        let mut bytes = vec![];
        file.read_to_end(&mut bytes).ok()?;
        let (_, mut rest) =
            bytes.split_first_chunk::<32>().filter(|(sum, rest)| **sum == digest(&[key, rest]))?;
        _ = file.set_modified(SystemTime::now());
        let mut parts = vec![];
        while let Some(len) = rest.split_off(..8) {
            parts.push(rest.split_off(..usize::from_le_bytes(len.try_into().ok()?))?.to_vec());
        }
        Some(parts)
    }

    pub fn write(&self, key: &Key, parts: &[Vec<u8>]) {
        let bytes = parts
            .iter()
            .map(|part| [&part.len().to_le_bytes(), &part[..]].concat())
            .collect::<Vec<_>>()
            .concat();
        let store = || -> std::io::Result<()> {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
            self.make_room(32 + bytes.len() as u64)?;
            let mut file = tempfile::Builder::new().suffix(SUFFIX).tempfile_in(&self.folder)?;
            file.write_all(&digest(&[key, &bytes]))?;
            file.write_all(&bytes)?;
            Ok(file.persist(self.path(key)).map(drop)?)
        };
        if (bytes.len() as u64) < self.max_bytes / 2 {
            _ = store();
        }
    }

    /// Deletes the oldest entries until `wanted` more bytes fit. A crashed process's temporary file
    /// ages out like an entry. Files without `SUFFIX` are not touched.
    fn make_room(&self, wanted: u64) -> std::io::Result<()> {
        let files = fs::read_dir(&self.folder)?
            .flatten()
            .filter(|file| file.file_name().to_string_lossy().ends_with(SUFFIX));
        let described = files.filter_map(|file| {
            let metadata = file.metadata().ok()?;
            Some((metadata.modified().ok()?, metadata.len().max(MIN_FILE_BYTES), file.path()))
        });
        let mut files: Vec<_> = described.collect();
        files.sort();
        let mut used = wanted;
        for (_, bytes, path) in files.iter().rev() {
            used = used.saturating_add(*bytes);
            if used > self.max_bytes {
                _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    #[test]
    fn the_least_recently_used_entries_make_room() -> std::io::Result<()> {
        let folder = tempfile::tempdir()?;
        let disk = Disk { folder: folder.path().into(), max_bytes: 350_000 };
        fs::write(folder.path().join("notes"), vec![0; 400_000])?;
        for key in 0..3 {
            disk.write(&[key; 32], &[vec![key; 100_000]]);
            File::open(disk.path(&[key; 32]))?
                .set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(key.into()))?;
        }
        assert_eq!(disk.read(&[0; 32]), Some(vec![vec![0; 100_000]]));
        disk.write(&[3; 32], &[vec![3; 100_000], vec![]]);
        assert_eq!(
            [0, 1, 2, 3].map(|key| disk.read(&[key; 32]).is_some()),
            [true, false, true, true]
        );
        assert!(folder.path().join("notes").exists());
        Ok(())
    }
}
