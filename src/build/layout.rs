//! Lays out a Rust struct so that each field is where the C++ compiler put it.
//!
//! Bytes that may hold something become a field of raw words, since padding reaches the device as zeros.

use super::facts::{Class, Facts, Part, Ty};
use std::collections::HashMap;
use std::ops::Range;

pub(super) enum Slot<'f> {
    Field(&'f Part),
    /// Bytes, and the size of the words that they are given as.
    Raw(Range<usize>, usize),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Repr {
    Plain,
    Aligned,
    Packed,
}

pub(super) struct Layout<'f> {
    pub slots: Vec<Slot<'f>>,
    /// The members that share bytes with another, as a union's do. They lie in raw words.
    pub overlapping: Vec<&'f Part>,
    pub repr: Repr,
    pub align: usize,
}

impl Layout<'_> {
    /// Whether `repr(C)` over its fields alone gives it.
    pub fn is_natural(&self) -> bool {
        self.repr == Repr::Plain && self.slots.iter().all(|slot| matches!(slot, Slot::Field(_)))
    }
}

pub(super) fn of_all(facts: &Facts) -> HashMap<&str, Layout<'_>> {
    let mut layouts = Layouts { facts, known: HashMap::new() };
    facts.classes.keys().for_each(|name| _ = layouts.measure(&Ty::Named(name.clone())));
    layouts.known
}

struct Layouts<'f> {
    facts: &'f Facts,
    known: HashMap<&'f str, Layout<'f>>,
}

impl<'f> Layouts<'f> {
    /// The size and the alignment of the Rust type.
    fn measure(&mut self, of: &Ty) -> (usize, usize) {
        let facts = self.facts;
        match of {
            Ty::Number(_, size) => (*size, *size),
            Ty::Void => (1, 1),
            Ty::Pointer(..) | Ty::Arena(_) => (8, 8),
            Ty::Array(element, count) => {
                let (size, align) = self.measure(element);
                (size * count, align)
            }
            Ty::Named(name) => match facts.classes.get_key_value(name) {
                Some((name, class)) => {
                    if !self.known.contains_key(&**name) {
                        let layout = self.lay_out(class);
                        self.known.insert(name, layout);
                    }
                    (class.shape.size, self.known[&**name].align)
                }
                None => facts.enums.get(name).map_or((1, 1), |known| self.measure(&known.number)),
            },
        }
    }

    fn lay_out(&mut self, class: &'f Class) -> Layout<'f> {
        let measured = class.fields.iter().map(|field| {
            let (size, align) = self.measure(&field.of);
            (field, field.offset..field.offset + size, align)
        });
        let mut fields: Vec<_> = measured.collect();
        let overlaps = |fields: &[(_, Range<usize>, _)], own: &Range<usize>| {
            fields
                .iter()
                .filter(|(_, other, _)| other.start < own.end && own.start < other.end)
                .count()
                > 1
        };
        // An empty member may share its address, and has nothing to read.
        let is_empty = |of: &Ty| match of {
            Ty::Named(name) => self.facts.classes.get(name).is_some_and(|inner| {
                inner.shape.size == 1 && inner.fields.is_empty() && !inner.has_bit_fields
            }),
            _ => false,
        };
        let all = fields.clone();
        fields.retain(|(field, bytes, _)| !(is_empty(&field.of) && overlaps(&all, bytes)));
        let (overlapping, placed): (Vec<_>, Vec<_>) =
            fields.iter().partition(|(_, bytes, _)| overlaps(&fields, bytes));

        let fits = |most: usize| {
            placed.iter().all(|(_, bytes, align)| bytes.start % most.min(*align) == 0)
        };
        let align = if fits(class.shape.align) { class.shape.align } else { 1 };
        let hides = class.has_bit_fields || !overlapping.is_empty();
        let (mut slots, mut end, mut natural) = (vec![], 0, 1);
        let ends = placed.iter().map(|(field, bytes, own)| (Some(*field), bytes.clone(), *own));
        for (field, bytes, own) in ends.chain([(None, class.shape.size..0, align)]) {
            if end < bytes.start && (hides || end.next_multiple_of(own.min(align)) != bytes.start) {
                let word = word_size(end..bytes.start, align);
                slots.push(Slot::Raw(end..bytes.start, word));
                natural = natural.max(word);
            }
            slots.extend(field.map(Slot::Field));
            (end, natural) = (bytes.end, field.map_or(natural, |_| natural.max(own)));
        }
        let repr = match natural.cmp(&align) {
            std::cmp::Ordering::Less => Repr::Aligned,
            std::cmp::Ordering::Equal => Repr::Plain,
            std::cmp::Ordering::Greater => Repr::Packed,
        };
        Layout {
            slots,
            overlapping: overlapping.iter().map(|(field, ..)| *field).collect(),
            repr,
            align,
        }
    }
}

/// Bytes that could hold an address are given as `u64` or `u8`, since the session looks for addresses in those.
fn word_size(bytes: Range<usize>, align: usize) -> usize {
    let widest = 1 << (bytes.start | bytes.end | align | 8).trailing_zeros();
    if widest < 8 && align >= 8 && bytes.len() > 8 { 1 } else { widest }
}
