//! In a checking mode, which bytes of new memory nothing has written yet.

use crate::backend::Op;
use crate::types::pitched::Pitched;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

/// The address of a byte for each of a buffer's, which is 0 until that is written.
pub(super) struct Map(usize);

impl Map {
    fn new(bytes: usize) -> Option<Self> {
        // SAFETY: `calloc` takes any size.
        Some(unsafe { libc::calloc(bytes, 1) } as usize).filter(|&start| start != 0).map(Self)
    }

    pub fn start(&self) -> *mut u8 {
        self.0 as _
    }
}

impl Drop for Map {
    fn drop(&mut self) {
        // SAFETY: `calloc` gave it.
        unsafe { libc::free(self.0 as _) }
    }
}

/// By its address, each new buffer's size and map.
#[derive(Default)]
pub(super) struct Unwritten(BTreeMap<u64, (u64, Arc<Map>)>);

impl Unwritten {
    /// Without memory for its map, a buffer counts as written.
    pub fn add(&mut self, start: u64, bytes: usize) {
        let overlapped: Vec<_> =
            self.overlapping(start..start + bytes as u64).map(|(start, _)| *start).collect();
        overlapped.iter().for_each(|start| _ = self.0.remove(start));
        self.0.extend(Map::new(bytes).map(|map| (start, (bytes as u64, Arc::new(map)))));
    }

    fn overlapping(&self, range: Range<u64>) -> impl Iterator<Item = (&u64, &(u64, Arc<Map>))> {
        self.0
            .range(..range.end)
            .rev()
            .take_while(move |(start, (bytes, _))| *start + bytes > range.start)
    }

    pub fn note_write(&mut self, range: Range<u64>) {
        let mut covered = vec![];
        for (&start, (bytes, map)) in self.overlapping(range.clone()) {
            let (first, end) =
                (range.start.max(start) - start, range.end.min(start + bytes) - start);
            match end - first == *bytes {
                true => covered.push(start),
                // SAFETY: the bytes are in the map, and no kernel uses them while other work writes theirs.
                false => unsafe {
                    map.start().add(first as usize).write_bytes(1, (end - first) as usize)
                },
            }
        }
        covered.iter().for_each(|start| _ = self.0.remove(start));
    }

    /// The map that covers all of a range, and the offset of the range in it.
    pub fn map_of(&self, range: Range<u64>) -> Option<(Arc<Map>, usize)> {
        let (&start, (bytes, map)) = self.overlapping(range.clone()).next()?;
        (start <= range.start && range.end <= start + bytes)
            .then(|| (map.clone(), (range.start - start) as usize))
    }
}

/// The rows that a copy or a fill writes.
pub(super) fn written_by(op: &Op<'_>) -> Option<(u64, Pitched)> {
    match *op {
        Op::Upload { to, bytes, .. }
        | Op::Copy { to, bytes, .. }
        | Op::CopyFromGpu { to, bytes, .. }
        | Op::Fill { to, bytes, .. } => Some((to, Pitched::flat(bytes))),
        Op::StridedCopy { to, copy, .. } => Some((to, copy.to)),
        Op::StridedFill { to, layout, .. } => Some((to, *layout)),
        _ => None,
    }
}
