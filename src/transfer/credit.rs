//! Decides when a session's copies have saved up enough to pay for pinning staging memory.
//!
//! Making and pinning a chunk takes as long as the driver takes to copy three times its size. So a
//! session's first copies go through the driver, and each copy that lacks chunks earns its size as
//! credit to buy some. No run of copies then takes much longer than through the driver alone, and a
//! large copy pays for its own chunks at once.

/// Copies must move this many times a chunk's size to earn one chunk.
const PRICE: usize = 4;
/// The extra price of the first chunk, in the same unit, since it also starts threads and a stream.
const STARTUP_PRICE: usize = 12;
/// A smaller copy takes about as long as one of this size, so it earns as much.
const MIN_EARNED: usize = 256 << 10;

/// A session's account. All amounts are in bytes copied.
pub(super) struct Credit {
    price: usize,
    debt: usize,
    balance: usize,
}

impl Credit {
    pub fn new(chunk: usize) -> Self {
        Self { price: PRICE * chunk, debt: STARTUP_PRICE * chunk, balance: 0 }
    }

    /// Whether a copy of `bytes` saves more than its own chunks cost.
    pub fn pays_at_once(&self, bytes: usize) -> bool {
        bytes.max(MIN_EARNED) >= 2 * self.price
    }

    /// Counts a copy of `bytes` that lacks `missing` chunks, and returns how many it may pin.
    pub fn buy(&mut self, bytes: usize, missing: usize) -> usize {
        let earned = bytes.max(MIN_EARNED);
        if self.pays_at_once(bytes) {
            self.debt = 0;
        }
        let repaid = earned.min(self.debt);
        self.debt -= repaid;
        self.balance += earned - repaid;
        let bought = missing.min(self.balance / self.price);
        self.balance = (self.balance - bought * self.price).min(self.price);
        bought
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    /// The copies, counted from 1, that pin a ring of four chunks.
    fn buyers(bytes: usize) -> Vec<usize> {
        let (mut credit, mut buyers) = (Credit::new(4 * MIB), vec![]);
        for copy in 1..1000 {
            let bought = credit.buy(bytes, 4 - buyers.len());
            buyers.extend([copy].repeat(bought));
        }
        buyers
    }

    #[test]
    fn small_copies_save_up_and_large_ones_pay_at_once() {
        assert_eq!(buyers(4), [256, 320, 384, 448]);
        assert_eq!(buyers(4 * MIB), [16, 20, 24, 28]);
        assert_eq!(buyers(16 * MIB), [4, 5, 6, 7]);
        assert_eq!(buyers(32 * MIB), [1, 1, 2, 2]);
        assert_eq!(buyers(1024 * MIB), [1, 1, 1, 1]);
    }
}
