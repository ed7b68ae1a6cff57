//! The arguments of the calls. Each thread has eight of each type. In the first threads, the first
//! two run through every pair of edge values; in the rest, all are random.

use half::{bf16, f16};

/// Double, float, half, bfloat16 and integer.
pub const LETTERS: [char; 5] = ['d', 'f', 'h', 'b', 'i'];
pub const EACH: usize = 8;
const EDGES: usize = 64;
pub const THREADS: usize = EDGES * EDGES + 2048;

#[rustfmt::skip]
const INTEGERS: [i64; EDGES] = [
    0, 1, -1, 2, -2, 3, -3, 5, 7, 8, 15, 16, 24, 31, 32, 33, -33, 63, 64, 127, 128, -128, -129, -149,
    255, 256, 257, 259, 1023, -1074, 2049, 2051, 0x7fff, 0x8000, -0x8001, 65_504, 65_519, 65_520,
    0xffff, 0x1_0000, 0x7f_ffff, 0x80_0000, 0x100_0001, 0x101_0001, -0x100_0003, 0x7f7f_7f7f,
    0x8080_8080, 0x7fff_8000, 0x8000_7fff, 0x80ff_017f, 0x7fff_ffff, 0x8000_0000, -0x8000_0000,
    -0x8000_0001, 0xffff_ffff, 1 << 32, (1 << 53) + 1, -(1 << 53) - 3, (1 << 60) + (1 << 52) + 1,
    (1 << 60) + (1 << 36) + 1, 0x0123_4567_89ab_cdef, i64::MAX, i64::MIN, i64::MIN + 1,
];

/// Each comes with both signs, as do the type's own extremes.
#[rustfmt::skip]
const SIZES: [f64; 26] = [
    0.0, f64::INFINITY, f64::NAN, 1e-40, 1e-7, 0.1, 0.25, 0.5, 0.75, 1.0, 1.000_488_281_25, 1.5, 2.0,
    2.5, 3.0, std::f64::consts::PI, 10.0, 88.5, 128.0, 300.0, 65_520.0, 8_388_609.0, 2_147_483_648.0,
    4_294_967_296.0, 9_223_372_036_854_775_808.0, 1e38,
];

/// The bits of a real type: those of `x` rounded to it, of its least normal value, and of its sign.
fn format(letter: char, x: f64) -> (u64, u64, u64) {
    match letter {
        'd' => (x.to_bits(), 1 << 52, 1 << 63),
        'f' => ((x as f32).to_bits().into(), 1 << 23, 1 << 31),
        'h' => (f16::from_f64(x).to_bits().into(), 1 << 10, 1 << 15),
        _ => (bf16::from_f64(x).to_bits().into(), 1 << 7, 1 << 15),
    }
}

fn edge(letter: char, index: usize) -> u64 {
    if letter == 'i' {
        return INTEGERS[index] as u64;
    }
    let (one, normal, sign) = format(letter, 1.0);
    let extremes = [1, normal - 1, normal, one - 1, one + 1, sign - normal - 1];
    let size = match SIZES.get(index / 2) {
        Some(&size) => format(letter, size).0,
        None => extremes[index / 2 - SIZES.len()],
    };
    size + sign * (index as u64 % 2)
}

/// The bits of one argument of one thread.
pub fn input(thread: usize, letter: char, index: usize) -> u64 {
    let mut random = fastrand::Rng::with_seed((thread * EACH + index) as u64);
    match (thread < EDGES * EDGES, index) {
        (true, 0) => edge(letter, thread % EDGES),
        (true, 1) => edge(letter, thread / EDGES),
        (true, _) => edge(letter, random.usize(..EDGES)),
        _ if letter == 'i' => (random.i64(..) >> (random.u32(..64) * (thread as u32 % 2))) as u64,
        _ if thread >= THREADS - 512 => random.u64(..),
        _ => format(letter, (random.f64() - 0.5) * 2f64.powi(random.i32(-2..8))).0,
    }
}

/// The number that these bits stand for, if the letter is that of a real type.
pub fn real(letter: char, bits: u64) -> Option<f64> {
    match letter {
        'd' => Some(f64::from_bits(bits)),
        'f' => Some(f32::from_bits(bits as u32).into()),
        'h' => Some(f16::from_bits(bits as u16).into()),
        'b' => Some(bf16::from_bits(bits as u16).into()),
        _ => None,
    }
}

pub fn show(letter: char, bits: u64) -> String {
    real(letter, bits).map_or_else(|| format!("{bits:#x}"), |real| format!("{real:?}"))
}
