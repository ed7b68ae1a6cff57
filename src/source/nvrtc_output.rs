//! Makes an image of what NVRTC gave, which takes neither NVRTC nor the source.

use super::extract::Listing;
use super::image::Image;
use super::ptx;
use super::signature::{self, Row};
use crate::{Error, Result};
use std::collections::HashMap;

/// The kernel that holds the probes of variables.
const LIST: &str = "devsession_list";

/// `parts` are the PTX, the cubin, and the symbol of each instance on a line of its own.
pub(crate) fn image(
    listing: &Listing,
    parts: &[impl AsRef<[u8]>],
    runs_cubin: bool,
) -> Result<Image> {
    let [text, cubin, symbols] = parts else {
        return Err(Error::bad_image("NVRTC's output is incomplete"));
    };
    let instances: Vec<_> =
        String::from_utf8_lossy(symbols.as_ref()).split('\n').map(String::from).collect();
    let text = String::from_utf8_lossy(text.as_ref());
    let (mut image, mut rows) = (ptx::parse(text.trim_end_matches('\0'))?, probe_rows(&text));
    image.kernels.retain(|kernel| kernel.symbol != LIST);
    for kernel in &mut image.kernels {
        let probe = rows
            .remove(&*kernel.symbol)
            .and_then(|rows| signature::read(listing, &rows).into_iter().next());
        let grid_sync = kernel.grid_sync;
        match probe {
            Some(probe) => *kernel = probe.into_kernel(listing, &kernel.symbol, &instances),
            None => signature::name_instance(kernel, listing, &instances),
        }
        kernel.grid_sync = grid_sync;
    }
    let typed = signature::read(listing, &rows.remove(LIST).unwrap_or_default());
    for typed in typed.into_iter().filter_map(|probe| probe.into_variable(listing, String::new())) {
        let by_path = image.variables.iter().position(|variable| variable.name == typed.name);
        // With C linkage, its symbol has no namespace.
        let is_bare = |symbol: &str| {
            typed.name.rsplit("::").next() == Some(symbol)
                && listing.probed.iter().all(|other| other.paths[0] != symbol)
        };
        if let Some(index) = by_path
            .or_else(|| image.variables.iter().position(|variable| is_bare(&variable.symbol)))
        {
            let variable = &mut image.variables[index];
            (variable.name, variable.alias, variable.element) =
                (typed.name, typed.alias, typed.element);
        }
    }
    if runs_cubin {
        image.code = cubin.as_ref().into();
    }
    Ok(image)
}

/// The rows that each kernel's probes left as comments.
fn probe_rows(ptx: &str) -> HashMap<&str, Vec<Row>> {
    let bodies = ptx.split(".entry ").skip(1).filter_map(|entry| entry.split_once('('));
    let rows = |body: &str| {
        let comments = body.split("// devsession ").skip(1).filter_map(|rest| rest.lines().next());
        let codes = comments.map(|comment| {
            comment.split_whitespace().filter_map(|code| code.parse().ok()).collect::<Vec<_>>()
        });
        codes.filter_map(|codes| codes.try_into().ok()).collect::<Vec<Row>>()
    };
    bodies
        .map(|(symbol, body)| (symbol.trim(), rows(body)))
        .filter(|(_, rows)| !rows.is_empty())
        .collect()
}
