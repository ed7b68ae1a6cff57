//! The command's options, which reach the layer of every process through the environment.

use std::path::PathBuf;
use std::sync::LazyLock;

pub(super) const CHECK: &str = "DEVSESSION_RUN_CHECK";
pub(super) const STATS: &str = "DEVSESSION_RUN_STATS";
pub(super) const TRACE: &str = "DEVSESSION_RUN_TRACE";

pub(super) struct Settings {
    pub checks: bool,
    pub stats: bool,
    pub trace: Option<PathBuf>,
}

pub(super) static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    let [checks, stats, trace] = [CHECK, STATS, TRACE].map(std::env::var_os);
    Settings { checks: checks.is_some(), stats: stats.is_some(), trace: trace.map(PathBuf::from) }
});

impl Settings {
    /// Whether no option is set, so that there is nothing to do after a call or at the end.
    #[inline]
    pub fn is_plain(&self) -> bool {
        !self.checks && !self.stats && self.trace.is_none()
    }
}

/// Reads the settings before the program can change its environment. It also finds the functions that a
/// signal handler may be the first to call.
pub extern "C" fn start() {
    LazyLock::force(&SETTINGS);
    super::real::find_system_functions();
}
