//! Reads and writes that tell how far they got, which `read_exact` and `write_all` don't.

use rustix::fs::{OFlags, fcntl_getfl};
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::FileExt;

const ENDED: &str = "the input ends there";

/// Why reading or writing gave up, and how many bytes it had moved without a gap.
pub(crate) struct Stop {
    pub at: usize,
    pub cause: io::Error,
}

impl Stop {
    /// The same stop, for a transfer that had moved `bytes` before the part that failed.
    pub fn after(self, bytes: usize) -> Self {
        Self { at: bytes + self.at, ..self }
    }
}

/// Reads or writes a file at an offset, without moving the file's own position.
pub(crate) struct FileAt<'a> {
    pub file: &'a File,
    pub offset: u64,
}

impl Read for FileAt<'_> {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        let read = self.file.read_at(to, self.offset);
        match read.map_err(|error| self.explain(error, "reading", "read_from"))? {
            0 => Err(self.ended()),
            bytes => {
                self.offset += bytes as u64;
                Ok(bytes)
            }
        }
    }
}

impl Write for FileAt<'_> {
    fn write(&mut self, from: &[u8]) -> io::Result<usize> {
        let written = self.file.write_at(from, self.offset);
        written
            .map_err(|error| self.explain(error, "writing", "write_to"))
            .inspect(|&bytes| self.offset += bytes as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl FileAt<'_> {
    fn ended(&self) -> io::Error {
        let text = match self.file.metadata() {
            Ok(about) if about.is_file() => format!("the file ends after {} bytes", about.len()),
            _ => ENDED.into(),
        };
        io::Error::new(ErrorKind::UnexpectedEof, text)
    }

    /// Rewords the errors whose usual text does not name the cause.
    fn explain(&self, error: io::Error, access: &str, in_order: &str) -> io::Error {
        let text = match (error.raw_os_error(), fcntl_getfl(self.file)) {
            (Some(libc::EBADF), Ok(_)) => format!("the file is not open for {access}"),
            (Some(libc::EBADF), Err(_)) => "the descriptor is not open".into(),
            (Some(libc::ESPIPE), _) => format!("a pipe or a socket has no offsets; use `{in_order}`"),
            (Some(libc::EINVAL), Ok(flags)) if flags.contains(OFlags::DIRECT) => {
                "with `O_DIRECT`, the offset and the size must be multiples of the disk's block size"
                    .into()
            }
            _ => return error,
        };
        io::Error::new(error.kind(), text)
    }
}

pub(crate) fn read_all(reader: &mut dyn Read, to: &mut [u8]) -> Result<(), Stop> {
    let ended = (ErrorKind::UnexpectedEof, ENDED);
    repeat(to.len(), ended, |at| reader.read(&mut to[at..]))
}

pub(crate) fn write_all(writer: &mut dyn Write, from: &[u8]) -> Result<(), Stop> {
    let ended = (ErrorKind::WriteZero, "the output takes no more");
    repeat(from.len(), ended, |at| writer.write(&from[at..]))
}

/// Calls `step` with the bytes moved so far until all are moved. A step of 0 bytes is the error `ended`.
fn repeat(
    bytes: usize,
    ended: (ErrorKind, &str),
    mut step: impl FnMut(usize) -> io::Result<usize>,
) -> Result<(), Stop> {
    let mut at = 0;
    while at < bytes {
        let cause = match step(at) {
            Ok(0) => io::Error::new(ended.0, ended.1),
            Ok(moved) if moved > bytes - at => {
                io::Error::other(format!("a call for {} bytes claims {moved}", bytes - at))
            }
            Ok(moved) => {
                at += moved;
                continue;
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Err(error) => error,
        };
        return Err(Stop { at, cause });
    }
    Ok(())
}
