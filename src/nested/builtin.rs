//! Launches the kernels in `kernels/builtin.cu`, and reads their verdicts.

use super::layout::Width;
use crate::engine::Tag;
use crate::types::handle::Span;
use crate::{Arg, Args, Buffer, Error, Grid, Result, Stream, element};

const SOURCE: &str = include_str!("../../kernels/builtin.cu");
const PTX: &str = include_str!("../../kernels/builtin.ptx");

pub(super) const THREADS: usize = 256;
const MAX_BLOCKS: usize = 1 << 20;

element! {
    pub(super) struct Status { pub total: u64, problem: u64, collected: u64 }
}

/// What a kernel found wrong with a row. `kernels/builtin.cu` numbers these in the same order, from 1.
#[derive(Clone, Copy)]
pub(super) enum Problem {
    Negative,
    Exhausted,
    Absurd,
    TooLongForField,
    ChangedSize,
}

/// Splits `row << 3 | code`. All ones means that nothing was reported.
pub(super) fn row_and_code(word: u64) -> Option<(usize, usize)> {
    (word != u64::MAX).then_some(((word >> 3) as usize, (word & 7) as usize))
}

impl Status {
    /// What is wrong with the first row that has something wrong.
    pub fn problem(&self) -> Option<(usize, Problem)> {
        use Problem::*;
        let (row, code) = row_and_code(self.problem)?;
        Some((
            row,
            *[Negative, Exhausted, Absurd, TooLongForField, ChangedSize]
                .get(code.wrapping_sub(1))?,
        ))
    }

    pub fn first_collected(&self) -> Option<usize> {
        (self.collected != u64::MAX).then_some(self.collected as usize)
    }
}

/// One field of each entry of a table.
#[derive(Clone, Copy)]
pub(super) struct Column {
    /// From the first entry's field to the table's end. `None` for a constant.
    pub span: Option<Span>,
    /// The bytes from one entry to the next or, for a constant, its value.
    pub stride: usize,
    pub width: Option<Width>,
}

impl Column {
    pub fn new(table: Span, stride: usize, offset: usize, width: Width) -> Self {
        Self {
            span: Some(table.part(offset.min(table.bytes)..table.bytes)),
            stride,
            width: Some(width),
        }
    }

    pub fn constant(value: usize) -> Self {
        Self { span: None, stride: value, width: None }
    }

    pub fn reads(&self) -> Arg<'static> {
        self.span.map_or(Arg::NULL, |span| Arg::read_only(span.typed::<u8>()))
    }

    pub fn writes(&self) -> Arg<'static> {
        self.span.map_or(Arg::NULL, |span| Arg::memory(&span.typed::<u8>(), false))
    }

    pub fn kind(&self) -> i32 {
        self.width.map_or(0, Width::kind)
    }

    /// One row's value, for an error's message.
    pub fn fetch(&self, stream: &Stream, row: usize) -> Result<i128> {
        let Some((span, width)) = self.span.zip(self.width) else { return Ok(self.stride as i128) };
        let start = row * self.stride;
        Ok(width.read(&stream.download(span.typed::<u8>().slice(start..start + width.size)?)?))
    }

    pub fn negative(&self, stream: &Stream, row: usize) -> Error {
        match self.fetch(stream, row) {
            Ok(length) => Error::bad_row(row, format!("has the negative length {length}")),
            Err(error) => error,
        }
    }
}

impl Stream {
    /// A status that no kernel has written.
    pub(super) fn new_status(&self) -> Result<Buffer<Status>> {
        self.for_download()?;
        let status =
            Buffer::<Status>::from(self.allocate(size_of::<Status>(), Tag::of::<Status>())?);
        self.fill(status.cast::<u8>()?, 0xff).map(|()| status)
    }

    /// Launches a kernel whose threads loop over `items`.
    ///
    /// # Safety
    /// The arguments are what the kernel's comment asks for.
    pub(super) unsafe fn run_builtin(
        &self,
        name: &str,
        items: usize,
        args: impl Args,
    ) -> Result<()> {
        let kernel = self.builtin(SOURCE, PTX)?.kernel(name)?;
        // SAFETY: the caller's promise.
        unsafe {
            self.launch(&kernel, Grid::new(items.div_ceil(THREADS).min(MAX_BLOCKS), THREADS), args)
        }
    }
}

#[cfg(test)]
mod tests {
    use sha2::{Digest, Sha256};

    #[test]
    fn the_ptx_was_built_from_this_source_for_every_cuda_12_driver() {
        macro_rules! files {
            ($($name:literal),*) => {
                [$((include_str!(concat!("../../kernels/", $name, ".cu")), include_str!(concat!("../../kernels/", $name, ".ptx")))),*]
            };
        }
        for (source, ptx) in files!("builtin", "guards", "heap", "wrappers") {
            let hash = format!("{:x}", Sha256::digest(source));
            assert!(ptx.lines().next().unwrap().ends_with(&hash), "run kernels/build-ptx");
            let version = ptx.lines().find_map(|line| line.strip_prefix(".version ")).unwrap();
            let is_old_enough = version.trim().parse::<f32>().unwrap() <= 8.0;
            assert!(is_old_enough, "PTX ISA {version} needs a newer driver");
        }
    }
}
