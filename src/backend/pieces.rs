//! Cuts a strided copy or fill into pieces that NVIDIA's driver takes. Nearly every one is one piece.

use crate::Result;
use crate::types::pitched::{Pitched, PitchedCopy};

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub pitch: usize,
    /// The most rows in a piece of one plane.
    pub rows: usize,
    /// The most rows and planes in a piece of several. It is 0 where no call takes planes.
    pub box_side: usize,
}

/// Calls `each` with the addresses of a piece's destination and source, and with the piece.
pub(super) fn cut(
    [to, from]: [u64; 2],
    copy: &PitchedCopy,
    limits: Limits,
    each: &mut impl FnMut([u64; 2], &PitchedCopy) -> Result<()>,
) -> Result<()> {
    let (size, sides) = (copy.to.size, [copy.to, copy.from]);
    let [_, height, depth] = size;
    let is_short = |axis: usize| sides.iter().all(|side| side.pitches[axis - 1] <= limits.pitch);
    // The driver takes a plane pitch as a number of rows.
    let in_rows = || sides.iter().all(|side| side.pitches[1] % side.pitches[0] == 0);
    let (axis, step) = match depth {
        1 if height == 1 || is_short(1) && height <= limits.rows => return each([to, from], copy),
        1 if is_short(1) => (1, limits.rows),
        1 => (1, 1),
        _ if !is_short(2) => (2, 1),
        _ if height.max(depth) <= limits.box_side && in_rows() => return each([to, from], copy),
        _ if height < depth => (1, 1),
        _ => (2, 1),
    };
    (0..size[axis]).step_by(step).try_for_each(|index| {
        let (mut corner, mut part) = ([0; 3], size);
        (corner[axis], part[axis]) = (index, step.min(size[axis] - index));
        let starts = [to + copy.to.offset(corner) as u64, from + copy.from.offset(corner) as u64];
        let [to, from] = sides.map(|side| Pitched { size: part, ..side });
        cut(starts, &PitchedCopy::new(to, from), limits, each)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn moves(copy: &PitchedCopy, [to, from]: [u64; 2]) -> impl Iterator<Item = (usize, usize)> {
        copy.to.offsets(to as usize).zip(copy.from.offsets(from as usize))
    }

    #[test]
    fn the_pieces_are_within_the_limits_and_move_each_byte_once() {
        let rng = &mut fastrand::Rng::with_seed(3);
        for _ in 0..20_000 {
            let size = [(); 3].map(|()| rng.usize(1..6));
            let copy = PitchedCopy::new(Pitched::random(rng, size), Pitched::random(rng, size));
            let limits =
                Limits { pitch: rng.usize(..90), rows: rng.usize(1..9), box_side: rng.usize(..7) };
            let mut moved = vec![];
            let mut check = |starts, piece: &PitchedCopy| {
                for Pitched { size: [_, height, depth], pitches } in [piece.to, piece.from] {
                    assert!(height == 1 || pitches[0] <= limits.pitch);
                    assert!(depth > 1 || height <= limits.rows);
                    assert!(depth == 1 || height.max(depth) <= limits.box_side);
                    assert!(pitches[1] % pitches[0] == 0 && pitches[1] / pitches[0] >= height);
                }
                moved.extend(moves(piece, starts));
                Ok(())
            };
            cut([7, 1000], &copy, limits, &mut check).unwrap();
            moved.sort_unstable();
            assert!(moves(&copy, [7, 1000]).eq(moved), "{copy:?}");
        }
    }

    #[test]
    fn a_box_is_one_piece_or_as_many_as_its_shorter_side() {
        let pieces = |size, pitches| {
            let copy = PitchedCopy::new(Pitched { size, pitches }, Pitched::packed(size));
            let (limits, mut count) = (Limits { pitch: 9999, rows: 99, box_side: 99 }, 0);
            let mut note = |_, _: &PitchedCopy| {
                count += 1;
                Ok(())
            };
            cut([0, 0], &copy, limits, &mut note).map(|()| count).unwrap()
        };
        assert_eq!(pieces([4, 3, 50], [8, 80]), 1);
        assert_eq!([pieces([4, 3, 50], [8, 81]), pieces([4, 50, 2], [8, 801])], [3, 2]);
    }
}
