//! Pageable host memory and files to and from the device: a choice of route, then the slots or the ring. All
//! staging memory and the helper threads are here.

mod credit;
mod lead;
mod pageable;
mod pieces;
mod reading;
mod relay;
mod ring;
mod route;
pub(crate) mod sides;
mod slots;
mod staging;

pub(crate) use pageable::Transfer;
pub(crate) use staging::Settings;
