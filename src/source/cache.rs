//! Keeps what this process has compiled, so that unchanged source is compiled once.

use super::Source;
use super::image::Image;
use crate::Result;
use crate::types::fork::PerProcess;
use crate::types::lock::{Lock, Rank};
use std::collections::VecDeque;
use std::sync::Arc;

/// The least recently used are dropped beyond this many.
const MAX_IMAGES: usize = 256;

/// Filled by the first thread that gets to it, while others with the same source wait.
type CachedImage = Arc<Lock<Option<Arc<Image>>>>;

type Recent = VecDeque<(Option<usize>, Source, CachedImage)>;

static RECENT: PerProcess<Lock<Recent>> =
    PerProcess::new(|| Lock::new(Rank::CompileCache, VecDeque::new()));

/// `device` is the GPU's ordinal, or `None` for the CPU.
pub(crate) fn get_or_compile(
    device: Option<usize>,
    source: &Source,
    compile: impl FnOnce() -> Result<Image>,
) -> Result<Arc<Image>> {
    if source.includes.computed {
        return compile().map(Arc::new);
    }
    let cached = {
        let mut recent = RECENT.get().lock();
        let known =
            recent.iter().position(|(target, known, _)| *target == device && known == source);
        let entry = known.and_then(|index| recent.remove(index));
        let empty = || (device, source.clone(), Arc::new(Lock::new(Rank::CachedImage, None)));
        recent.push_front(entry.unwrap_or_else(empty));
        recent.truncate(MAX_IMAGES);
        recent[0].2.clone()
    };
    let mut image = cached.lock();
    match &*image {
        Some(image) => Ok(image.clone()),
        None => Ok(image.insert(Arc::new(compile()?)).clone()),
    }
}
