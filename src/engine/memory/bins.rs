//! Lists of free pieces by size, 32 to each power of two, under two levels of bitmaps: a two-level
//! segregated fit. `Bins` has each list's head, and the pool's nodes have the rest.

const STEP_BITS: u32 = 5;
const STEPS: usize = 1 << STEP_BITS;
const LEVELS: usize = usize::BITS as usize;

/// The end of a list.
pub(super) const NONE: u32 = u32::MAX;

/// The bin whose sizes include `bytes`, which is at least `STEPS`.
#[inline]
pub(super) fn bin_of(bytes: usize) -> usize {
    let level = bytes.ilog2();
    level as usize * STEPS + (bytes >> (level - STEP_BITS)) % STEPS
}

pub(super) struct Bins {
    levels: u64,
    steps: [u32; LEVELS],
    /// Each bin's first piece, up to the largest bin that was ever used.
    heads: Vec<u32>,
}

impl Default for Bins {
    fn default() -> Self {
        Self { levels: 0, steps: [0; LEVELS], heads: vec![] }
    }
}

impl Bins {
    #[inline]
    pub fn head(&self, bin: usize) -> u32 {
        self.heads.get(bin).copied().unwrap_or(NONE)
    }

    #[inline]
    fn first_bin_above(&self, bin: usize) -> Option<usize> {
        let mut level = bin / STEPS;
        let mut steps = self.steps[level] & (!1 << (bin % STEPS));
        if steps == 0 {
            level = (self.levels & (!1 << level)).trailing_zeros() as usize;
            steps = *self.steps.get(level)?;
        }
        Some(level * STEPS + steps.trailing_zeros() as usize)
    }

    /// The head of the first bin above `bin` that holds anything.
    #[inline]
    pub fn first_above(&self, bin: usize) -> Option<u32> {
        self.first_bin_above(bin).map(|bin| self.heads[bin])
    }

    /// The head of every bin that holds anything.
    pub fn heads(&self) -> impl Iterator<Item = u32> {
        let bins = std::iter::successors(self.first_bin_above(0), |&bin| self.first_bin_above(bin));
        bins.map(|bin| self.heads[bin])
    }

    /// The head of every bin from the highest down to `lowest` that holds anything.
    pub fn heads_down_to(&self, lowest: usize) -> impl Iterator<Item = u32> {
        let levels = (lowest / STEPS..LEVELS).rev().filter(|&level| self.steps[level] != 0);
        let bins = levels.flat_map(|level| (level * STEPS..(level + 1) * STEPS).rev());
        bins.filter(move |&bin| bin >= lowest)
            .map(|bin| self.head(bin))
            .filter(|&head| head != NONE)
    }

    /// Makes `head` the bin's first piece, and returns the one that was first.
    #[inline(always)]
    pub fn set_head(&mut self, bin: usize, head: u32) -> u32 {
        if bin >= self.heads.len() {
            self.heads.resize(bin + 1, NONE);
        }
        self.steps[bin / STEPS] |= 1 << (bin % STEPS);
        self.levels |= 1 << (bin / STEPS);
        std::mem::replace(&mut self.heads[bin], head)
    }

    #[inline(always)]
    pub fn drop_head(&mut self, bin: usize, next: u32) {
        self.heads[bin] = next;
        if next == NONE {
            self.steps[bin / STEPS] &= !(1 << (bin % STEPS));
            if self.steps[bin / STEPS] == 0 {
                self.levels &= !(1 << (bin / STEPS));
            }
        }
    }
}
