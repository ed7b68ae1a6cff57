//! Whether the two sides of a strided copy share a byte. The answer is exact.
//!
//! Comparing two planes takes time logarithmic in their pitches. A 3-D copy takes two such tests
//! for each plane or one for each pair of rows, whichever are fewer, and only four if both sides
//! have the same plane pitch.

use super::pitched::PitchedCopy;

/// Rows at even distances.
#[derive(Clone, Copy)]
struct EvenRows {
    start: usize,
    pitch: usize,
}

/// `starts` has the offsets of the destination and the source in one buffer.
pub(crate) fn overlaps(copy: &PitchedCopy, starts: [usize; 2]) -> bool {
    let (PitchedCopy { to, from }, [to_start, from_start]) = (copy, starts);
    if to_start >= from_start + from.extent() || from_start >= to_start + to.extent() {
        return false;
    }
    let [width, height, depth] = to.size;
    let ([to_pitch, to_plane], [from_pitch, from_plane]) = (to.pitches, from.pitches);
    let plane_meets = |z: usize| {
        let plane = EvenRows { start: to_start + z * to_plane, pitch: to_pitch };
        let end = plane.start + (height - 1) * to_pitch + width;
        let first = plane.start.saturating_sub(from_start) / from_plane;
        let near = (first..depth).map(|z| from_start + z * from_plane);
        near.take_while(|&start| start < end)
            .any(|start| meet(plane, EvenRows { start, pitch: from_pitch }, width, height))
    };
    if to_plane == from_plane {
        // Only the difference of two planes' indices matters, and the first and last cover every one.
        return plane_meets(0) || depth > 1 && plane_meets(depth - 1);
    }
    if depth / height <= height {
        return (0..depth).any(plane_meets);
    }
    // Row `y` of every plane also forms evenly spaced rows, so compare those sets instead of planes.
    (0..height).any(|to_y| {
        let rows = EvenRows { start: to_start + to_y * to_pitch, pitch: to_plane };
        (0..height)
            .map(|y| EvenRows { start: from_start + y * from_pitch, pitch: from_plane })
            .any(|others| meet(rows, others, width, depth))
    })
}

/// Whether two sets of `count` rows of `width` bytes have a byte in common.
fn meet(ours: EvenRows, theirs: EvenRows, width: usize, count: usize) -> bool {
    // Only the rows of `ours` between the first and the last byte of `theirs` matter. Against those
    // rows, `theirs` can be treated as endless.
    let their_end = theirs.start + (count - 1) * theirs.pitch + width;
    let first = (theirs.start + 1).saturating_sub(ours.start + width).div_ceil(ours.pitch);
    let end = their_end.saturating_sub(ours.start).div_ceil(ours.pitch).min(count);
    if first >= end {
        return false;
    }
    // Two rows overlap if their starts are less than `width` apart. So count the rows of `theirs` that
    // start up to each end of that window, summed over `ours`: the sums differ if any rows overlap.
    let last_byte = ours.start + first * ours.pitch + width - 1 - theirs.start;
    let window_end = last_byte + 2 * theirs.pitch;
    let starts_up_to = |offset| floor_sum(end - first, ours.pitch, offset, theirs.pitch);
    starts_up_to(window_end) != starts_up_to(window_end - (2 * width - 1))
}

/// The sum of `(step * i + offset) / divisor` for each `i` below `count`, by Euclid's algorithm.
fn floor_sum(count: usize, step: usize, offset: usize, divisor: usize) -> u128 {
    let whole = count as u128 * count.saturating_sub(1) as u128 / 2 * (step / divisor) as u128
        + count as u128 * (offset / divisor) as u128;
    let (step, offset) = (step % divisor, offset % divisor);
    match step * count + offset {
        top if top < divisor => whole,
        top => whole + floor_sum(top / divisor, divisor, top % divisor, step),
    }
}

#[cfg(test)]
mod tests {
    use super::super::pitched::Pitched;
    use super::*;

    #[test]
    fn it_agrees_with_comparing_every_byte() {
        let (rng, mut interleaved) = (&mut fastrand::Rng::with_seed(2), 0);
        for _ in 0..100_000 {
            let size = [rng.usize(1..4), rng.usize(1..5), rng.usize(1..8)];
            let (to, from) = (Pitched::random(rng, size), Pitched::random(rng, size));
            let from = if rng.bool() { to } else { from };
            let starts = [rng.usize(..=from.extent()), rng.usize(..=to.extent())];
            let written = Vec::from_iter(to.offsets(starts[0]));
            let shared = from.offsets(starts[1]).any(|at| written.binary_search(&at).is_ok());
            let found = overlaps(&PitchedCopy::new(to, from), starts);
            assert_eq!(found, shared, "{to:?} and {from:?} at {starts:?}");
            interleaved += usize::from(!shared && starts[0].abs_diff(starts[1]) < to.extent() / 2);
        }
        assert!(interleaved > 5000, "only {interleaved} interleaved");
    }

    #[test]
    fn it_answers_for_more_rows_than_any_loop_could_visit() {
        let copy = |size, to, from| {
            let [to, from] = [to, from].map(|pitches| Pitched::new(size, pitches, 1).unwrap());
            PitchedCopy::new(to, from)
        };
        let columns = copy([1, 1 << 56, 1], [6, 1 << 60], [10, 1 << 60]);
        assert!(!overlaps(&columns, [0, 1]) && overlaps(&columns, [0, 2]));
        let slabs = copy([1, 2, 1 << 50], [2, 100], [4, 102]);
        assert!(!overlaps(&slabs, [0, 1]) && overlaps(&slabs, [0, 1 << 40]));
        let faces = copy([1, 1 << 28, 1 << 28], [4, 1 << 31], [6, 1 << 31]);
        assert!(!overlaps(&faces, [1, 0]) && overlaps(&faces, [1 << 50, 0]));
    }
}
