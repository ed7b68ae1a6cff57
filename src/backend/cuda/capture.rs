//! Notices that other code is capturing a stream into a graph, and learns when that graph is gone.

use super::api::{self, call};
use super::api::{CUgraph, CUstream};
use crate::types::capture::Capture;
use crate::types::lock::{Lock, Rank};
use crate::{Error, Result};
use std::collections::HashMap;
use std::ffi::{c_int, c_uint};
use std::ptr::null_mut;
use std::sync::Arc;

const NOT_CAPTURING: c_int = 0;
const CAPTURING: c_int = 1;
const NO_DESTRUCTOR_SYNC: c_uint = 1;
const MOVE_REFERENCE: c_uint = 1;

/// The graphs that have been seen, by the id of their capture.
pub(super) struct Captures(Lock<HashMap<u64, Capture>>);

impl Captures {
    pub fn new() -> Self {
        Self(Lock::new(Rank::CudaCaptures, HashMap::new()))
    }

    /// # Safety
    /// The stream is live.
    pub unsafe fn of(&self, stream: CUstream) -> Result<Option<Capture>> {
        let (mut status, mut id, mut graph) = (NOT_CAPTURING, 0, null_mut());
        // SAFETY: the caller's promise; the outputs are locals, or null where that is allowed.
        let asked = unsafe {
            call!(cuStreamGetCaptureInfo_v2(
                stream,
                &mut status,
                &mut id,
                &mut graph,
                null_mut(),
                null_mut()
            ))
        };
        match (asked, status) {
            (Err(Error::Driver { code: api::LEGACY_STREAM_CAPTURED, .. }), _) => {
                Err(Error::captured())
            }
            (Err(error), _) => Err(error),
            (_, NOT_CAPTURING) => Ok(None),
            (_, CAPTURING) => {
                let mut seen = self.0.lock();
                if let Some(known) = seen.get(&id) {
                    return Ok(Some(known.clone()));
                }
                seen.retain(|_, known| known.is_alive());
                // SAFETY: the graph lives at least as long as its capture.
                let watched = unsafe { watch(graph) }?;
                Ok(Some(seen.entry(id).or_insert(watched).clone()))
            }
            // The capture was spoilt, so it will give no graph.
            _ => Ok(Some(Capture::default())),
        }
    }
}

/// Gives the graph an object that the driver destroys with the last copy or instance of it.
///
/// # Safety
/// The graph is live.
unsafe fn watch(graph: CUgraph) -> Result<Capture> {
    unsafe extern "C" fn destroy(life: *const ()) {
        // SAFETY: it came from `into_raw`, and the driver calls this once.
        drop(unsafe { Arc::from_raw(life) });
    }
    let (life, mut object) = (Arc::new(()), null_mut());
    let watched = Capture(Arc::downgrade(&life));
    // SAFETY: the caller's promise; the output is a local.
    unsafe {
        call!(cuUserObjectCreate(
            &mut object,
            Arc::into_raw(life),
            destroy,
            1,
            NO_DESTRUCTOR_SYNC
        ))?;
        call!(cuGraphRetainUserObject(graph, object, 1, MOVE_REFERENCE))?;
    }
    Ok(watched)
}
