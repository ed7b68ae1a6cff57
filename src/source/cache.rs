//! Keeps what this process has compiled, so that unchanged source is compiled once.

use super::Source;
use super::image::Image;
use crate::Result;
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::Arc;

/// The least recently used are dropped beyond this many.
const MAX_IMAGES: usize = 256;

/// Filled by the first thread that gets to it, while others with the same source wait.
type CachedImage = Arc<Mutex<Option<Arc<Image>>>>;

static RECENT: Mutex<VecDeque<(Option<usize>, Source, CachedImage)>> = Mutex::new(VecDeque::new());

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
        let mut recent = RECENT.lock();
        let known =
            recent.iter().position(|(target, known, _)| *target == device && known == source);
        let entry = known.and_then(|index| recent.remove(index));
        recent
            .push_front(entry.unwrap_or_else(|| (device, source.clone(), CachedImage::default())));
        recent.truncate(MAX_IMAGES);
        recent[0].2.clone()
    };
    let mut image = cached.lock();
    match &*image {
        Some(image) => Ok(image.clone()),
        None => Ok(image.insert(Arc::new(compile()?)).clone()),
    }
}
