//! Picks a device's code out of a fatbin.

use super::image::Image;
use super::target::runs_on;
use super::{cubin, ptx};
use crate::types::limits::IMAGE_BYTES;
use crate::{Error, Result};
use std::borrow::Cow;
use std::io::Read;

pub(super) const MAGIC: [u8; 4] = 0xba55ed50u32.to_le_bytes();

const PTX: usize = 1;
const CUBIN: usize = 2;
const LZ4: usize = 0x2000;
const ZSTD: usize = 0x8000;
/// The flags of a target such as `sm_90a`, and of one such as `sm_100f`.
const EXACT: usize = 0x10_0000;
const FAMILY: usize = 0x20_0000;

struct Entry<'a> {
    kind: usize,
    capability: u32,
    flags: usize,
    stored: &'a [u8],
    unpacked_bytes: usize,
}

fn damaged() -> Error {
    Error::bad_image("the fatbin is truncated or damaged")
}

fn number(bytes: &[u8], at: usize, len: usize) -> Result<usize> {
    let bytes = bytes.get(at..at + len).ok_or_else(damaged)?;
    Ok(bytes.iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte)))
}

/// Splits off a part that starts with a header, and returns what follows that header.
fn part<'a>(bytes: &mut &'a [u8], header: usize) -> Result<&'a [u8]> {
    let end =
        header.checked_add(number(bytes, 8, 8)?).filter(|_| header >= 16).ok_or_else(damaged)?;
    Ok(&bytes.split_off(..end).ok_or_else(damaged)?[header..])
}

fn entries(mut fatbin: &[u8]) -> Result<Vec<Entry<'_>>> {
    let header = number(fatbin, 6, 2)?;
    let (mut rest, mut entries) = (part(&mut fatbin, header)?, vec![]);
    while !rest.is_empty() {
        let field = move |at, len| number(rest, at, len);
        let (payload, flags) = (part(&mut rest, field(4, 4)?)?, field(40, 8)?);
        let (stored, unpacked_bytes) = match flags & (LZ4 | ZSTD) {
            0 => (payload, payload.len()),
            _ => (payload.get(..field(16, 4)?).ok_or_else(damaged)?, field(56, 8)?),
        };
        entries.push(Entry {
            kind: field(0, 2)?,
            capability: field(28, 4)? as u32,
            flags,
            stored,
            unpacked_bytes,
        });
    }
    Ok(entries)
}

impl Entry<'_> {
    fn unpack(&self) -> Result<Cow<'_, [u8]>> {
        IMAGE_BYTES.check(self.unpacked_bytes)?;
        if self.flags & LZ4 != 0 {
            return lz4_flex::decompress(self.stored, self.unpacked_bytes)
                .map(Cow::Owned)
                .map_err(|_| damaged());
        }
        if self.flags & ZSTD == 0 {
            return Ok(self.stored.into());
        }
        let (decoder, mut bytes) = (ruzstd::decoding::StreamingDecoder::new(self.stored), vec![]);
        let read = decoder
            .map_err(|_| damaged())?
            .take(self.unpacked_bytes as u64)
            .read_to_end(&mut bytes);
        read.map(|_| bytes.into()).map_err(|_| damaged())
    }
}

/// Parses the newest cubin that the device runs, or else the newest PTX. `None` stands for any device.
pub(super) fn parse(bytes: &[u8], capability: Option<u32>) -> Result<Image> {
    let entries = entries(bytes)?;
    let best = |kind| {
        let runs = |entry: &&Entry<'_>| {
            let suffix =
                [(EXACT, 'a'), (FAMILY, 'f')].into_iter().find(|(flag, _)| entry.flags & flag != 0);
            capability.is_none_or(|device| {
                runs_on(device, entry.capability, suffix.map(|(_, letter)| letter), kind == PTX)
            })
        };
        let usable = entries.iter().filter(|entry| entry.kind == kind).filter(runs);
        usable.max_by_key(|entry| (entry.capability, entry.flags & EXACT))
    };
    let from_ptx = best(PTX).map(|entry| ptx::parse_bytes(&entry.unpack()?)).transpose()?;
    let Some(entry) = best(CUBIN) else {
        return from_ptx.ok_or_else(|| {
            let name = |entry: &Entry<'_>| format!("{}_{}", if entry.kind == CUBIN { "sm" } else { "compute" }, entry.capability);
            let held = entries.iter().filter(|entry| [PTX, CUBIN].contains(&entry.kind)).map(name);
            let (held, wanted) = (held.collect::<Vec<_>>().join(", "), capability.unwrap_or(90));
            Error::bad_image(format!("the fatbin has no code that this GPU runs, only [{held}]; build it with -arch=sm_{wanted}"))
        });
    };
    let mut image = cubin::parse(&entry.unpack()?)?;
    image.functions = from_ptx.as_ref().and_then(|ptx| ptx.functions.clone());
    // PTX says more about a kernel than a cubin does.
    let is_twin = best(PTX).is_some_and(|ptx| ptx.capability == entry.capability);
    for described in from_ptx.filter(|_| is_twin).into_iter().flat_map(|image| image.kernels) {
        if let Some(kernel) =
            image.kernels.iter_mut().find(|kernel| kernel.symbol == described.symbol)
        {
            *kernel = described;
        }
    }
    Ok(image)
}
