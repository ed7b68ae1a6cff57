//! Tells the user of a mistake, once for each kind and place.

use super::books::Buffer;
use crate::host::place::Place;
use crate::host::process::finish_within;
use crate::session::buffer_info::grouped;
use crate::types::fork::PerProcess;
use crate::types::lock::{Lock, Rank};
use std::collections::HashSet;
use std::time::Duration;

/// Reading a large program's debug information takes seconds.
pub(super) const TIME_LIMIT: Duration = Duration::from_secs(30);

/// A line has many places, one for each way to get there.
#[derive(Default)]
struct Said {
    places: HashSet<(String, Place)>,
    headings: HashSet<String>,
}

static SAID: PerProcess<Lock<Said>> =
    PerProcess::new(|| Lock::new(Rank::LayerReports, Said::default()));

/// Prints `what` and its place, and under them the details.
pub(super) fn report(
    what: &str,
    place: Place,
    details: impl FnOnce() -> Vec<String> + Send + 'static,
) {
    report_launch(what, "", place, details);
}

/// Like `report`. The host's function that has the kernel's name is not the place.
pub(super) fn report_launch(
    what: &str,
    kernel: &str,
    place: Place,
    details: impl FnOnce() -> Vec<String> + Send + 'static,
) {
    if SAID.get().lock().places.insert((what.into(), place)) {
        let (what, kernel) = (what.to_owned(), kernel.to_owned());
        say(move || {
            let heading = format!("{what}, at {}", place.past(&kernel));
            let is_new = SAID.get().lock().headings.insert(heading.clone());
            if is_new { [vec![heading], details()].concat() } else { vec![] }
        });
    }
}

/// Prints lines, all but the first indented. Another thread does it: the caller may have little stack, and would
/// get a signal if standard error were a closed pipe.
pub(super) fn say(lines: impl FnOnce() -> Vec<String> + Send + 'static) {
    finish_within(TIME_LIMIT, || {
        let mut text = String::new();
        for line in lines() {
            text += if text.is_empty() { "devsession: " } else { "    " };
            // A path or a name can't start a line of its own, or steer the terminal.
            line.chars().for_each(|one| match one.is_control() {
                true => text.extend(one.escape_default()),
                false => text.push(one),
            });
            text.push('\n');
        }
        _ = std::io::Write::write_all(&mut std::io::stderr(), text.as_bytes());
    });
}

/// Such as "1 byte" and "4,096 bytes".
pub(super) fn count(number: usize, unit: &str) -> String {
    format!("{} {unit}{}", grouped(number), if number == 1 { "" } else { "s" })
}

pub(super) fn describe(buffer: &Buffer) -> String {
    let freed = buffer.freed.map(|place| format!(", freed at {place}")).unwrap_or_default();
    format!("a buffer of {}, allocated at {}{freed}", count(buffer.bytes, "byte"), buffer.allocated)
}

/// Says where an address is, given the buffer that is nearest.
pub(super) fn locate(address: u64, buffer: Option<Buffer>) -> String {
    let Some(buffer) = buffer else { return format!("The address is {address:#x}.") };
    let bytes = |from: u64, to: u64| count((to - from) as usize, "byte");
    let side = match address {
        _ if address < buffer.address => bytes(address, buffer.address) + " before",
        _ if address == buffer.address => "the start of".into(),
        _ if address < buffer.end() => bytes(buffer.address, address) + " into",
        _ if address == buffer.end() => "the end of".into(),
        _ => bytes(buffer.end(), address) + " past the end of",
    };
    format!("The address is {side} {}.", describe(&buffer))
}
