//! Follows the user's includes, conditions and macros, so that their declarations can be read.
//!
//! It does not read the toolkit's headers, so it can't know every macro. It takes an unknown name to
//! be undefined, and leaves an `#if` for the compiler to check that. If the guess was wrong, the
//! compiler hits an `#error` with the condition's number, and the next attempt takes the other branch.

mod branches;
#[cfg(feature = "build")]
pub(crate) mod bundle;
mod characters;
mod condition;
pub(crate) mod expanded;
mod files;
mod including;
mod macros;
mod reader;
mod system;
#[cfg(test)]
mod tests;

pub(crate) use branches::MISJUDGED;
pub(crate) use reader::preprocess;
