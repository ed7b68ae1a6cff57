//! Follows the references between the sections of an ELF file, the host's or a cubin.

use object::SectionIndex;
use std::collections::{HashMap, HashSet};

/// The section `from`, and all that it refers to, directly or not.
pub(crate) fn reached(
    references: &HashMap<SectionIndex, Vec<SectionIndex>>,
    from: Option<SectionIndex>,
) -> HashSet<SectionIndex> {
    let (mut reached, mut unread) = (HashSet::from_iter(from), Vec::from_iter(from));
    while let Some(section) = unread.pop() {
        unread.extend(
            references.get(&section).into_iter().flatten().filter(|&&next| reached.insert(next)),
        );
    }
    reached
}
