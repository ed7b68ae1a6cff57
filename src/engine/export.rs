//! Memory that another library has been given for as long as it likes.
//!
//! An export is a hold on a buffer that is exposed on the default stream. A session that closes while
//! there are any keeps its device memory until the last has ended.

use super::schedule::OpenStream;
use super::state::Engine;
use crate::Result;
use crate::backend::{Goal, is_over};
use crate::driver::fence::Fence;
use crate::driver::queue::Queue;
use crate::types::buffer::Span;
use crate::types::fork::Shared;
use crate::types::hold::Hold;
use std::sync::Arc;

/// Lets the memory go when it is dropped.
pub(crate) struct Export {
    engine: Shared<Engine>,
    life: Arc<()>,
}

impl Export {
    /// The buffer does not move any more. `consumer` is made to follow the work on it.
    pub fn new(
        engine: &Shared<Engine>,
        default: &OpenStream,
        span: &Span,
        consumer: Option<&Queue>,
    ) -> Result<Self> {
        engine.expose(default, span)?;
        consumer.map_or(Ok(()), |consumer| Fence::behind(&default.queue)?.hold(consumer))?;
        let (mut state, life) = (engine.lock()?, Arc::new(()));
        let key = state.buffers.resolve(span)?;
        state.buffers[key].extras().add_hold(&Hold(Arc::downgrade(&life)));
        state.exports += 1;
        Ok(Self { engine: engine.clone(), life })
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        let Ok(mut state) = self.engine.lock_anyway() else { return };
        if !state.closed {
            state.follow_held(&Hold(Arc::downgrade(&self.life)), 0);
        } else if state.exports == 1 {
            // No stream is left to ask about the consumer's work, and unmapping does not wait for it.
            // SAFETY: it names no stream.
            let waited = state.unlocked(|| unsafe { self.engine.driver.wait(Goal::Device) });
            if is_over(&waited) {
                state.exports = 0;
                drop(state);
                // Nobody is left to tell of a failure.
                _ = self.engine.close();
            }
            return;
        }
        state.exports -= 1;
    }
}

impl Engine {
    pub fn has_exports(&self) -> bool {
        self.lock().is_ok_and(|state| state.exports > 0)
    }
}
